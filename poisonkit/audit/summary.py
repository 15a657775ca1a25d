"""Builds the report of an audit."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from poisonkit.audit.causes import Cause
from poisonkit.audit.coverage import compute_coverage
from poisonkit.audit.detector import Case, NotApplicable
from poisonkit.audit.execution import DetectorResult
from poisonkit.audit.findings import Finding, mask_flagged_rows
from poisonkit.audit.kinds import KINDS
from poisonkit.audit.repairs import Keep
from poisonkit.audit.results import AuditReport, DetectorSummary, FindingSummary, FlaggedRow, RankedEpisode
from poisonkit.audit.suites import Suite
from poisonkit.audit.transitions import Transitions
from poisonkit.audit.verdict import Diagnosis
from poisonkit.data.dataset import Dataset
from poisonkit.data.sources.manifest import iterate_history

MAX_LISTED_ROWS = 10
MAX_LISTED_EPISODES = 10_000
MAX_LISTED_MESSAGES = 3
MAX_LISTED_KEYS = 8
MAX_LISTED_RANGES = 100
BLIND_SPOTS = (
    "poison made of transitions that the task could really produce",
    "a unit, sign or column order that is wrong in every episode",
    "rewards or actions relabelled consistently",
    "the same amount of noise on every row, which is indistinguishable from sensor noise",
    "changes only in mostly constant columns, where contact sensors also produce impulses",
    "changes to actions or rewards where the dynamics are hard to predict (a reference or a simulator can show these)",
)


def build_report(
    dataset: Dataset,
    reference: Dataset | None,
    case: Case,
    suite: Suite,
    results: Mapping[str, DetectorResult],
    skips: Mapping[str, NotApplicable],
    diagnosis: Diagnosis,
) -> AuditReport:
    errors = [cause for cause in diagnosis.causes if cause.is_error]
    checked, unchecked = compute_coverage(case.data, suite, results, skips, diagnosis.detection_limit)
    detectors = {}
    for name, mode in suite.modes.items():
        if name in skips:
            detectors[name] = DetectorSummary(mode, "skipped", 0, str(skips[name]))
        elif name in diagnosis.findings and (flagged_count := int(np.sum(results[name].flagged & diagnosis.flagged))):
            detectors[name] = DetectorSummary(mode, "found", flagged_count, results[name].remark)
        else:
            detectors[name] = DetectorSummary(mode, "ran", 0, results[name].remark)
    return AuditReport(
        verdict=diagnosis.verdict,
        findings=[_summarise_cause(cause, case.data) for cause in diagnosis.causes],
        checked=checked,
        unchecked=unchecked,
        seed=case.seed,
        reference=None if reference is None else reference.name,
        sensitivity=diagnosis.detection_limit,
        source=dataset.name,
        note=dataset.note,
        content_hash=dataset.content_hash,
        suite=suite.name,
        episode_count=len(case.data.episodes),
        episode_names=_list_episode_names(dataset),
        rows=len(dataset),
        rows_flagged=int(diagnosis.flagged.sum()),
        share_flagged=float(diagnosis.flagged.mean()),
        fields=_count_rows_by_field([finding for cause in errors for finding in cause.findings], case.data),
        detectors=detectors,
        episodes=_list_top_episodes(case.data, diagnosis),
        worst_rows=_list_top_rows(errors, case.data, diagnosis),
        notices=[*(notice for result in results.values() for notice in result.notices), *_describe_layout(dataset)],
        blind_spots=list(BLIND_SPOTS),
        manifest=[_describe_record(record) for record in iterate_history(dataset)],
    )


def _summarise_cause(cause: Cause, data: Transitions) -> FindingSummary:
    finding, rows = cause.main_finding, np.flatnonzero(cause.row_mask)
    names, is_start = data.schema.get_column_names(finding.field or ""), np.diff(rows, prepend=-2) > 1
    messages = list(dict.fromkeys(item.message for item in cause.findings))[1:]
    if len(messages) > MAX_LISTED_MESSAGES:
        messages[MAX_LISTED_MESSAGES:] = [f"{len(messages) - MAX_LISTED_MESSAGES:,} more findings are similar."]
    repairs = list(dict.fromkeys(item.repair.describe_effect() for item in cause.findings))
    if len(repairs) > MAX_LISTED_MESSAGES:
        repairs[MAX_LISTED_MESSAGES:] = [f"{len(repairs) - MAX_LISTED_MESSAGES:,} more"]
    return FindingSummary(
        kind=str(finding.kind),
        severity=finding.severity,
        field=finding.field and str(finding.field),
        columns=[names[index] for index in cause.list_columns()],
        episodes=np.unique(data.episodes.row_episodes[rows]).tolist(),
        row_count=len(rows),
        row_ranges=np.column_stack([rows[is_start], rows[np.roll(is_start, -1)]])[:MAX_LISTED_RANGES].tolist(),
        message=finding.message,
        evidence={name: float(value) for name, value in finding.evidence.items()},
        repair="; for a merged finding, ".join(repairs) if cause.is_error else Keep.description,
        notes=messages + cause.notes,
    )


def _list_top_episodes(data: Transitions, diagnosis: Diagnosis) -> list[RankedEpisode]:
    ranking = diagnosis.episode_ranking
    order, flagged_counts = ranking.order[:MAX_LISTED_EPISODES], data.episodes.sum_by_episode(diagnosis.flagged)
    columns = ranking.scores, ranking.reasons, data.episodes.lengths, flagged_counts.astype(int)
    return list(map(RankedEpisode, order.tolist(), *(values[order].tolist() for values in columns)))


def _count_rows_by_field(findings: Sequence[Finding], data: Transitions) -> dict[str, int]:
    by_field = defaultdict(list)
    for finding in findings:
        by_field[str(finding.field or "rows")].append(finding)
    return {field: int(mask_flagged_rows(group, data).sum()) for field, group in by_field.items()}


def _list_top_rows(errors: Sequence[Cause], data: Transitions, diagnosis: Diagnosis) -> list[FlaggedRow]:
    rows = np.flatnonzero(diagnosis.flagged)
    rows = rows[np.argsort(-diagnosis.combined_scores[rows], kind="stable")[:MAX_LISTED_ROWS]]
    reasons = [(cause.main_finding.row_reason or KINDS.get(cause.kind, f"has {cause.kind}"), cause) for cause in errors]
    return [
        FlaggedRow(row, episode, step, "; ".join(dict.fromkeys(text for text, cause in reasons if cause.row_mask[row])))
        for row, episode, step in np.column_stack([rows, *data.episodes.locate_rows(rows)]).tolist()
    ]


def _list_episode_names(dataset: Dataset) -> list[str]:
    names = dataset.layout.episode_names if dataset.layout and dataset.layout.kept is None else ()
    return list(names) if len(names) == len(dataset.episodes) else []


def _describe_layout(dataset: Dataset) -> Iterator[str]:
    """Yield what the reader inferred or left out, on which the findings depend."""
    if layout := dataset.layout:
        yield from layout.notes
        if keys := layout.ignored_keys:
            more = f" and {len(keys) - MAX_LISTED_KEYS:,} more" if len(keys) > MAX_LISTED_KEYS else ""
            yield f"These columns are not audited: {', '.join(keys[:MAX_LISTED_KEYS])}{more}."


def _describe_record(record: Mapping[str, Any]) -> str:
    """A manifest is untrusted input, so `details` may have any type."""
    details = record.get("details")
    attack = details.get("attack") if isinstance(details, dict) else None
    method = ""
    if isinstance(attack, dict):
        values = ", ".join(f"{key} {attack[key]}" for key in ("rate", "budget") if attack.get(key) is not None)
        method = f" with {attack.get('method')}" + (f" ({values})" if values else "")
    return f"{record['action']}{method}, from {record['source']['name']}"
