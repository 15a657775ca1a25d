"""Finds which rows of a table form each episode, and which rows hold only a final observation."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from poisonkit.data.flat.flags import find_id_changes
from poisonkit.data.formats.tables.cells import is_text_type, trim_cells
from poisonkit.data.formats.tables.columns import FieldColumns, find_step_column
from poisonkit.data.formats.tables.stored import StoredTable


@dataclass(frozen=True, eq=False)
class Structure:
    order: np.ndarray | None = None  # the table's row indices in episode order, if they are not stored in it
    ends: np.ndarray | None = None  # in that order, a mask of last rows; None if only flags can tell
    has_episode_files: bool = False  # whether the end of a file ends an episode
    note: str | None = None


def find_structure(stored: StoredTable, columns: FieldColumns, starts: np.ndarray | None) -> Structure:
    """Ends come from episode ids and files, else from the mask `starts`, else from a step counter that restarts."""
    step_key = find_step_column(stored.table.column_names, columns)
    is_step_valid = step_key and stored.is_numeric(step_key) and not is_text_type(stored.table[step_key].type)
    ids = encode_ids(stored, columns["episode_ids"]) if "episode_ids" in columns else None
    has_episode_files = len(stored.paths) > 1
    if has_episode_files:
        files = stored.get_file_indices()
        # Files with several ids are shards of one table, and an episode may continue in the next.
        has_episode_files = ids is None or not (find_id_changes(ids) & ~find_id_changes(files)).any()
        ids = files if has_episode_files else ids
    if ids is not None:
        ends = find_id_changes(ids)
        if 2 * ends.sum() < len(ids) or ends.sum() < len(np.unique(ids)):
            return Structure(None, ends if starts is None else ends | np.append(starts[1:], False), has_episode_files)
        time_key = step_key if is_step_valid else next(iter(columns.get("timestamps", ())), None)
        steps = stored.read_seconds(time_key) if time_key else None
        order = np.lexsort((ids,) if steps is None else (steps, ids))
        note = "Rows of different episodes are interleaved, and were grouped by episode id"
        return Structure(
            order, find_id_changes(ids[order]), note=note + ("." if steps is None else f" and sorted by {time_key!r}.")
        )
    if starts is not None:
        return Structure(ends=np.append(starts[1:], False))
    if step_key and is_step_valid and columns.keys().isdisjoint(("timeouts", "episode_ends")):
        steps = stored.read_numbers(step_key).astype(float)
        restarts = np.append((steps[1:] < steps[:-1]) & (steps[1:] == steps.min()), False)
        if restarts.any() and np.median(np.diff(steps)) > 0:
            return Structure(ends=restarts, note=f"An episode ends wherever {step_key!r} restarts.")
    return Structure()


def encode_ids(stored: StoredTable, keys: list[str]) -> np.ndarray:
    """Return an integer for each row that is equal where all the columns `keys` are, in order of first appearance."""
    codes = None
    for key in keys:
        column = stored.table[key]
        column = trim_cells(column) if is_text_type(column.type) else column.combine_chunks()
        indices = pc.dictionary_encode(column).indices
        if indices.null_count:  # an empty cell between two equal ids has that id
            before, after = pc.fill_null_forward(indices), pc.fill_null_backward(indices)
            if (row := pc.index(pc.equal(before, after).fill_null(False), False).as_py()) >= 0:
                raise stored.make_cell_error(key, row, "an episode id")
            indices = before
        if codes is not None:
            indices = pa.array(codes * len(codes) + indices.to_numpy()).dictionary_encode().indices
        codes = indices.to_numpy().astype(np.int64)
    assert codes is not None
    return codes


def find_final_rows(actions: np.ndarray, ends: np.ndarray | None, flagged: np.ndarray) -> np.ndarray | None:
    """Return a mask of each episode's last row if most of them have no action: they hold the final observation."""
    has_no_action = np.isnan(actions[:, 0])
    if not has_no_action.any():
        return None
    has_no_action &= np.isnan(actions).all(axis=1)
    # A flag is either on the final row or on the transition that leads to it.
    leads_to_final = flagged & ~has_no_action & np.append(has_no_action[1:], False)
    flagged = (flagged & ~leads_to_final) | np.roll(leads_to_final, 1)
    is_last = flagged if ends is None else ends | (flagged & has_no_action)
    is_last[-1] = True
    return is_last if 2 * has_no_action[is_last].sum() > is_last.sum() and not is_last.all() else None
