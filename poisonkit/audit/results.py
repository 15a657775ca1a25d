"""An audit's result types. The field names of the summaries are the keys of `--json`."""

from functools import cached_property
from typing import Any, Literal

import msgspec
import numpy as np

from poisonkit.audit.causes import Cause
from poisonkit.audit.detector import Case
from poisonkit.audit.episode_ranking import EpisodeRanking
from poisonkit.audit.findings import Finding, Severity
from poisonkit.audit.kinds import Unchecked

Verdict = Literal["found", "nothing found", "inconclusive"]
DetectorMode = Literal["facts", "decide", "rank"]


class DetectionLimit(msgspec.Struct, frozen=True):
    rate: float  # the fraction of rows that were perturbed
    smallest: dict[str, float | None]  # by field: the smallest detected norm, in standard deviations


class DetectorSummary(msgspec.Struct, frozen=True):
    role: DetectorMode
    status: Literal["found", "ran", "skipped"]
    flagged: int
    remark: str


class FindingSummary(msgspec.Struct, frozen=True):
    kind: str
    severity: Severity
    field: str | None
    columns: list[str]
    episodes: list[int]
    row_count: int
    row_ranges: list[list[int]]  # the first and last row of each of the first runs
    message: str
    evidence: dict[str, float]
    repair: str
    notes: list[str]  # the other findings that have this cause


class RankedEpisode(msgspec.Struct, frozen=True):
    episode: int
    score: float
    reason: str
    row_count: int
    rows_flagged: int


class FlaggedRow(msgspec.Struct, frozen=True):
    row: int
    episode: int
    step: int
    reason: str


class DetectionMetrics(msgspec.Struct, frozen=True):
    """None where a metric is undefined."""

    auroc: float | None = None
    average_precision: float | None = None
    recall_at_low_fpr: float | None = None
    control_auroc: float | None = None
    precision: float | None = None
    recall: float | None = None


class TruthSummary(msgspec.Struct, frozen=True):
    rows_chosen: int
    rows_touched: int
    control_verdict: Verdict
    detectors: dict[str, DetectionMetrics]


class AuditReport(msgspec.Struct, frozen=True, omit_defaults=True):
    verdict: Verdict
    findings: list[FindingSummary]  # most serious first
    checked: list[str]  # kinds
    unchecked: list[Unchecked]
    seed: int
    reference: str | None
    sensitivity: DetectionLimit | None
    source: str
    note: str | None
    content_hash: str
    suite: str
    episode_count: int
    episode_names: list[str]  # each episode's file name or id, if the source is a table that has them
    rows: int
    rows_flagged: int
    share_flagged: float
    fields: dict[str, int]  # flagged rows by field, or under "rows" if it is unknown
    detectors: dict[str, DetectorSummary]
    episodes: list[RankedEpisode]  # most suspect first
    worst_rows: list[FlaggedRow]
    notices: list[str]
    blind_spots: list[str]
    manifest: list[str]
    truth: TruthSummary | None = None


class Audit(msgspec.Struct, frozen=True, eq=False, dict=True):
    report: AuditReport
    scores: dict[str, np.ndarray]  # by detector, and "combined"; higher is more anomalous, NaN if not applicable
    flagged: np.ndarray  # (rows,) bool
    episode_ranking: EpisodeRanking
    findings: dict[str, tuple[Finding, ...]]  # by detector, before they are merged
    causes: list[Cause]  # one for each entry of `report.findings`
    case: Case  # holds the fitted models, which repair reuses

    @property
    def verdict(self) -> Verdict:
        return self.report.verdict

    @cached_property
    def summary(self) -> dict[str, Any]:
        """`report` as `--json` prints it."""
        return msgspec.to_builtins(self.report)

    def __repr__(self) -> str:
        return f"Audit({self.verdict!r}, {self.flagged.sum():,} of {len(self.flagged):,} rows flagged)"
