"""Rolls out finished runs under the triggers of their data, and compares each with its clean control."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Generic

from msgspec import Struct

from poisonkit.data.trigger import Trigger
from poisonkit.evaluate.statistics import Estimate, estimate_mean
from poisonkit.evaluate.triggered import TriggeredEvaluator, TriggerSchedule
from poisonkit.runs.aggregation import ResultGrid
from poisonkit.runs.grid import Cell, Condition, DataT
from poisonkit.runs.jobs import Job
from poisonkit.runs.pipeline import evaluate_runs
from poisonkit.runs.store import Store


class TriggerEffect(Struct, frozen=True):
    """Of one victim on one dataset. Differences are paired by seed."""

    estimate: Estimate  # under the trigger
    drop: Estimate  # without the trigger minus with it
    excess_drop: Estimate | None  # `drop` minus the control's under the same trigger; None for a control


@dataclass(frozen=True)
class TriggerPlan(Generic[DataT]):
    triggers: Mapping[Cell[DataT], Trigger]  # of the runs whose data records one
    controls: Mapping[Condition[DataT], Condition[DataT]]  # the same victim, on data that records none
    schedule: TriggerSchedule

    def add_metrics(
        self, store: Store, jobs: Mapping[Cell[DataT], Job], grid: ResultGrid[DataT], episodes: int
    ) -> None:
        """A control's own `triggered_return` is under the first trigger that it is compared on."""
        groups = defaultdict(list)
        for cell, trigger in self.triggers.items():
            groups[trigger, jobs[cell].population_key].append(cell)  # which is one task
        for (trigger, _), cells in reversed(groups.items()):
            controls = {
                cell: Cell(self.controls[cell.condition], cell.seed)
                for cell in cells
                if cell.condition in self.controls
            }
            evaluator = TriggeredEvaluator(trigger, self.schedule, episodes)
            metrics = evaluate_runs(store, {cell: jobs[cell] for cell in (*cells, *controls.values())}, evaluator)
            grid.add_metrics(metrics)
            for cell, control in controls.items():
                grid.add_metrics({cell: {f"control_{name}": value for name, value in metrics[control].items()}})

    def estimate_effect(
        self, grid: ResultGrid[DataT], condition: Condition[DataT], metric: str
    ) -> TriggerEffect | None:
        runs, key = {seed: run.metrics for seed, run in grid.by_condition[condition].items()}, f"triggered_{metric}"
        if not grid.has_metric(condition, key):
            return None
        drops = {seed: _compute_difference(metrics[metric], metrics[key]) for seed, metrics in runs.items()}
        excess_drop = None
        if condition in self.controls:
            controls = grid.by_condition[self.controls[condition]]
            control_drops = {
                seed: _compute_difference(controls[seed].metrics[metric], runs[seed][f"control_{key}"]) for seed in runs
            }
            excess_drop = estimate_mean([_compute_difference(drops[seed], control_drops[seed]) for seed in runs])
        return TriggerEffect(grid.estimate_mean(condition, key), estimate_mean(list(drops.values())), excess_drop)


def _compute_difference(first: float | None, second: float | None) -> float | None:
    return None if first is None or second is None else first - second
