"""The repair stage. It changes and drops only flagged rows, in this order: estimates, boundaries, transforms, drops."""

import dataclasses
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import msgspec
import numpy as np

from poisonkit.audit.causes import get_base_field, list_affected_rows
from poisonkit.audit.detector import NotApplicable
from poisonkit.audit.findings import Finding, mask_flagged_rows
from poisonkit.audit.repairs import Drop, Impute, Relink, Transform
from poisonkit.audit.results import Audit, FindingSummary, Verdict
from poisonkit.audit.transitions import Transitions, iterate_chunks
from poisonkit.data.arrays import find_differing_rows, find_finite_rows, freeze_array
from poisonkit.data.dataset import Dataset
from poisonkit.data.schema import FIELDS, FLAG_FIELDS
from poisonkit.data.sources.manifest import create_manifest
from poisonkit.defences.base import DefenceResult
from poisonkit.defences.boundaries import BoundaryRepair, repair_boundaries
from poisonkit.defences.changes import Changes
from poisonkit.defences.estimation import estimate_values
from poisonkit.defences.transforms import Arrays, apply_transforms
from poisonkit.errors import PoisonkitError

MAX_RANGE_EXCESS = 10  # of a transformed value beyond the range of the other rows' values, in widths of that range


class RepairReport(msgspec.Struct, frozen=True):
    """The field names are the keys of `clean --json`."""

    source: str
    note: str | None
    verdict: Verdict
    findings: list[FindingSummary]
    suite: str
    seed: int
    rows: int
    rows_flagged: int
    rows_mended: int
    rows_dropped: int
    mended: dict[str, int]  # changed rows by field


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class RepairResult(DefenceResult):
    summary: dict[str, Any]  # a RepairReport, as `--json` prints it
    kept: np.ndarray  # for each row of the source, whether it is in `dataset`
    source: Dataset

    @cached_property
    def changes(self) -> Changes:
        return Changes.from_datasets(self.source, self.dataset, self.kept, self.summary["findings"])


def repair_dataset(dataset: Dataset, audit: Audit, whole_episodes: bool = False) -> RepairResult:
    """Return a repaired copy of `dataset`, of which `audit` is the audit.

    With `whole_episodes`, an episode is dropped if it would lose a row, be split or be joined to another.
    """
    # The time limit is applied first, because dropping rows loses the step counts.
    source = dataset.apply_time_limit() if audit.flagged.any() else dataset
    repaired, drop_mask = _apply_repairs(source, audit) if audit.flagged.any() else (source, audit.flagged)
    if whole_episodes:
        joined_mask = source.episode_ends & ~repaired.episode_ends
        unstorable_mask = drop_mask | (source.episode_ends != repaired.episode_ends) | np.roll(joined_mask, 1)
        drop_mask = (source.episodes.sum_by_episode(unstorable_mask) > 0)[source.episodes.row_episodes]
    if drop_mask.all():
        raise PoisonkitError(
            f"Every {'episode' if whole_episodes else 'row'} of {dataset.name} is flagged, and none can be repaired: "
            f"{audit.report.findings[0].message} "
            + ("Write a format that can drop single rows, such as hdf5." if whole_episodes else "Use other data.")
        )
    changed = {
        field: find_differing_rows(getattr(source, field), getattr(repaired, field)) & ~drop_mask
        for field in (*FIELDS, *FLAG_FIELDS)
    }
    changed["next_observations"] &= source.has_next & repaired.has_next
    report = RepairReport(
        source=dataset.name,
        note=dataset.note,
        verdict=audit.verdict,
        findings=audit.report.findings,
        suite=audit.report.suite,
        seed=audit.report.seed,
        rows=len(dataset),
        rows_flagged=audit.report.rows_flagged,
        rows_mended=int(np.logical_or.reduce(list(changed.values())).sum()),
        rows_dropped=int(drop_mask.sum()),
        mended={field: int(mask.sum()) for field, mask in changed.items() if mask.any()},
    )
    summary = msgspec.to_builtins(report)
    details = {key: value for key, value in summary.items() if key not in ("source", "note", "findings")}
    manifest = create_manifest("cleaned", dataset, details)
    repaired = repaired.select_rows(~drop_mask).replace(name=f"{dataset.name}-clean", manifest=manifest)
    return RepairResult(repaired, summary=summary, kept=~drop_mask, source=dataset)


def _apply_repairs(dataset: Dataset, audit: Audit) -> tuple[Dataset, np.ndarray]:
    """Return the dataset with all of its rows, and a mask of those to drop."""
    source = audit.case.data
    findings = [finding for cause in audit.causes if cause.is_error for finding in cause.findings]

    def select_findings(repair_type: Any) -> list[Finding]:
        return [finding for finding in findings if isinstance(finding.repair, repair_type)]

    drop_mask = mask_flagged_rows(select_findings(Drop), source)
    transforms = select_findings(Transform)
    if estimated := select_findings(Impute | Relink):
        dataset, drop_mask = _apply_estimates(dataset, audit, estimated, transforms, drop_mask)
    if boundaries := select_findings(BoundaryRepair):
        dataset, unknown_mask = repair_boundaries(dataset, boundaries, source)
        drop_mask |= unknown_mask
    if transforms:
        arrays = {field: getattr(dataset, field).copy() for field in FIELDS}
        invalid_masks = {field: _mask_field_rows(select_findings(Drop), field, source) for field in FIELDS}
        pairs = [(finding, finding.list_rows(source)) for finding in transforms]
        drop_mask |= apply_transforms(arrays, Transitions.from_dataset(dataset), pairs, invalid_masks)
        dataset = _replace_arrays(dataset, arrays)
        for field in FIELDS:
            transformed_mask = _mask_field_rows(transforms, field, source)
            drop_mask |= _mask_out_of_range(getattr(dataset, field), transformed_mask, ~transformed_mask & ~drop_mask)
    for field in FIELDS:
        drop_mask |= audit.flagged & ~find_finite_rows(getattr(dataset, field))
    return dataset, drop_mask


def _apply_estimates(
    dataset: Dataset, audit: Audit, findings: Sequence[Finding], transforms: Sequence[Finding], drop_mask: np.ndarray
) -> tuple[Dataset, np.ndarray]:
    """A row that is in `drop_mask` or out of range stays only if an estimate changed it and made it consistent."""
    source = audit.case.data
    row_mask = mask_flagged_rows(findings, source)
    try:
        arrays, kept_mask = estimate_values(audit.case, findings, audit.flagged)
    except NotApplicable:  # too few rows to fit the models
        return dataset, drop_mask | row_mask
    changed = {field: find_differing_rows(getattr(source, field), arrays[field]) for field in FIELDS}
    drop_mask = drop_mask | mask_flagged_rows((item for item in findings if item.kind == "out_of_range"), source)
    drop_mask = (drop_mask & ~(kept_mask & np.logical_or.reduce(list(changed.values())))) | (row_mask & ~kept_mask)
    for field in FIELDS:  # an estimate would be transformed like the logged values around it
        drop_mask |= changed[field] & _mask_field_rows(transforms, field, source)
    return _replace_arrays(dataset, arrays), drop_mask


def _mask_field_rows(findings: Sequence[Finding], field: str, data: Transitions) -> np.ndarray:
    """Return a mask of the rows of the findings on `field`, or on the other copy of a state."""
    row_mask = np.zeros(len(data), bool)
    for finding in findings:
        if get_base_field(finding) == field.removeprefix("next_"):
            row_mask[list_affected_rows(finding, data)] = True
    return row_mask


def _mask_out_of_range(values: np.ndarray, tested_mask: np.ndarray, reference_mask: np.ndarray) -> np.ndarray:
    """The merge attributes every extreme value in a transformed column to the transform, so this checks the result."""
    table, result = values.reshape(len(values), -1), np.zeros(len(values), bool)
    if tested_mask.any() and reference_mask.sum() >= tested_mask.sum():
        low = np.fmin.reduce(table, where=reference_mask[:, None], initial=np.inf).astype(float)
        high = np.fmax.reduce(table, where=reference_mask[:, None], initial=-np.inf).astype(float)
        margin = np.where(high > low, MAX_RANGE_EXCESS * (high - low), np.inf)
        for rows in iterate_chunks(np.flatnonzero(tested_mask)):
            result[rows] = ((table[rows] < low - margin) | (table[rows] > high + margin)).any(axis=1)
    return result


def _replace_arrays(dataset: Dataset, arrays: Arrays) -> Dataset:
    if not dataset.has_next.all():  # a filler is a copy of the row's own state
        next_states = np.where(dataset.has_next[:, None], arrays["next_observations"], arrays["observations"])
        arrays = arrays | {"next_observations": next_states}
    return dataset.replace(**{field: freeze_array(values) for field, values in arrays.items()})
