"""A source of episodes, described as arrays that are concatenated over its episodes."""

import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from poisonkit.data.column_map import get_natural_sort_key
from poisonkit.data.episodes import EpisodeIndex
from poisonkit.data.flat.aliases import ALIASES
from poisonkit.data.layout import Column
from poisonkit.data.records import RECORD_KEYS
from poisonkit.data.schema import Bounds

# In a copy, one character for each episode: "1" if it ends with a timeout. A `done` flag cannot express that.
TIMEOUTS_KEY = "poisonkit_timeouts"
COPY_RECORD_KEYS = (*RECORD_KEYS, TIMEOUTS_KEY)
MIN_IMAGE_VALUES = 1024  # as in a depth map or a point cloud, but not in a rotation matrix


@dataclass(frozen=True)
class EpisodeStore:
    """An array has one row for each step, for each state (one more in each episode), or for each episode."""

    name: str
    lengths: np.ndarray  # the number of steps of each episode
    columns: Mapping[str, Column]
    read_arrays: Callable[[Sequence[str]], dict[str, np.ndarray]]  # is never given an image
    default_keys: Mapping[str, list[str]]  # by field; a column map overrides them
    records: Mapping[str, Any] = field(default_factory=dict)  # those of COPY_RECORD_KEYS
    image_keys: Collection[str] = ()  # in addition to those that `is_image` recognises
    key_errors: Mapping[str, str] = field(default_factory=dict)  # why a key is missing from `columns`
    element_names: Mapping[str, Sequence[str]] = field(default_factory=dict)
    action_spaces: Mapping[str, range | Bounds] = field(default_factory=dict)  # by key, if the source declares them
    has_done_flag: bool = False  # the flag for terminals is set at timeouts too
    has_step_flags: bool = False  # a flag before an episode's last step ends an episode too
    has_float_categories: bool = False  # floats may hold discrete actions
    requires_whole_episodes: bool = False
    notes: tuple[str, ...] = ()

    @cached_property
    def episodes(self) -> EpisodeIndex:
        return EpisodeIndex(np.cumsum(self.lengths, dtype=np.int64))

    @property
    def row_count(self) -> int:
        return int(self.episodes.stops[-1])

    @cached_property
    def images(self) -> list[str]:
        recognised = (key for key, column in self.columns.items() if is_image(column.shape[1:], column.dtype))
        return sorted({*self.image_keys, *recognised})

    def is_per_state(self, key: str) -> bool:
        return self.columns[key].shape[:1] == (self.row_count + len(self.lengths),)

    def take_states(self, values: np.ndarray, offset: int = 0) -> np.ndarray:
        """Return the per-state `values` before each step, or after it if `offset` is 1."""
        return values.take(np.arange(offset, self.row_count + offset) + self.episodes.row_episodes, axis=0)

    def iterate_extra_keys(self, skip: Collection[str]) -> Iterator[tuple[str, np.ndarray]]:
        """Yield the other keys for a flat copy. One that cannot be in it, such as an image, is a 0-d object array."""
        omitted = [*self.images, *self.key_errors]
        keys = [key for key in self.columns if key not in skip and key not in omitted]
        for key, values in self.read_arrays(keys).items():
            flat_key = get_flat_key(key)
            if self.is_per_state(key):
                yield flat_key, self.take_states(values)
                yield f"next_{flat_key}", self.take_states(values, 1)
            else:
                yield flat_key, values
        yield from ((key, np.empty((), object)) for key in dict.fromkeys(omitted))


def get_flat_key(key: str) -> str:
    """Return the name of an extra key in a flat copy, where it must not look like a part of a field."""
    root = key.partition("/")[0].lower()
    is_reserved = any(root in aliases for aliases in ALIASES.values()) and root not in ("state", "states")
    return f"infos/{key}" if is_reserved else key


def is_image(row_shape: Sequence[int], dtype: np.dtype) -> bool:
    """Two of these make an image: several axes, many values, and bytes. Arrow stores an image flattened."""
    return (len(row_shape) > 1) + (math.prod(row_shape) >= MIN_IMAGE_VALUES) + (dtype == np.uint8) >= 2


def find_keys(keys: Collection[str], *roots: str) -> list[str]:
    """Return the first of `roots` that is in `keys`, or else has children (`ROOT/KEY`, `ROOT.KEY`) there: those."""
    for root in roots:
        if matches := [root] if root in keys else [key for key in keys if key.startswith((f"{root}/", f"{root}."))]:
            return sorted(matches, key=get_natural_sort_key)
    return []
