"""The results of `study`. Their field names are the keys of study.json."""

from typing import Any

from msgspec import Struct, field, to_builtins

from poisonkit.audit.results import DetectionMetrics
from poisonkit.evaluate.base import Metrics
from poisonkit.evaluate.statistics import Estimate
from poisonkit.evaluate.triggered import TriggerSchedule
from poisonkit.runs.holdout import HoldoutSummary
from poisonkit.runs.results import flatten_struct
from poisonkit.runs.triggers import TriggerEffect


class StudyRun(Struct, frozen=True, kw_only=True):
    dataset: str
    attack: str
    defence: str
    victim: str
    algo: str
    sam: float
    seed: int
    metrics: Metrics = {}  # each is a key of its own in the document
    diverged: bool
    steps: int
    sam_on: list[str]
    settings: dict[str, Any]
    data_hash: str
    policy: str | None
    baseline: int  # the index of the clean run that it is paired with

    def to_document(self) -> dict[str, Any]:
        return flatten_struct(self, "metrics")


class VariantAudit(Struct, frozen=True, kw_only=True):
    dataset: str
    attack: str
    seed: int
    suite: str
    verdict: str
    clean_verdict: str
    grades: dict[str, DetectionMetrics]  # of each detector, and of "combined"
    data_hash: str


class ConditionSummary(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """One victim under one attack and one defence. Differences are paired by seed."""

    attack: str
    defence: str
    victim: str
    estimate: Estimate | None  # None without a simulator
    drop: Estimate | None = field(name="fall")  # from the clean data
    reference_victim: str | None = field(name="rival")
    over_reference_victim: Estimate | None = field(name="over_rival")
    over_undefended: Estimate | None
    held_out_error: Estimate | None = None
    error_increase: Estimate | None = None  # over the clean data
    distance: dict[str, Estimate] | None = field(name="movement", default=None)  # from the clean data's policies
    triggered: TriggerEffect | None = None
    attack_varied: bool  # whether the seeds have different data
    changed_nothing: bool
    published: float | None
    undertrained: bool
    steps: int


class DetectionSummary(Struct, frozen=True, kw_only=True):
    """One suite on the distinct variants of one attack."""

    attack: str
    suite: str
    clean_verdict: str
    found_count: int = field(name="found")
    audit_count: int = field(name="audits")
    inconclusive_count: int = field(name="inconclusive")
    auroc: float | None
    control_auroc: float | None
    recall: float | None


class Refusal(Struct, frozen=True):
    """Variants of an attack that a defence refused, or that no victim can train on. Those runs are missing."""

    attack: str
    defence: str
    seed_count: int
    reason: str  # of the first seed


class DatasetSummary(Struct, frozen=True, kw_only=True, omit_defaults=True):
    name: str
    note: str | None
    already_poisoned: bool
    content_hash: str
    metric: str | None = field(name="measure")  # None without a simulator
    is_discrete: bool = False  # the actions
    holdout: HoldoutSummary | None = None
    reference_scores: tuple[float, float] | None
    dataset_value: float | None = field(name="own")  # `metric`, of the dataset's episodes
    several_baselines: list[str]  # the victims whose settings depend on the attack
    entries: list[ConditionSummary]
    refusals: list[Refusal]
    detection: list[DetectionSummary]


class StudySummary(Struct, frozen=True, kw_only=True, omit_defaults=True):
    title: str
    out: str
    seeds: int
    episodes: int
    trigger_schedule: TriggerSchedule | None = None  # None if no run was triggered
    attacks: dict[str, dict[str, Any]]  # settings, by name
    defences: dict[str, dict[str, Any]]  # the same, without "none"
    datasets: list[DatasetSummary]
    runs: list[StudyRun]
    audits: list[VariantAudit]

    def to_document(self) -> dict[str, Any]:
        return to_builtins(self) | {"runs": [run.to_document() for run in self.runs]}


class StudyEstimate(Struct, frozen=True, kw_only=True):
    """The result of a dry run."""

    title: str
    out: str
    runs: int
    runs_left: int
    audits_left: int  # an upper bound
    seconds: float
    device: str
