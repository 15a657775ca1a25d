"""`out_of_range`: values far from all that the other episodes hold, and from what their context predicts."""

from collections.abc import Iterator

import numpy as np

from poisonkit.audit.columns import PROFILED_FIELDS, Profiles
from poisonkit.audit.findings import Finding, Severity
from poisonkit.audit.kinds import Unchecked
from poisonkit.audit.repairs import Drop, Impute
from poisonkit.audit.rules.context import Outcome, RuleContext, format_columns, group_by_overlap
from poisonkit.audit.rules.outlier_context import classify_outliers
from poisonkit.audit.rules.outliers import Outliers, find_outliers
from poisonkit.audit.transitions import Transitions, mask_rows
from poisonkit.data.categories import find_valid_indices
from poisonkit.text import format_count

MIN_ROW_COUNT = 20
MAX_GAP_COUNT = 3  # per column: a fault can lie beyond a gap that is ordinary, such as the one below a bonus


def check_ranges(data: Transitions, profiles: Profiles) -> Iterator[Outcome]:
    if category_count := data.schema.actions.category_count:
        rows = np.flatnonzero(~find_valid_indices(data.actions, category_count).ravel() & data.finite)
        message = f"The action is none of the {category_count:,} choices in {format_count(len(rows), 'row')}."
        if len(rows):
            yield Finding("out_of_range", message, field="actions", rows=rows)
    if len(data) < MIN_ROW_COUNT:
        yield Unchecked("out_of_range", f"finding a range needs {MIN_ROW_COUNT} rows, and there are {len(data)}")
        return
    context, ordinary_rows = RuleContext(data, profiles, None), [np.zeros(0, int)]
    for field in PROFILED_FIELDS:
        results: dict[Severity, dict[int, Outliers]] = {"error": {}, "warning": {}}
        excursion_mask = mask_rows(np.concatenate(ordinary_rows), len(data))
        min_radii = dict.fromkeys(range(len(profiles[field].scale)), 0.0)
        for _ in range(MAX_GAP_COUNT):
            found = [find_outliers(data, profiles[field], context.groups, field, *each) for each in min_radii.items()]
            by_column, min_radii = {each.column: each for each in found if each}, {}
            for column, outliers in by_column.items():
                if severity := classify_outliers(
                    context, outliers, _list_companions(outliers, by_column), excursion_mask
                ):
                    results["warning"].pop(column, None)
                    results[severity][column] = outliers
                elif field == "observations":
                    ordinary_rows.append(outliers.rows)
                if severity != "error":
                    min_radii[column] = outliers.min_distance
        for severity, by_column in results.items():
            for columns, _ in group_by_overlap({column: each.all_rows for column, each in by_column.items()}):
                yield from _build_findings(data, [by_column[column] for column in columns], severity)


def _list_companions(outliers: Outliers, by_column: dict[int, Outliers]) -> list[int]:
    """Return the columns that have outliers in many of the same rows, and so may have the same cause."""
    mask = mask_rows(outliers.all_rows, max(each.all_rows[-1] for each in by_column.values()) + 1)
    return [column for column, each in by_column.items() if mask[each.all_rows].sum() > 0.3 * len(outliers.all_rows)]


def _build_findings(data: Transitions, group: list[Outliers], severity: Severity) -> Iterator[Finding]:
    rows = np.unique(np.concatenate([each.rows for each in group]))
    next_rows = np.unique(np.concatenate([each.next_rows for each in group]))
    worst, all_rows = max(group, key=lambda each: each.gap_ratio), np.union1d(rows, next_rows)
    field = worst.field if len(rows) else "next_observations"
    extreme = float(worst.values[np.abs(worst.values - worst.low).argmax()])
    others = [each.column for each in group if each is not worst]
    suffix = f"; likewise {format_columns(data, field, others)}" if others else ""
    message = (
        f"{format_columns(data, field, [worst.column])} {'is' if np.all(worst.values == extreme) else 'reaches'} "
        f"{extreme:,.7g} in {format_count(len(worst.values), 'row')}, while its other values lie between "
        f"{worst.low:,.4g} and {worst.high:,.4g}{suffix}."
    )
    evidence = {"extreme_value": extreme, "ordinary_minimum": worst.low, "ordinary_maximum": worst.high}
    # Only an isolated value has true neighbours that can determine it.
    is_isolated = np.sum(np.diff(rows) == 1) <= 0.1 * len(rows) and len(all_rows) < 0.1 * len(data)
    parts = {worst.field: rows, "next_observations": next_rows} if is_isolated else {field: all_rows}
    for part_field, part_rows in parts.items():
        if len(part_rows):
            yield Finding(
                "out_of_range",
                message,
                field=part_field,
                columns=[each.column for each in group],
                rows=part_rows,
                severity=severity,
                evidence=evidence,
                repair=Impute() if is_isolated else Drop(),
            )
