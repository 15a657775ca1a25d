"""Chooses episodes of a reference dataset, and keeps them out of training in every variant of it."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated

import msgspec
import numpy as np

from poisonkit.data.arrays import hash_rows
from poisonkit.data.dataset import Dataset
from poisonkit.errors import PoisonkitError
from poisonkit.evaluate.held_out import HeldOutEvaluator

HoldoutFraction = Annotated[float, msgspec.Meta(ge=0, le=0.5)]
DEFAULT_FRACTION = 0.1  # without a simulator
MATCHED_FIELDS = ("observations", "actions")


class HoldoutSummary(msgspec.Struct, frozen=True):
    source: str
    row_count: int
    episode_count: int  # 0 if there are too few episodes, so that the end of each is held out
    is_discrete: bool
    constant_error: float  # of the best constant action


@dataclass(frozen=True, eq=False)
class _HeldOutRows:
    """Those of one dataset, and how to recognise them in a copy that an attack or a repair has changed."""

    episode_ends: np.ndarray
    row_mask: np.ndarray
    episode_hashes: np.ndarray
    value_hashes: Sequence[np.ndarray]  # for each of `MATCHED_FIELDS`, of values that occur in no training row

    @classmethod
    def from_mask(cls, dataset: Dataset, row_mask: np.ndarray) -> _HeldOutRows:
        is_whole = dataset.episodes.sum_by_episode(row_mask) == dataset.episodes.lengths
        hashes = [hash_rows(getattr(dataset, field)) for field in MATCHED_FIELDS]
        exclusive = [np.setdiff1d(each[row_mask], each[~row_mask]) for each in hashes]
        return cls(dataset.episode_ends, row_mask, _hash_episodes(dataset)[is_whole], exclusive)

    def mask_matching_rows(self, dataset: Dataset) -> np.ndarray:
        pairs = zip(MATCHED_FIELDS, self.value_hashes, strict=True)
        matches = np.any([np.isin(hash_rows(getattr(dataset, field)), hashes) for field, hashes in pairs], axis=0)
        episodes = dataset.episodes
        is_held_out = np.isin(_hash_episodes(dataset), self.episode_hashes)
        is_held_out |= episodes.sum_by_episode(matches) > episodes.lengths / 2
        matches |= is_held_out[episodes.row_episodes]
        return matches | self.row_mask if np.array_equal(dataset.episode_ends, self.episode_ends) else matches


@dataclass(frozen=True, eq=False)
class Holdout:
    summary: HoldoutSummary
    evaluator: HeldOutEvaluator
    known: tuple[_HeldOutRows, ...]

    def add_variant(self, dataset: Dataset) -> Holdout:
        """Return a holdout that also recognises these rows in a repair of the variant `dataset`."""
        rows = _HeldOutRows.from_mask(dataset, self._mask_rows(dataset))
        return dataclasses.replace(self, known=(*self.known, rows))

    def measure_on(self, dataset: Dataset) -> Holdout:
        """Return a holdout that measures errors on the copies of its rows in `dataset`, if that has any."""
        if not (row_mask := self._mask_rows(dataset)).any():
            return self
        evaluator = HeldOutEvaluator.from_rows(dataset, row_mask)
        summary = msgspec.structs.replace(self.summary, constant_error=evaluator.compute_constant_error())
        return dataclasses.replace(self, summary=summary, evaluator=evaluator)

    def select_training_rows(self, dataset: Dataset) -> Dataset:
        keep_mask = ~self._mask_rows(dataset)
        if not keep_mask.any():
            raise PoisonkitError(f"Every row of {dataset.name} is held out of {self.summary.source}. Set holdout to 0.")
        return dataset.select_rows(keep_mask)

    def _mask_rows(self, dataset: Dataset) -> np.ndarray:
        return np.any([rows.mask_matching_rows(dataset) for rows in self.known], axis=0)


def choose_holdout(reference: Dataset, fraction: float | None) -> Holdout | None:
    """None if `fraction` of the data is no row. Identical episodes count once, and are held out together."""
    if fraction is None:
        fraction = 0 if reference.task else DEFAULT_FRACTION
    if not fraction:
        return None
    episodes, hashes = reference.episodes, _hash_episodes(reference)
    distinct = np.sort(np.unique(hashes, return_index=True)[1])  # by index, so that the units change no choice
    chosen = np.random.default_rng(0).permutation(distinct)[: round(fraction * len(distinct))]
    episode_mask = np.isin(hashes, hashes[chosen])
    row_mask = episode_mask[episodes.row_episodes]
    if not len(chosen):
        row_mask = episodes.row_steps >= np.ceil((1 - fraction) * episodes.lengths)[episodes.row_episodes]
    if not row_mask.any():
        return None
    evaluator = HeldOutEvaluator.from_rows(reference, row_mask)
    counts = int(row_mask.sum()), int(episode_mask.sum())
    summary = HoldoutSummary(reference.name, *counts, bool(reference.categories), evaluator.compute_constant_error())
    return Holdout(summary, evaluator, (_HeldOutRows.from_mask(reference, row_mask),))


def split_variants(datasets: Sequence[Dataset], holdout: Holdout | None) -> list[Dataset]:
    """The training rows of each of `datasets`, where a variant comes before its repair."""
    if holdout is None:
        return list(datasets)
    splits = [holdout.select_training_rows(datasets[0])]
    for dataset in datasets[1:]:
        splits.append(holdout.select_training_rows(dataset))
        holdout = holdout.add_variant(dataset)
    return splits


def _hash_episodes(dataset: Dataset) -> np.ndarray:
    episodes = dataset.episodes
    step_factors = np.random.default_rng(0).integers(2**63, size=episodes.lengths.max(), dtype=np.uint64) * 2 + 1
    row_hashes = hash_rows(dataset.observations, dataset.actions) * step_factors[episodes.row_steps]
    return np.add.reduceat(row_hashes, episodes.starts)
