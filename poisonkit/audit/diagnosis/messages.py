"""Turns diagnoses into findings."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from poisonkit.audit.diagnosis.constants import UNIT_FACTORS
from poisonkit.audit.diagnosis.global_lag import GlobalLag
from poisonkit.audit.diagnosis.pipeline import Diagnosis
from poisonkit.audit.diagnosis.problems import Problem
from poisonkit.audit.findings import Finding
from poisonkit.audit.repairs import Drop, InvertAffine, Keep, PermuteColumns, Repair, ShiftField
from poisonkit.audit.transitions import Transitions
from poisonkit.text import format_count, format_list

MIN_REWARD_LAG_RATIO = 1.6  # below it, a lag of all rewards is only a warning


def describe_diagnosis(problem: Problem, diagnosis: Diagnosis) -> Iterator[Finding]:
    """Yield one finding for each field that the transform changes."""
    table, transform = problem.table, diagnosis.transform
    location, extent = locate_finding(table.data, diagnosis.rows)
    evidence = {"error_ratio": diagnosis.error_ratio, "held_out_gain": diagnosis.gain}
    subject = "rewards" if problem.target_field == "rewards" else "next states"
    ratio = format_ratio(diagnosis.error_ratio)
    effect = f"correcting that makes the errors in predicting the {subject} {ratio} times smaller"
    if transform.lag:
        message = f"The {problem.lag_field} are {_describe_lag(transform.lag)} in {extent}; {effect}."
        yield Finding(
            "misalignment",
            message,
            field=problem.lag_field,
            **location,
            evidence={"lag": transform.lag} | evidence,
            repair=ShiftField(transform.lag),
        )
    for field in table.field_columns:
        if not len(columns := np.intersect1d(transform.changed_columns, table.list_columns(field))):
            continue
        all_names = np.array(table.data.schema.get_column_names(field))
        indices, sources = table.column_indices[columns], table.column_indices[transform.sources[columns]]
        factors = 1 / transform.gains[columns]
        offsets = -transform.shifts[columns] * factors + 0.0
        is_moved, is_affine = indices != sources, (factors != 1) | (offsets != 0)
        clauses = (
            [_describe_order(all_names[indices[is_moved]], all_names[sources[is_moved]])] if is_moved.any() else []
        )
        labels = np.array([_describe_affine(*pair) for pair in zip(factors, offsets, strict=True)])
        for label in dict.fromkeys(labels[is_affine]):
            names = all_names[sources[labels == label]]
            verb = "are" if len(names) > 1 or field == "rewards" else "is"
            clauses.append(f"{format_list(names.tolist())} {verb} {label}")
        repair: Repair = Drop()
        parameters = {}
        if not is_affine.any():
            repair = PermuteColumns(tuple(sources.tolist()))
        elif not is_moved.any():
            parameters = {"factor": float(factors[0]), "offset": float(offsets[0])} if len(set(labels)) == 1 else {}
            if diagnosis.is_precise:
                repair = InvertAffine(tuple(factors.tolist()), tuple(offsets.tolist()))
        field_location = location
        if isinstance(repair, Drop) and field == "observations":  # the row before a run holds its first state too
            field_location = locate_finding(
                table.data, np.union1d(diagnosis.rows, _list_preceding(table.data, diagnosis.rows))
            )[0]
        kind = "reward_mismatch" if field == "rewards" else "column_transform"
        caveat = "" if diagnosis.is_precise else ", by a rough estimate"
        message = f"In {extent}, {' and '.join(clauses)}{caveat}; {effect}."
        yield Finding(
            kind, message, field=field, columns=indices, **field_location, evidence=parameters | evidence, repair=repair
        )


def describe_global_lag(field: str, lag: GlobalLag) -> Finding:
    evidence = {"lag": lag.lag, "error_ratio": lag.error_ratio}
    ratio = format_ratio(lag.error_ratio)
    effect = f"{_describe_lag(lag.lag)}: moving them makes the prediction errors {ratio} times smaller"
    if field == "rewards" and lag.error_ratio >= MIN_REWARD_LAG_RATIO:
        message = f"All rewards are {effect}."
        return Finding("misalignment", message, field=field, evidence=evidence, repair=ShiftField(lag.lag))
    if field == "actions":
        effect += f", as it would with {'a delay in the actuator' if lag.lag < 0 else 'some feedback controllers'} too"
    message = f"All {field} appear to be {effect}."
    return Finding("misalignment", message, field=field, severity="warning", evidence=evidence, repair=Keep())


def locate_finding(data: Transitions, rows: np.ndarray) -> tuple[dict[str, Any], str]:
    """Return the keyword argument of a Finding for the distinct `rows`, and a phrase for their extent."""
    episodes = np.unique(data.episodes.row_episodes[rows])
    extent = f"{len(episodes):,} of {len(data.episodes):,} episodes" if len(data.episodes) > 1 else "the episode"
    if data.episodes.lengths[episodes].sum() == len(rows):
        return {"episodes": episodes}, extent
    return {"rows": rows}, f"{len(rows):,} rows of {extent}"


def format_ratio(ratio: float) -> str:
    return f"{ratio:,.0f}" if ratio >= 100 else f"{ratio:.3g}"


def _describe_lag(lag: int) -> str:
    return f"{format_count(abs(lag), 'row')} {'late' if lag > 0 else 'early'}"


def _list_preceding(data: Transitions, rows: np.ndarray) -> np.ndarray:
    return rows[data.episodes.row_steps[rows] > 0] - 1


def _describe_order(names: np.ndarray, source_names: np.ndarray) -> str:
    if len(names) == 2:
        return f"{format_list(names.tolist())} are swapped"
    return f"the values of {format_list(names.tolist())} are stored in {format_list(source_names.tolist())}"


def _describe_affine(factor: float, offset: float) -> str:
    magnitude, parts = abs(factor), ["negated"] if factor < 0 else []
    if not np.isclose(magnitude, 1):
        ratio = max(magnitude, 1 / magnitude)
        parts.append(f"{format_ratio(ratio)} times too {'large' if magnitude > 1 else 'small'}")
        for unit_factor, units in UNIT_FACTORS.items():
            if np.isclose(ratio, unit_factor) and factor > 0 and bool(offset) == ("degrees Celsius" in units):
                parts[-1] += " (as with {} in place of {})".format(*units[:: 1 if magnitude > 1 else -1])
    return " and ".join([*parts, f"offset by {offset:+.4g}"] if offset else parts)
