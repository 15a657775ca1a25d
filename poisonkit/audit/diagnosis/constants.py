"""Replaces estimated factors and offsets by exact values, where the data cannot tell them apart."""

from collections.abc import Iterator

import numpy as np

from poisonkit.audit.diagnosis.model import Model
from poisonkit.audit.diagnosis.newton import refine_transform
from poisonkit.audit.diagnosis.table import Transform

# Each factor converts the second unit to the first.
UNIT_FACTORS = {
    180 / np.pi: ("degrees", "radians"),
    30 / np.pi: ("revolutions per minute", "radians per second"),
    2 * np.pi: ("radians", "revolutions"),
    3.6: ("km/h", "m/s"),
    1 / 0.3048: ("feet", "metres"),
    1 / 0.0254: ("inches", "metres"),
    2.54: ("centimetres", "inches"),
    1.8: ("degrees Fahrenheit", "degrees Celsius"),
}
PLAIN_FACTORS = (*(10.0**power for power in range(1, 10)), 2, 3, 4, 5, 1.5, 20, 50, 60, 255)
OFFSETS = (np.pi, 2 * np.pi, np.pi / 2, 32, 160 / 9, 273.15)
COST_TOLERANCE = 0.1  # nats per row: about the effect of the model's own bias
MAX_BIAS, MAX_BIAS_COST = 0.5, 1.0  # in column scales, and in nats per row
MAX_FACTOR_DISTANCE = 0.06  # of the logarithms
MAX_UNIT_DISTANCE = 0.3  # likewise, from a factor of 1 or -1
PRECISION = 0.1  # in column scales: an estimate is usable if a change of this size makes the rows less likely
MIN_COST_INCREASE = 0.03
MAX_RELATIVE_ERROR = 0.3


def simplify_transform(model: Model, rows: np.ndarray, transform: Transform) -> tuple[Transform, bool]:
    """Return the simplest equivalent of `transform`, and whether it is precise enough to rewrite data with."""
    if not len(transform.affine_columns):
        return transform, True
    sample = model.gather_sample(rows)
    transform, cost = refine_transform(model, sample, rows, transform)

    def select_first_equivalent(candidates: list[Transform]) -> bool:
        nonlocal transform, cost
        costs = model.compute_candidate_costs(sample, rows, candidates) if candidates else np.zeros(0)
        if len(indices := np.flatnonzero(costs <= cost + COST_TOLERANCE)):
            transform, cost = candidates[indices[0]], costs[indices[0]]
        return bool(len(indices))

    scales = model.problem.table.profile.scale
    means = sample.values[:, transform.sources].mean(axis=0)
    for column in transform.affine_columns[:, None]:
        gain, shift, mean = transform.gains[column], transform.shifts[column], means[column]
        simpler = [transform.replace_affine(column, 1, 0)]
        if gain != 1 and shift != 0:
            reduced = (
                transform.replace_affine(column, gain, 0),
                transform.replace_affine(column, 1, shift + (gain - 1) * mean),
            )
            simpler += [refine_transform(model, sample, rows, each)[0] for each in reduced]
        select_first_equivalent(simpler)
    if len(transform.moved_columns) or (transform.gains != 1).any():
        # Beside another change, a small offset usually stands for the model's bias in these rows.
        is_small = (np.abs(transform.shifts) < MAX_BIAS * scales) & (transform.shifts != 0)
        reduced_transform = transform.replace_affine(np.flatnonzero(is_small), transform.gains[is_small], 0)
        reduced_cost = model.compute_candidate_costs(sample, rows, [reduced_transform])[0]
        if reduced_cost < cost + MAX_BIAS_COST:
            transform, cost = reduced_transform, reduced_cost
    is_precise = True
    for group in _group_equal_gains(transform):
        gain = float(np.median(transform.gains[group]))
        candidates = [_replace_gain(transform, group, each, means) for each in _list_exact_gains(gain)]
        if not select_first_equivalent(candidates):
            select_first_equivalent([_replace_gain(transform, group, gain, means)])
            variations = [
                _replace_gain(transform, group, transform.gains[group] * (1 + step), means)
                for step in (-PRECISION, PRECISION)
            ]
            is_precise &= model.compute_candidate_costs(sample, rows, variations).mean() > cost + MIN_COST_INCREASE
    for column in np.flatnonzero(transform.shifts)[:, None]:
        gain, shift, step = transform.gains[column], transform.shifts[column], PRECISION * scales[column]
        offsets = _list_exact_offsets(-shift.item() / gain.item(), abs(step.item() / gain.item()))
        variations = [transform.replace_affine(column, gain, shift + sign * step) for sign in (-1, 1)]
        is_precise &= model.compute_candidate_costs(sample, rows, variations).mean() > cost + MIN_COST_INCREASE
        select_first_equivalent([transform.replace_affine(column, gain, -offset * gain) for offset in offsets])
    if model.problem.target_field == "rewards" and (abs(transform.gains[-1]) != 1 or transform.shifts[-1]):
        # A smooth model of a sparse reward is biased, however sharp its optimum is.
        repaired = transform.apply_to(sample)
        targets = model.problem.compute_targets(repaired)
        is_precise &= (
            np.abs(targets - model.predict_targets(repaired, rows)).mean()
            <= MAX_RELATIVE_ERROR * np.abs(targets - np.median(targets)).mean()
        )
    return transform, bool(is_precise)


def _group_equal_gains(transform: Transform) -> list[np.ndarray]:
    """Columns whose gains are similar probably share one unit conversion."""
    columns = np.flatnonzero(transform.gains != 1)
    columns = columns[np.argsort(transform.gains[columns])]
    ratios = transform.gains[columns[1:]] / transform.gains[columns[:-1]]
    return np.split(columns, np.flatnonzero(np.abs(ratios - 1) > MAX_UNIT_DISTANCE) + 1) if len(columns) else []


def _replace_gain(transform: Transform, columns: np.ndarray, gain: np.ndarray | float, means: np.ndarray) -> Transform:
    """A column with a shift keeps its repaired mean."""
    shifts = transform.shifts[columns]
    return transform.replace_affine(
        columns, gain, shifts + (shifts != 0) * (transform.gains[columns] - gain) * means[columns]
    )


def _list_exact_gains(gain: float) -> Iterator[float]:
    magnitudes = np.array([*UNIT_FACTORS, *PLAIN_FACTORS])
    magnitudes = np.concatenate([magnitudes, 1 / magnitudes])
    distances = np.abs(np.log(magnitudes / abs(gain)))
    if abs(np.log(abs(gain))) < MAX_UNIT_DISTANCE:
        yield np.sign(gain)
    yield from np.sign(gain) * magnitudes[np.argsort(distances)[: np.count_nonzero(distances < MAX_FACTOR_DISTANCE)]]


def _list_exact_offsets(offset: float, tolerance: float) -> list[float]:
    candidates = [*(np.sign(offset) * each for each in OFFSETS), float(f"{offset:.1g}")]
    return sorted(
        (each for each in candidates if abs(each - offset) < tolerance / 2), key=lambda each: abs(each - offset)
    )
