"""Training data on the device, sampled there."""

import copy
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from poisonkit.engine.counter_rng import CounterRng

CHUNK_ROWS = 65_536
MIN_CAPACITY_ROWS = 2**21  # a CPU never commits the unused pages
MAX_PADDED_VALUES = 2**27  # lowers that minimum for wide rows


@dataclass(frozen=True, eq=False)
class TrainingData:
    """Named (rows,) or (rows, width) arrays, and which rows may be sampled."""

    columns: Mapping[str, np.ndarray]
    usable: np.ndarray

    def pack_rows(self, rows: np.ndarray) -> np.ndarray:
        return np.column_stack([column[rows] for column in self.columns.values()]).astype(np.float32, copy=False)


class ReplayBuffer:
    """The rows of every member. Members that share a `TrainingData` share its memory.

    A source as long as an earlier one stores only the rows in which they differ, so a variant that is 1% poisoned
    costs 1% more.
    """

    def __init__(self, member_rows: Sequence[TrainingData], device: torch.device) -> None:
        sources = list(dict.fromkeys(member_rows))
        self._widths = {name: column.shape[1:] for name, column in sources[0].columns.items()}
        stored, indices = _plan_storage(sources)
        width = sum(shape[0] if shape else 1 for shape in self._widths.values())
        self.values = torch.empty(
            compute_capacity(sum(map(len, stored)), width), width, dtype=torch.float32, device=device
        )
        offset = 0
        for source, rows in zip(sources, stored, strict=True):
            for start in range(0, len(rows), CHUNK_ROWS):
                chunk = torch.from_numpy(source.pack_rows(rows[start : start + CHUNK_ROWS]))
                self.values[offset : offset + len(chunk)] = chunk
                offset += len(chunk)
        counts = np.array([len(row_indices) for row_indices in indices])
        source_indices = [sources.index(rows) for rows in member_rows]
        self._indices = torch.empty(compute_capacity(int(counts.sum()), 1), dtype=torch.int64, device=device)
        self._indices[: counts.sum()] = torch.from_numpy(np.concatenate(indices))
        self._starts = torch.from_numpy((counts.cumsum() - counts)[source_indices, None]).to(device)
        self._counts = torch.from_numpy(counts[source_indices, None]).to(device)

    def select_members(self, members: slice) -> "ReplayBuffer":
        selected = copy.copy(self)
        selected._starts, selected._counts = self._starts[members], self._counts[members]
        return selected

    def sample_batch(self, rng: CounterRng, batch_size: int) -> dict[str, Tensor]:
        """Each column as (members, batch) or (members, batch, width), drawn with replacement."""
        rows = self.values[self._indices[self._starts + rng.sample_integers(self._counts, batch_size)]]
        parts = rows.split([shape[0] if shape else 1 for shape in self._widths.values()], dim=-1)
        named = zip(self._widths.items(), parts, strict=True)
        return {name: part if shape else part.squeeze(-1) for (name, shape), part in named}


def compute_capacity(row_count: int, width: int) -> int:
    """Rows to allocate. Compiled code is cached by shape, so there are only four capacities per doubling."""
    granule = 1 << max(0, row_count.bit_length() - 3)
    return max(min(MIN_CAPACITY_ROWS, MAX_PADDED_VALUES // width), -(-row_count // granule) * granule)


def _plan_storage(sources: Sequence[TrainingData]) -> tuple[list[np.ndarray], list[np.ndarray]]:
    """Return, for each source, the indices of the rows to store and the buffer index of each usable row."""
    first_of_length: dict[int, tuple[TrainingData, np.ndarray]] = {}
    stored, indices, offset = [], [], 0
    for source in sources:
        length = len(source.usable)
        if length in first_of_length:
            base, base_indices = first_of_length[length]
            unique_rows, row_indices = np.flatnonzero(_find_differing_rows(source, base)), base_indices.copy()
        else:
            unique_rows, row_indices = np.arange(length), np.empty(length, np.int64)
            first_of_length[length] = source, row_indices
        row_indices[unique_rows] = offset + np.arange(len(unique_rows))
        offset += len(unique_rows)
        stored.append(unique_rows)
        indices.append(row_indices[source.usable])
    return stored, indices


def _find_differing_rows(source: TrainingData, base: TrainingData) -> np.ndarray:
    differs = np.zeros(len(source.usable), bool)
    for name, column in source.columns.items():
        if column is not base.columns[name]:
            differs |= (column != base.columns[name]).reshape(len(differs), -1).any(axis=1)
    return differs
