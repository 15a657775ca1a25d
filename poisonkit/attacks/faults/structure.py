"""Faults that change end flags, links between rows or the row count."""

import dataclasses

import msgspec
import numpy as np

from poisonkit.attacks.faults.site import InapplicableFaultError, Site, list_rows
from poisonkit.attacks.faults.values import Injection
from poisonkit.data.dataset import Dataset
from poisonkit.data.patch import replace_arrays


def inject_missing_boundary(site: Site) -> Injection:
    rows = _choose_boundaries(site)
    return _join_rows(_set_flags(site.data, rows, terminal=False, timeout=False), rows), rows


def inject_reset_as_next_state(site: Site) -> Injection:
    if not site.data.stores_next_observations:
        raise InapplicableFaultError("the data stores no next observations")
    rows = _choose_boundaries(site)
    return _join_rows(site.data, rows), rows


def inject_stale_first_observation(site: Site) -> Injection:
    rows = _choose_boundaries(site, offset=1)
    observations = site.data.observations.copy()
    observations[rows + 1] = site.data.next_observations[rows]
    return replace_arrays(site.data, {"observations": observations}), rows + 1


def inject_dropped_frames(site: Site) -> Injection:
    """The chosen row precedes the gap, and its next observation is the state after the gap."""
    data = site.data
    drawn_length = min(int(site.rng.integers(5, 21)), max(1, int(np.median(data.episodes.lengths)) // 2))
    length = site.details["length"] = site.config.length or drawn_length
    gaps = dataclasses.replace(site, config=msgspec.structs.replace(site.config, length=length)).choose_segments()
    kept_rows = np.delete(np.arange(len(data)), list_rows(gaps))
    rows = np.searchsorted(kept_rows, [gap.start - 1 for gap in gaps])
    return _join_rows(_set_flags(data.take_rows(kept_rows), rows, terminal=False, timeout=False), rows), rows


def inject_false_terminals(site: Site) -> Injection:
    rows = list_rows(site.choose_segments())
    return _set_flags(site.data, rows, terminal=True, timeout=False), rows


def inject_false_timeouts(site: Site) -> Injection:
    rows = list_rows(site.choose_segments())
    return _set_flags(site.data, rows, terminal=False, timeout=True), rows


def inject_timeouts_as_terminals(site: Site) -> Injection:
    """At the time limit, which is the length of the longest episode if several reach it."""
    data, episodes = site.data, site.data.episodes
    is_at_limit = (episodes.lengths == episodes.lengths.max()) & ~data.terminals[episodes.last_rows]
    if is_at_limit.sum() < 3:
        raise InapplicableFaultError("fewer than 3 episodes end at a time limit")
    rows = episodes.last_rows[site.choose_episodes(is_at_limit)]
    return _set_flags(data, rows, terminal=True, timeout=False), rows


def inject_duplicates(site: Site) -> Injection:
    """The copies are appended."""
    row_count = len(site.data)
    data = site.data.take_rows(np.append(np.arange(row_count), list_rows(site.choose_segments())))
    ends = np.array([row_count - 1, len(data) - 1])
    unflagged_ends = ends[~data.terminals[ends]]
    return _set_flags(data, unflagged_ends, terminal=False, timeout=True), np.arange(row_count, len(data))


def inject_near_duplicates(site: Site) -> Injection:
    size, columns = site.choose_size(site.draw_log_uniform(1e-5, 1e-3)), site.choose_columns(None)
    data, _ = inject_duplicates(site)
    copies = data.episodes.list_slices()[len(site.data.episodes) :]
    return dataclasses.replace(site, data=data).transform_values(
        columns, lambda old: old + size * site.std[columns] * site.rng.normal(size=old.shape), copies
    )


def _choose_boundaries(site: Site, offset: int = 0) -> np.ndarray:
    """Return last rows that a reset follows: those of the chosen episodes, or with `offset` 1 of their predecessors."""
    data, last_rows = site.data, site.data.episodes.last_rows
    is_reset = (data.next_observations[last_rows[:-1]] != data.observations[last_rows[:-1] + 1]).any(axis=1)
    return last_rows[site.choose_episodes(np.roll(np.append(is_reset, False), offset)) - offset]


def _set_flags(data: Dataset, rows: np.ndarray, *, terminal: bool, timeout: bool) -> Dataset:
    arrays = {"terminals": data.terminals.copy(), "timeouts": data.timeouts.copy()}
    arrays["terminals"][rows], arrays["timeouts"][rows] = terminal, timeout
    if not data.stores_next_observations and (terminal or timeout):  # a reader finds none after an episode's end
        arrays["has_next"] = data.has_next.copy()
        arrays["has_next"][rows] = False
    # With this layout, a copy rebuilds the extra keys that mark episodes.
    layout = data.layout and data.layout.take_rows(np.arange(len(data)), data.episode_ends)
    return replace_arrays(data, arrays).replace(layout=layout)


def _join_rows(data: Dataset, rows: np.ndarray) -> Dataset:
    """Return the data in which the next observation of `rows` is the following row's observation."""
    next_observations, has_next = data.next_observations.copy(), data.has_next.copy()
    next_observations[rows], has_next[rows] = data.observations[rows + 1], True
    return replace_arrays(data, {"next_observations": next_observations, "has_next": has_next})
