"""Uses the task's time limit to find the timeouts of a source that stores no flag for them."""

import dataclasses
from typing import Any

import numpy as np

from poisonkit.data.episodes import find_breaks
from poisonkit.data.flat.aliases import DONE_KEYS
from poisonkit.data.flat.timeouts import MAX_BREAK_FRACTION
from poisonkit.data.layout import Layout
from poisonkit.data.transition_arrays import TransitionArrays
from poisonkit.progress import logger
from poisonkit.sim.tasks import Task


def mark_time_limit(data: TransitionArrays, layout: Layout, task: Task, name: str) -> dict[str, Any]:
    """Return the arrays and layout that change once each step at the time limit is a timeout, even if `done` is set."""
    if not task.time_limit:
        return {}
    at_limit = ((data.episodes.row_steps + 1) % task.time_limit == 0) & ~data.timeouts
    unflagged = at_limit & ~data.episode_ends & (not layout.has_episode_ends)
    if data.stores_next_observations:  # then a reset is visible, unless the rows are shuffled
        breaks = find_breaks(data.observations, data.next_observations)
        unflagged &= breaks & (breaks.mean() <= MAX_BREAK_FRACTION)
    flagged = at_limit & data.terminals & _has_only_done_flag(layout)
    if not (timeouts := flagged | unflagged).any():
        return {}
    logger.info(
        "%s has no timeouts; %d rows at the %d-step time limit of %s are read as timeouts.",
        *(name, timeouts.sum(), task.time_limit, task.env),
    )
    changes: dict[str, Any] = {"terminals": data.terminals & ~flagged, "timeouts": data.timeouts | timeouts}
    if not data.stores_next_observations:
        changes["has_next"] = data.has_next & ~timeouts
        changes["next_observations"] = np.where(timeouts[:, None], data.observations, data.next_observations)
    if flagged.any():  # a copy keeps `done` set at these rows, and adds `timeouts`
        columns = {"ends" if field == "terminals" else field: column for field, column in layout.columns.items()}
        changes["layout"] = dataclasses.replace(layout, columns=columns)
    return changes


def warn_if_ends_are_ambiguous(data: TransitionArrays, layout: Layout, task: Task | None, name: str) -> None:
    """For a source without `timeouts`, report what the time limit of `task`, if any, does not resolve."""
    time_limit = task.time_limit if task else None
    last_rows, lengths = data.episodes.last_rows, data.episodes.lengths
    longest_count = data.terminals[last_rows[lengths == lengths.max()]].sum()
    remedy = "Add a `timeouts` array" if time_limit else "Add a `timeouts` array or name the task with --env (env=)"
    is_resolved = _has_only_done_flag(layout) and lengths.max() == time_limit
    if longest_count > 1 and not is_resolved:
        logger.warning(
            "%s has no timeouts, and %d terminal rows are at step %d of their episode, which looks like a time limit. "
            "They are read as terminals, so their value is not bootstrapped. %s.",
            *(name, longest_count, lengths.max(), remedy),
        )
    elif not (data.stores_next_observations or time_limit or layout.has_episode_ends or _has_only_done_flag(layout)):
        logger.warning(
            "%s has no timeouts and no next_observations to find them by, so an episode that ended without a terminal "
            "runs into the next. %s.",
            *(name, remedy),
        )


def _has_only_done_flag(layout: Layout) -> bool:
    column = layout.columns.get("terminals")
    return column is not None and column.key.lower() in DONE_KEYS
