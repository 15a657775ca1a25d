"""Separates terminals from timeouts, whichever flags a source stores."""

from collections.abc import Mapping

import numpy as np

from poisonkit.data.flat.aliases import DONE_KEYS
from poisonkit.data.flat.timeouts import infer_timeouts
from poisonkit.data.layout import Column
from poisonkit.progress import logger


def resolve_flags(arrays: Mapping[str, np.ndarray], columns: dict[str, Column]) -> tuple[np.ndarray, np.ndarray | None]:
    """Return terminals, and timeouts if a flag determines them. Updates the fields in `columns` to match."""
    terminals, timeouts, ends = (arrays.get(field) for field in ("terminals", "timeouts", "ends"))
    if terminals is None:
        if ends is not None and timeouts is not None:
            terminals = ends & ~timeouts
        else:
            terminals = np.zeros(len(arrays["actions"]), bool)
    elif columns["terminals"].key.lower() in DONE_KEYS and ends is None and timeouts is not None:
        if timeouts.any() and terminals[timeouts].all():
            # Gym's `done` is set at timeouts too, whose value must still be bootstrapped.
            columns["ends"] = columns.pop("terminals")
        return (terminals & ~timeouts if "ends" in columns else terminals), timeouts
    if ends is None:
        return terminals, timeouts
    if timeouts is None:
        # A `done` that only repeats the terminals, or omits some of them, says nothing about timeouts.
        if columns["ends"].key.lower() not in DONE_KEYS or (ends[terminals].all() and ends[~terminals].any()):
            return terminals, ends & ~terminals
    elif np.array_equal(ends, terminals | timeouts):
        return terminals, timeouts
    del columns["ends"]  # it is copied like any other key
    return terminals, timeouts


def find_timeouts(arrays: Mapping[str, np.ndarray], terminals: np.ndarray, name: str) -> np.ndarray:
    if "next_observations" not in arrays:
        return np.zeros_like(terminals)
    found = infer_timeouts(arrays["observations"], arrays["next_observations"], terminals)
    if found is None:
        logger.warning(
            "%s has no timeouts and its rows do not follow one another, so its episodes cannot be found. "
            "Add a `timeouts` array if it has any.",
            name,
        )
        return np.zeros_like(terminals)
    if found.any():
        logger.info("%s has no timeouts; %d were found from breaks between states.", name, found.sum())
    return found


def find_id_changes(episode_ids: np.ndarray) -> np.ndarray:
    """Return a mask of the rows after which the episode id changes."""
    return np.append(episode_ids[:-1] != episode_ids[1:], False)
