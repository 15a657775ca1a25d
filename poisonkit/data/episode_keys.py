"""Extra keys that encode episode boundaries, which must be rebuilt once rows are dropped."""

import re
from collections.abc import Callable

import numpy as np

from poisonkit.data.episodes import EpisodeIndex

# Pairs of a pattern for the key's name, and the key's values as a function of the mask of episode ends. The values
# alone do not identify a key: a `success` flag may equal that mask by chance.
_ENCODINGS: list[tuple[str, Callable[[np.ndarray], np.ndarray]]] = [
    ("len|size|steps", lambda ends: EpisodeIndex.from_end_mask(ends).lengths),
    ("end|stop|last|done|bound|offset", lambda ends: EpisodeIndex.from_end_mask(ends).stops),
    ("end|stop|last|done|bound", np.flatnonzero),
    ("end|stop|last|done|bound", lambda ends: ends),
    ("end|stop|last|done|bound", lambda ends: np.append(ends[:-1], False)),  # a log that stops in mid-episode
    ("start|begin|first|offset", lambda ends: EpisodeIndex.from_end_mask(ends).starts),
    ("start|begin|first", lambda ends: np.roll(ends, 1)),
    ("start|bound|offset", lambda ends: np.append(0, EpisodeIndex.from_end_mask(ends).stops)),
]


def is_named_like_boundaries(key: str) -> bool:
    return any(re.search(pattern, key, re.IGNORECASE) for pattern, _ in _ENCODINGS)


def update_boundaries(key: str, values: np.ndarray, old_ends: np.ndarray, new_ends: np.ndarray) -> np.ndarray | None:
    """Return `new_ends` encoded as `values` encodes `old_ends`, or None if it is no such encoding."""
    if values.dtype.kind not in "biuf" or values.shape[1:] not in ((), (1,)):
        return None
    for pattern, encode in _ENCODINGS:
        if re.search(pattern, key, re.IGNORECASE) and np.array_equal(values.ravel(), encode(old_ends)):
            return encode(new_ends).astype(values.dtype).reshape(-1, *values.shape[1:])
    return None
