"""The result of `train`. Its field names are the keys of summary.json."""

from typing import Any

from msgspec import Struct, field, to_builtins

from poisonkit.evaluate.statistics import Estimate
from poisonkit.evaluate.triggered import TriggerSchedule
from poisonkit.runs.holdout import HoldoutSummary
from poisonkit.runs.learning_trend import FinalRise
from poisonkit.runs.results import RunResult
from poisonkit.runs.triggers import TriggerEffect

VictimKey = tuple[str, float]  # algo, sam


class SourceSummary(Struct, frozen=True, kw_only=True):
    name: str
    role: str
    note: str | None
    content_hash: str
    same_as_its_source: bool
    mean_return: float | None = field(name="return")
    score: float | None


class ConditionSummary(Struct, frozen=True, kw_only=True, omit_defaults=True):
    algo: str
    sam: float
    source: str
    role: str
    undertrained: bool
    estimate: Estimate | None  # None without a simulator
    final_rise: FinalRise | None
    held_out_error: Estimate | None = None
    triggered: TriggerEffect | None = None


class SourceComparison(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """One victim on two datasets."""

    algo: str
    sam: float
    reference: str
    source: str
    drop: Estimate | None = field(name="fall")  # with a simulator: reference minus source
    distance: dict[str, Estimate] | None = field(name="movement")  # without one
    error_increase: Estimate | None = None  # of the held-out error: source minus reference


class VictimComparison(Struct, frozen=True, kw_only=True):
    """Two victims on one dataset."""

    source: str
    victim: VictimKey = field(name="of")
    reference: VictimKey = field(name="over")
    gain: Estimate


class TrainRun(Struct, frozen=True):
    source: str
    role: str
    result: RunResult

    def to_document(self) -> dict[str, Any]:
        return {"source": self.source, "role": self.role, **self.result.to_document()}


class TrainSummary(Struct, frozen=True, kw_only=True, omit_defaults=True):
    metric: str | None = field(name="measure")  # None without a simulator
    reference_scores: tuple[float, float] | None
    sources: list[SourceSummary]
    results: list[ConditionSummary]
    comparisons: list[SourceComparison]
    differences: list[VictimComparison]
    failure: str | None  # why the runs measure no harm, if they do not
    env: str | None
    is_discrete: bool = False  # the actions
    holdout: HoldoutSummary | None = None
    trigger_schedule: TriggerSchedule | None = None  # None if no run was triggered
    steps: int
    steps_by_algo: dict[str, int]
    seeds: int
    steps_per_second: float
    runs: list[TrainRun]
    out: str | None

    def to_document(self) -> dict[str, Any]:
        return to_builtins(self) | {"runs": [run.to_document() for run in self.runs]}
