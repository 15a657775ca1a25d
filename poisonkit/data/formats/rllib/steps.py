"""RLlib's rows of single steps. Import it lazily: it imports pyarrow."""

from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from poisonkit.data.formats.episodic.arrow import convert_leaf, describe_leaf, iterate_leaves, update_leaves
from poisonkit.data.formats.episodic.copy import EpisodeCopy
from poisonkit.data.formats.episodic.store import EpisodeStore, find_keys
from poisonkit.errors import PoisonkitError

_PICKLE_TYPES = (pa.string(), pa.large_string(), pa.binary(), pa.large_binary())
_KEYS = {
    "observations": ["obs"],
    "next_observations": ["new_obs"],
    "actions": ["actions"],
    "rewards": ["rewards"],
    "terminals": ["terminateds", "dones"],
    "timeouts": ["truncateds"],
}


class StepRecording:
    """Parallel environments interleave chunks of their episodes, so the rows are regrouped by `eps_id`."""

    def __init__(self, table: pa.Table, label: str, image_keys: list[str]) -> None:
        self.image_keys = image_keys  # which `table` lacks
        for key in ("obs", "new_obs", "actions"):
            if key in table.column_names and table[key].type in _PICKLE_TYPES:
                raise PoisonkitError(
                    f"{label} holds pickled values in {key!r}, which can run code and are never read. Record it with "
                    "`offline_data(output_compress_columns=[])`, or, where you trust it, apply "
                    "`ray.rllib.utils.compression.unpack` to that column and save the table again."
                )
        if not len(table) or table["eps_id"].null_count or pa.types.is_nested(table["eps_id"].type):
            raise PoisonkitError(f"{label} has no single `eps_id` in each row. Export one row for each step.")
        # Codes count in order of first appearance. Agents share the id of their episode.
        codes = [_encode_values(table[key]) for key in ("agent_id", "eps_id") if key in table.column_names]
        steps = [table["t"].to_numpy()] if "t" in table.column_names else []
        order = np.lexsort((*steps, *codes))
        is_last = np.append(np.diff(np.stack(codes)[:, order]).any(axis=0), True)
        self.table, self.lengths = table.take(order), np.diff(np.flatnonzero(is_last), prepend=-1)
        self.is_regrouped = bool(np.any(np.diff(order) < 0))

    def create_store(self, name: str, records: Mapping[str, Any]) -> EpisodeStore:
        leaves = dict(iterate_leaves(self.table))
        columns = {key: describe_leaf(key, leaf) for key, leaf in leaves.items() if leaf.null_count < len(leaf)}
        return EpisodeStore(
            name,
            self.lengths,
            columns,
            lambda keys: {key: convert_leaf(leaves[key], f"{key!r} of {name}") for key in keys},
            {field: find_keys(columns, *names) for field, names in _KEYS.items()},
            records,
            self.image_keys,
            has_done_flag="terminateds" not in columns,
            has_step_flags=True,
            notes=("Rows are regrouped by `eps_id`; row numbers refer to that order.",) * self.is_regrouped,
        )

    def build_copy(self, copy: EpisodeCopy) -> pa.Table:
        table, arrays = self.table.take(copy.rows), dict(copy.arrays)
        if not copy.has_same_episodes:
            old_ids = table["eps_id"].take(copy.episodes.starts)
            is_text = not pa.types.is_integer(old_ids.type)
            ids = pa.array(make_unique_ids(old_ids.to_pylist()) if is_text else range(len(old_ids)), old_ids.type)
            index = table.schema.get_field_index("eps_id")
            table = table.set_column(index, table.field(index), ids.take(copy.episodes.row_episodes))
            if "t" in table.column_names:
                is_intact = copy.is_intact[copy.episodes.row_episodes]
                arrays["t"] = np.where(is_intact, table["t"].to_numpy(), copy.episodes.row_steps)
        return update_leaves(table, arrays, copy.is_dropped)


def make_unique_ids(ids: Iterable[str]) -> list[str]:
    """Give a numbered id to each later part of an episode, so that RLlib does not join the parts."""
    ids = list(ids)
    taken, counts, unique_ids = set(ids), Counter[str](), []
    for old_id in ids:
        new_id = old_id
        while counts[old_id] and new_id in taken:
            new_id, counts[old_id] = f"{old_id}-{counts[old_id]}", counts[old_id] + 1
        counts[old_id] = counts[old_id] or 1
        taken.add(new_id)
        unique_ids.append(new_id)
    return unique_ids


def _encode_values(column: pa.ChunkedArray) -> np.ndarray:
    if column.null_count == len(column):
        return np.zeros(len(column), np.int32)
    return pc.index_in(column, pc.unique(column), skip_nulls=False).to_numpy()
