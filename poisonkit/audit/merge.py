"""Merges the findings of all detectors into causes.

One defect triggers several detectors: a column in degrees is also out of range, and surprises the dynamics model. The
most specific finding keeps the rows, so that each row is reported once and repaired once.
"""

import dataclasses
from collections.abc import Iterator, Sequence

import numpy as np

from poisonkit.audit.causes import Cause, get_base_field, group_findings
from poisonkit.audit.findings import Finding, mask_flagged_rows
from poisonkit.audit.kinds import KINDS
from poisonkit.audit.repairs import Drop, Impute, Relink, ShiftField, Transform
from poisonkit.audit.transitions import Transitions, gather_rows
from poisonkit.text import format_count

MODEL_KINDS = ("reward_mismatch", "anomalous_episode", "perturbation")  # any wrong model input can cause these
MARGIN_ROW_COUNT = 2  # a wrong value affects the residuals of this many rows on each side
MINOR_FRACTION = 0.05  # of a cause's rows: the size up to which a model's other flags belong to that cause
MINOR_WARNING_FRACTION = 0.5  # the same, for the rest of a warning
MIN_MINOR_ROW_COUNT = 4
MIN_MISLED_FRACTION = 0.3  # of a test's flags, inside one cause
MIN_DENSITY_RATIO = 2  # of those flags, to the cause's fraction of the file
MIN_OVERLAP_FRACTION = 0.8  # of a cause's rows, for it to be part of another cause of its kind


def merge_findings(findings: Sequence[Finding], data: Transitions) -> list[Cause]:
    """Return the causes, errors first and then by row count. Findings of a plug-in's own kind are only grouped."""
    causes: list[Cause] = []
    for group in sorted(group_findings(_confirm_stuck_values(findings, data), data), key=_rank_specificity):
        candidates = [
            cause for cause in causes if cause.is_error >= group.is_error and {cause.kind, group.kind} <= KINDS.keys()
        ]
        if remainder := _remove_explained_rows(group, candidates, data):
            causes.append(remainder)
    merged: list[Cause] = []
    for cause in sorted(causes, key=_rank_severity):
        if parent := next((other for other in merged if _is_part_of(cause, other)), None):
            cause.notes = [note for note in cause.notes if not note.endswith(f" {parent.format_label(data)}.")]
            parent.add_cause(cause)
        else:
            merged.append(cause)
    return sorted(merged, key=_rank_severity)


def _confirm_stuck_values(findings: Sequence[Finding], data: Transitions) -> Iterator[Finding]:
    """A constant run that may be legitimate is an error if a model finds the dynamics anomalous in most of its rows."""
    anomalous_mask = np.zeros(len(data), bool)
    for finding in findings:
        if finding.kind == "anomalous_episode":
            anomalous_mask[finding.list_rows(data)] = True
    for finding in findings:
        is_located = finding.kind == "stuck_value" and finding.rows is not None
        is_confirmed = is_located and anomalous_mask[finding.list_rows(data)].mean() >= MIN_OVERLAP_FRACTION
        yield dataclasses.replace(finding, severity="error") if is_confirmed else finding


def _rank_severity(cause: Cause) -> tuple[bool, int]:
    return not cause.is_error, -cause.row_count


def _rank_specificity(cause: Cause) -> tuple[bool, int, int]:
    """Transforms precede the other findings, and a model's findings on whole episodes precede those on single rows."""
    finding = cause.main_finding
    is_row_symptom = finding.rows is not None and cause.kind in (*MODEL_KINDS, "discontinuity")
    tier = 0 if isinstance(finding.repair, Transform) or cause.kind == "copied_column" else 1 + is_row_symptom
    return not cause.is_error, tier, [*KINDS, cause.kind].index(cause.kind)


def _remove_explained_rows(group: Cause, causes: Sequence[Cause], data: Transitions) -> Cause | None:
    """Return what `causes` leave unexplained of `group`. Each cause that explains some of it gets a note."""
    remainder: Cause | None = group
    explaining_row_count, is_misled = 0, False
    for cause in causes:
        if remainder is None:
            break
        explained_mask = _mask_explained_rows(cause, group, data)
        explained_fraction = explained_mask[remainder.row_mask].mean()
        # A warning is not repaired, so it may overlap. So may perturbations, of which `cause` finds the largest.
        may_overlap = not group.is_error or (group.kind == "perturbation" and _is_isolated_defect(cause))
        if explained_fraction <= (0.5 if may_overlap else 0):
            continue
        findings = [item for finding in remainder.findings if (item := _trim_finding(finding, explained_mask, data))]
        previous, remainder = remainder, Cause.from_findings(findings, data) if findings else None
        removed_mask = previous.row_mask & ~remainder.row_mask if remainder else previous.row_mask
        if removed_mask.any():
            explaining_row_count += cause.row_count
            cause.notes.append(f"It also explains {_describe_rows(int(removed_mask.sum()), group, data)}.")
            if group.is_error:
                _extend_dropped_rows(cause, removed_mask, data)
            last_cause, is_misled = cause, is_misled or _is_misled_by(cause, group, removed_mask)
    if remainder is None or not explaining_row_count:
        return remainder
    # A model that a defect has misled also flags a few true rows elsewhere.
    minor_fraction = MINOR_FRACTION if group.is_error else MINOR_WARNING_FRACTION
    max_count = min(group.row_count / 2, max(MIN_MINOR_ROW_COUNT, minor_fraction * explaining_row_count))
    if group.kind in MODEL_KINDS and remainder.main_finding.rows is not None and remainder.row_count <= max_count:
        last_cause.notes.append(f"It may explain {_describe_rows(remainder.row_count, group, data)} elsewhere.")
        return None
    notes = [f"Other findings explain {group.row_count - remainder.row_count:,} of the rows that it counts."]
    if is_misled:
        findings = [dataclasses.replace(finding, severity="warning") for finding in remainder.findings]
        notes.append("They may have misled its test, so the rest are not flagged. Audit the cleaned copy to test them.")
        return Cause(findings, remainder.row_mask, notes)
    return Cause(remainder.findings, remainder.row_mask, notes)


def _is_misled_by(cause: Cause, group: Cause, explained_mask: np.ndarray) -> bool:
    """Whether `group` owes its significance to `cause`: a test over the whole file then lowers its threshold."""
    if group.kind not in ("perturbation", "reward_mismatch") or _rank_specificity(group)[1] < 2:
        return False
    if _is_isolated_defect(cause):
        return False
    explained_fraction = explained_mask.sum() / group.row_count
    return explained_fraction >= max(MIN_MISLED_FRACTION, MIN_DENSITY_RATIO * cause.row_mask.mean())


def _is_isolated_defect(cause: Cause) -> bool:
    """Whether `cause` consists of jumps or isolated values."""
    return cause.kind == "discontinuity" or isinstance(cause.main_finding.repair, Impute)


def _describe_rows(row_count: int, group: Cause, data: Transitions) -> str:
    return f"{format_count(row_count, 'row')} detected as {group.format_label(data)}"


def _mask_explained_rows(cause: Cause, group: Cause, data: Transitions) -> np.ndarray:
    """Return a mask of the rows in which a finding like `group` would be an effect of `cause`."""
    repair, field, group_field = cause.main_finding.repair, *(get_base_field(x.main_finding) for x in (cause, group))
    if _rank_specificity(cause) == _rank_specificity(group) and not isinstance(repair, Transform):
        return np.zeros(len(data), bool)
    dropped_mask = _mask_dropped_rows(cause, data)
    if cause.kind == "false_boundary" or isinstance(repair, Relink):
        return dropped_mask
    if group.kind in MODEL_KINDS and (field == "rewards" or cause.kind == "reward_mismatch"):
        return cause.row_mask if group_field == "rewards" or group.kind == "reward_mismatch" else dropped_mask
    if group.kind in MODEL_KINDS:
        return _dilate_mask(cause.row_mask, data, MARGIN_ROW_COUNT)
    if group.kind == "discontinuity" and field in ("observations", None):
        explained_mask = _dilate_mask(cause.row_mask, data, MARGIN_ROW_COUNT)
        if intervals := data.intervals:  # a wrong state explains no gap or disorder in the timestamps
            explained_mask[intervals.rows[intervals.is_gap | intervals.is_disordered]] = False
        return explained_mask | dropped_mask
    columns, group_columns = cause.list_columns(), group.list_columns()
    is_same_column = field == group_field and (not columns or not group_columns or set(columns) & set(group_columns))
    # A shift moves wrong values without changing them, and no transform makes NaN finite.
    if is_same_column and (not isinstance(repair, ShiftField) or group.kind == cause.kind):
        return dropped_mask | (cause.row_mask & data.finite)
    return dropped_mask


def _mask_dropped_rows(cause: Cause, data: Transitions) -> np.ndarray:
    return mask_flagged_rows((finding for finding in cause.findings if isinstance(finding.repair, Drop)), data)


def _dilate_mask(row_mask: np.ndarray, data: Transitions, distance: int) -> np.ndarray:
    for _ in range(distance):
        row_mask = data.mask_adjacent_rows(row_mask) | gather_rows(row_mask, data.preceding, False)
    return row_mask


def _trim_finding(finding: Finding, explained_mask: np.ndarray, data: Transitions) -> Finding | None:
    """Remove the explained rows. A transform, or a finding on episodes, loses only the mostly explained episodes."""
    rows = finding.list_rows(data)
    is_explained = explained_mask[rows]
    if finding.rows is None or isinstance(finding.repair, Transform):
        _, indices, counts = np.unique(data.episodes.row_episodes[rows], return_inverse=True, return_counts=True)
        is_explained = (np.bincount(indices, is_explained) >= counts / 2)[indices]
    if is_explained.all():
        return None
    if finding.rows is None and is_explained.any():
        return dataclasses.replace(finding, episodes=np.unique(data.episodes.row_episodes[rows[~is_explained]]))
    return dataclasses.replace(finding, rows=rows[~is_explained]) if is_explained.any() else finding


def _extend_dropped_rows(cause: Cause, explained_mask: np.ndarray, data: Transitions) -> None:
    """A row that is flagged beside dropped states holds a copy of one of them, so it is dropped too."""
    if get_base_field(cause.main_finding) == "observations":
        row_mask = explained_mask & _dilate_mask(_mask_dropped_rows(cause, data), data, 1) & ~cause.row_mask
        if row_mask.any():
            finding = dataclasses.replace(cause.main_finding, rows=np.flatnonzero(row_mask), episodes=None)
            cause.add_cause(Cause([dataclasses.replace(finding, repair=Drop())], row_mask))


def _is_part_of(cause: Cause, parent: Cause) -> bool:
    """`parent` has at least as many rows as `cause`."""
    if cause.is_error != parent.is_error or isinstance(cause.main_finding.repair, Transform):
        return False
    is_related = cause.kind == parent.kind or (cause.kind, parent.kind) == ("discontinuity", "perturbation")
    if is_related and parent.row_mask[cause.row_mask].mean() >= MIN_OVERLAP_FRACTION:
        return True
    # The searches miss a few perturbations, which the model of another field then flags.
    is_minor = cause.row_count <= MINOR_FRACTION * parent.row_count or cause.main_finding.field is None
    return parent.kind == "perturbation" and cause.kind in ("perturbation", "reward_mismatch") and is_minor
