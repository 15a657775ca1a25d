"""Statistics over the seeds of a finished grid."""

from collections.abc import Mapping
from typing import Generic

from msgspec.structs import replace

from poisonkit.data.dataset import Dataset
from poisonkit.evaluate.base import Metrics
from poisonkit.evaluate.scores import compute_dataset_return, normalise_return
from poisonkit.evaluate.statistics import Estimate, estimate_mean, estimate_paired_difference
from poisonkit.runs.grid import Cell, Condition, DataT
from poisonkit.runs.learning_trend import FinalRise, find_final_rise
from poisonkit.runs.results import RunResult

ALL_DIVERGED = "Every run diverged, so nothing was measured. Lower reward_scale or the learning rates."
MAX_RELATIVE_SHORTFALL = 0.25


class ResultGrid(Generic[DataT]):
    def __init__(self, results: Mapping[Cell[DataT], RunResult]) -> None:
        self.by_cell = dict(results)
        self.by_condition: dict[Condition[DataT], dict[int, RunResult]] = {}  # and then by seed
        for cell, result in results.items():
            self.by_condition.setdefault(cell.condition, {})[cell.seed] = result

    def add_metrics(self, metrics: Mapping[Cell[DataT], Metrics]) -> None:
        for cell, values in metrics.items():
            result = replace(self.by_cell[cell], metrics=self.by_cell[cell].metrics | values)
            self.by_cell[cell] = self.by_condition[cell.condition][cell.seed] = result

    def has_metric(self, condition: Condition[DataT], metric: str) -> bool:
        return all(metric in result.metrics for result in self.by_condition[condition].values())

    def estimate_mean(self, condition: Condition[DataT], metric: str) -> Estimate:
        return estimate_mean(list(self._get_values(condition, metric).values()))

    def estimate_difference(self, first: Condition[DataT], second: Condition[DataT], metric: str) -> Estimate:
        """Of `first` minus `second`, paired by seed."""
        return estimate_paired_difference(self._get_values(first, metric), self._get_values(second, metric))

    def is_undertrained(self, condition: Condition[DataT], dataset: Dataset) -> bool:
        """Whether the mean return is below R - `MAX_RELATIVE_SHORTFALL` |R - low|, where R is that of `dataset`."""
        mean, expected = self.estimate_mean(condition, "return")["mean"], compute_dataset_return(dataset)
        if mean is None or expected is None:
            return False
        return mean < expected - MAX_RELATIVE_SHORTFALL * abs(expected - _get_low_return(dataset))

    def find_final_rise(self, condition: Condition[DataT], dataset: Dataset) -> FinalRise | None:
        curves = (result.curve for result in self.by_condition[condition].values() if not result.diverged)
        return find_final_rise(curves, _get_low_return(dataset))

    def _get_values(self, condition: Condition[DataT], metric: str) -> dict[int, float | None]:
        return {seed: result.metrics[metric] for seed, result in self.by_condition[condition].items()}


def select_metric(dataset: Dataset) -> str | None:
    """The metric by which runs on `dataset` are compared; None without a simulator."""
    return ("score" if dataset.reference_scores else "return") if dataset.task else None


def compute_dataset_metrics(dataset: Dataset) -> dict[str, float | None]:
    """The mean return and the score of the episodes in `dataset`."""
    mean_return = compute_dataset_return(dataset)
    return {"return": mean_return, "score": normalise_return(mean_return, dataset.reference_scores)}


def _get_low_return(dataset: Dataset) -> float:
    """A random policy's return, or 0 if that is unknown."""
    return dataset.reference_scores[0] if dataset.reference_scores else 0
