"""A greedy search for the lag, permutation, factors and offsets that make some rows most likely."""

from collections.abc import Callable, Iterator
from itertools import combinations, product

import numpy as np

from poisonkit.audit.diagnosis.model import Model
from poisonkit.audit.diagnosis.newton import Linearization, refine_transform
from poisonkit.audit.diagnosis.table import Sample, Transform
from poisonkit.audit.statistics import select_evenly

LAGS = (1, -1, 2, -2, 3, -3, 4, -4, 5, -5, 6, -6, 7, -7, 8, -8, 9, -9, 10, -10)
MAX_STEP_COUNT = 8
MAX_SEARCHED_COLUMNS = 20  # of a field, in one step
REFINED_CANDIDATE_COUNT = 2
MIN_STEP_GAIN = 0.15  # nats per row
MIN_STEP_FRACTION = 0.2  # of the cost in excess of that of typical rows
PARAMETER_PENALTY = 0.08  # nats per row, for a gain or a shift; a sign or a swap costs less
MAX_TYPICAL_ROWS = 1000


class Search:
    def __init__(self, model: Model) -> None:
        self._model = model
        self._identity = Transform.create_identity(model.problem.table.column_count)
        typical = model.gather_sample(rows := select_evenly(model.trusted_rows, MAX_TYPICAL_ROWS))
        self._typical_cost = model.compute_costs(typical, rows, self._identity).mean()
        self._typical_moments = self._measure_moments(typical)

    def find_transform(self, rows: np.ndarray, is_sufficient: Callable[[Transform], bool]) -> Transform:
        """Return the best transform of `rows`. The search stops at the first one that `is_sufficient`."""
        model, transform = self._model, self._identity
        sample = model.gather_sample(rows)
        cost = model.compute_candidate_costs(sample, rows, [transform])[0]
        lagged = [Transform.create_identity(len(transform.gains), lag) for lag in LAGS]
        lag_costs = [model.compute_costs(model.gather_repaired(rows, each), rows, each).mean() for each in lagged]
        for _ in range(MAX_STEP_COUNT):
            candidates = list(self._propose_candidates(sample, rows, transform))
            if not candidates:
                break
            costs = model.compute_candidate_costs(sample, rows, candidates)
            costs += _compute_penalty(Transform.stack_candidates(candidates))
            best_candidates = [candidates[index] for index in np.argsort(costs)[:REFINED_CANDIDATE_COUNT]]
            results = [(best_candidates[0], costs.min())]
            for candidate in best_candidates:
                refined, refined_cost = refine_transform(model, sample, rows, candidate)
                results.append((refined, refined_cost + _compute_penalty(refined)))
            candidate, candidate_cost = min(results, key=lambda result: result[1])
            if candidate_cost > cost - MIN_STEP_GAIN:
                break
            # Rows that no transform repairs also gain a little from each further estimate.
            is_slow = cost - candidate_cost < MIN_STEP_FRACTION * (cost - self._typical_cost)
            is_stalled = is_slow and _count_estimates(candidate) > _count_estimates(transform)
            transform, cost = candidate, candidate_cost
            if is_stalled or min(lag_costs) < cost or is_sufficient(transform):
                break
        return lagged[int(np.argmin(lag_costs))] if min(lag_costs) < cost else transform

    def _propose_candidates(self, sample: Sample, rows: np.ndarray, transform: Transform) -> Iterator[Transform]:
        problem = self._model.problem
        repaired = transform.apply_to(sample)
        moments = self._measure_moments(repaired)
        searched = []
        for field in problem.table.field_columns:
            columns = np.intersect1d(problem.table.list_columns(field), problem.repairable_columns)
            if len(columns):
                searched.append(selected := self._select_columns(repaired, rows, columns, moments))
                yield from _propose_permutations(transform, columns, selected)
                yield transform.append_affine(columns, -1, 0)
                yield from self._match_moments(transform, columns, moments)
        columns = np.concatenate(searched)
        yield from self._match_moments(transform, problem.repairable_columns, moments, are_single=False)
        linearization = Linearization(self._model, sample, rows, transform, columns)
        for index, column in enumerate(columns[:, None]):
            yield transform.append_affine(column, -1, 0)
            yield transform.append_affine(column, -1, 2 * self._typical_moments[0][column])
            for has_gain, has_shift in np.array([[[True], [False]], [[False], [True]], [[True], [True]]]):
                yield from linearization.propose_steps(np.array([index]), has_gain, has_shift, lengths=(1.5,))

    def _select_columns(
        self, repaired: Sample, rows: np.ndarray, columns: np.ndarray, moments: np.ndarray
    ) -> np.ndarray:
        """Return those of `columns` whose errors or moments are the most unusual."""
        if len(columns) <= MAX_SEARCHED_COLUMNS:
            return columns
        model, scores = self._model, np.zeros(repaired.values.shape[1])
        errors = model.compute_raw_errors(repaired, rows)
        scales = np.linalg.norm(np.linalg.inv(model.whitening), axis=0)
        scores[model.problem.target_columns] = np.log1p(np.abs(errors).mean(axis=0) / scales)
        scores += np.abs(np.log(moments[2] / self._typical_moments[2])) / 2
        return np.sort(columns[np.argsort(-scores[columns])[:MAX_SEARCHED_COLUMNS]])

    def _measure_moments(self, sample: Sample) -> np.ndarray:
        """Return each column's median, mean magnitude and mean variation; the last two are positive."""
        medians = np.median(sample.values, axis=0)
        variations = np.abs(sample.values - medians)
        steps = np.abs(self._model.problem.compute_steps(sample))
        variations[:, : steps.shape[1]] = np.minimum(steps, 3 * np.quantile(steps, 0.9, axis=0))
        floor = 1e-9 * self._model.problem.table.profile.scale
        return np.stack([medians, np.abs(sample.values).mean(axis=0) + floor, variations.mean(axis=0) + floor])

    def _match_moments(
        self, transform: Transform, columns: np.ndarray, moments: np.ndarray, are_single: bool = True
    ) -> Iterator[Transform]:
        """Starting points for large changes, where a gradient is no guide. Several columns may share one."""
        medians, typical_medians = moments[0, columns], self._typical_moments[0, columns]
        level_ratios, variation_ratios = self._typical_moments[1:, columns] / moments[1:, columns]
        distances = np.abs(typical_medians - medians) / self._model.problem.table.profile.scale[columns]
        for gains, is_shifted in (
            (level_ratios, False),
            (variation_ratios, False),
            (variation_ratios, True),
            (None, True),
        ):
            deviations = distances / 2 if gains is None else np.abs(np.log(gains))
            order = np.argsort(-deviations)[: np.count_nonzero(deviations > 0.4)]
            groups = [order[:count] for count in range(2, len(order) + 1) if count <= 8 or count == len(order)]
            groups += [order[: 1 + np.argmax(-np.diff(deviations[order], append=0))]] if len(order) > 8 else []
            groups += [*order[:MAX_SEARCHED_COLUMNS, None], np.arange(len(columns))] if are_single else []
            for group, sign in product(groups, (1,) if gains is None else (1, -1)):
                gain = 1.0 if gains is None else sign * np.median(gains[group])
                shifts = typical_medians[group] - gain * medians[group] if is_shifted else 0.0
                yield transform.append_affine(columns[group], gain, shifts)


def _propose_permutations(transform: Transform, columns: np.ndarray, selected: np.ndarray) -> Iterator[Transform]:
    for pair in map(np.array, combinations(selected, 2)):
        yield transform.append_permutation(pair, pair[::-1])
    if len(columns) > 2:
        yield transform.append_permutation(columns, columns[::-1])
        for distance in {*range(1, min(len(columns), 4)), len(columns) // 2, len(columns) - 1}:
            yield transform.append_permutation(columns, np.roll(columns, distance))
    for size, distance in product((3, 4), (1, -1)):  # such as a quaternion's scalar part first or last
        for start in np.flatnonzero(np.isin(columns, selected)[: max(0, len(columns) - size + 1)]):
            yield transform.append_permutation(group := columns[start : start + size], np.roll(group, distance))


def _count_estimates(transform: Transform) -> np.ndarray:
    return np.count_nonzero(np.abs(transform.gains) != 1, axis=-1) + np.count_nonzero(transform.shifts, axis=-1)


def _compute_penalty(transform: Transform) -> np.ndarray:
    is_changed = (transform.sources != np.arange(transform.sources.shape[-1])) | (transform.gains == -1)
    return PARAMETER_PENALTY * (_count_estimates(transform) + is_changed.sum(axis=-1) / 4)
