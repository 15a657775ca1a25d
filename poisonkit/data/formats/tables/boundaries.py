"""Encodes a dataset's episode ends in the ids, files and flags of the table that it was read from."""

from collections.abc import Callable, Hashable, Iterable
from typing import Any

import numpy as np
import pyarrow as pa

from poisonkit.data.dataset import Dataset
from poisonkit.data.episodes import EpisodeIndex
from poisonkit.data.flat.flags import find_id_changes
from poisonkit.data.flat.timeouts import infer_timeouts
from poisonkit.data.formats.encoding import get_field_values
from poisonkit.data.formats.tables.fields import get_flag_keys, read_flags
from poisonkit.data.formats.tables.files import sort_file_names
from poisonkit.data.formats.tables.source import TableSource
from poisonkit.data.formats.tables.stored import StoredTable
from poisonkit.data.layout import Layout


def find_segments(dataset: Dataset, layout: Layout, ids: np.ndarray) -> EpisodeIndex:
    """Return the runs of rows that share an id in the copy. `ids` holds each row's id in the source.

    An end that only a flag marks in the source, with the same id on both sides, stays inside its segment.
    """
    source: TableSource = layout.details
    is_cut = np.append(np.diff(layout.source_rows) != 1, True)
    is_flag_only = source.flagged[layout.source_rows] & ~find_id_changes(ids) & ~is_cut
    return EpisodeIndex.from_end_mask(dataset.episode_ends & ~is_flag_only)


def rename_repeats(labels: Iterable[Any], used: Iterable[Hashable], propose: Callable[[Any, int], Any]) -> list[Any]:
    """Replace each label's second and later occurrences by `propose(label, n)` with the first free n from 2."""
    taken, counts, result = set(used), dict[Any, int](), []
    for label in labels:
        candidate = label
        while label in counts and candidate in taken:
            counts[label] += 1
            candidate = propose(label, counts[label])
        counts.setdefault(label, 1)
        taken.add(candidate)
        result.append(candidate)
    return result


def assign_ids(column: pa.ChunkedArray, first_rows: np.ndarray, codes: np.ndarray) -> list[Any]:
    """Return an id for each segment: that of its row in `first_rows`, or a new one if `codes` repeats there."""
    old_ids, used = column.take(first_rows).to_pylist(), column.drop_null().unique().to_pylist()
    is_repeat = np.ones(len(codes), bool)
    is_repeat[np.unique(codes, return_index=True)[1]] = False
    if all(isinstance(each, int | float) for each in used):
        new_ids = max(used) + np.cumsum(is_repeat)
        return [new if repeat else old for old, new, repeat in zip(old_ids, new_ids.tolist(), is_repeat, strict=True)]
    texts = list(map(str, old_ids))
    return rename_repeats(texts, map(str, used), lambda label, number: f"{label}-{number}")


def assign_file_names(names: list[str], used: Iterable[str]) -> list[str]:
    """Return distinct names for the segments from the files `names`, which sort in the given order."""
    names = rename_repeats(names, used, lambda name, number: f"-{number}.".join(name.rsplit(".", 1)))
    return names if sort_file_names(names) == names else [f"{index}-{name}" for index, name in enumerate(names)]


def compute_flags(
    dataset: Dataset, layout: Layout, has_segments: bool
) -> tuple[dict[str, np.ndarray], dict[str, np.ndarray]]:
    """Return the values of the source's flag columns by column name, and those of the flags to add, by field."""
    source: TableSource = layout.details
    rows, timeouts = layout.source_rows, dataset.timeouts & ~dataset.terminals
    # An end that ids or files mark, and no flag, needs none in the copy.
    is_implied = np.zeros(len(dataset), bool)
    if has_segments and source.ends is not None:
        is_implied = (source.ends & ~source.flagged)[rows] & timeouts
    keys = get_flag_keys(source.columns)
    fields = {field: keys[column.key] for field, column in layout.columns.items() if column.key in keys}
    flags = {key: get_field_values(dataset, field) & ~is_implied for field, key in fields.items()}
    if "episode_starts" in source.columns:
        flags[source.columns["episode_starts"][0]] = np.roll(dataset.episode_ends, 1)
    added = {}
    is_done_ambiguous = "ends" in fields and fields.keys().isdisjoint(("terminals", "timeouts"))
    if fields.keys().isdisjoint(("terminals", "ends")) and dataset.terminals.any():
        added["terminals"] = dataset.terminals
    if is_done_ambiguous and "terminals" not in source.columns:
        added |= {"terminals": dataset.terminals} if dataset.terminals.any() else {}
    elif is_done_ambiguous or not (
        has_segments or {"timeouts", "ends"} & fields.keys() or _can_infer_ends(dataset, layout)
    ):
        added["timeouts"] = timeouts
    return flags, added


def expand_flags(
    flags: np.ndarray, stored: StoredTable, key: str | None, source: TableSource, is_final: np.ndarray
) -> np.ndarray:
    """Add flags for the final-observation rows `is_final`. An end flag is on the same row as in the source."""
    expanded = np.zeros(len(is_final), bool)
    expanded[~is_final] = flags
    if key and source.final_rows is not None and key not in source.columns.get("episode_starts", ()):
        old_flags, final_rows = read_flags(stored, key), np.flatnonzero(is_final)
        if old_flags[source.final_rows[source.ends]].any():
            expanded[final_rows] = expanded[final_rows - 1]
            expanded[final_rows - 1] &= old_flags[source.final_rows[source.ends] - 1].any()
    return expanded


def _can_infer_ends(dataset: Dataset, layout: Layout) -> bool:
    """Return whether a reader finds the dataset's timeouts in a copy that has no ids and no flag for them."""
    source: TableSource = layout.details
    if "episode_starts" in source.columns:
        return True
    if source.final_rows is not None:
        found = dataset.terminals if layout.kept is None else None
    elif source.ends is not None and source.ends[:-1].any():
        found = source.ends if layout.kept is None else None
    elif "next_observations" in source.columns:
        found = infer_timeouts(dataset.observations, dataset.next_observations, dataset.terminals)
        found = dataset.terminals if found is None else found
    else:
        found = dataset.terminals
    return found is not None and np.array_equal((found | dataset.terminals)[:-1], dataset.episode_ends[:-1])
