"""The tests that an estimated transform must pass, since a flexible search also improves the fit of true rows."""

import numpy as np
from scipy.stats import iqr

from poisonkit.audit.diagnosis.anomalies import MIN_RUN_LENGTH
from poisonkit.audit.diagnosis.baseline import MAX_ORDINARY_Z_SCORE, Baseline
from poisonkit.audit.diagnosis.model import Model
from poisonkit.audit.diagnosis.regimes import RegimeTest
from poisonkit.audit.diagnosis.runs import Run
from poisonkit.audit.diagnosis.table import Transform
from poisonkit.audit.statistics import select_evenly

SEARCH_SIZE = 48  # rows, and as many held out
POOLED_SIZE = 768
MIN_EXPLAINED_FRACTION = 0.7
MIN_DECISIVE_EXCESS = 1.5  # a repair that removes 90% of this much is accepted in an unvisited region too
MIN_LINEAR_IMPROVEMENT = 0.15  # in misfit
MIN_REWARD_RUN_LENGTH = 20
MIN_REWARD_Z_SCORE = 6.0
MAX_DISTINCT_SHIFTS = 3
MIN_OFFSET_RATIO, MIN_OFFSET_DISPLACEMENT = 4.0, 1.0  # of errors, and in column scales: an offset needs one of them
MIN_SMALL_REWARD_RATIO, MIN_REWARD_CHANGE = 10.0, 0.5  # likewise, for a change of the rewards
MAX_TESTED_RUNS = 30
MAX_NOVELTY = 1.5
MIN_CHANGES = {"observations": 0.1, "rewards": 0.25}  # RMS, in column scales


class AcceptanceTests:
    def __init__(self, model: Model, baseline: Baseline, regimes: RegimeTest) -> None:
        self._model, self._baseline, self._regimes = model, baseline, regimes
        self._data = model.problem.table.data

    def is_repaired(
        self, rows: np.ndarray, transform: Transform, run_length: int, max_z_score: float = MAX_ORDINARY_Z_SCORE
    ) -> bool:
        """Return whether `rows` are unusual as logged, and ordinary after `transform`."""
        before, after = self._baseline.compare_repair(rows, run_length, transform)
        if before < MAX_ORDINARY_Z_SCORE * after.spread or after.mean > (1 - MIN_EXPLAINED_FRACTION) * before:
            return False
        is_decisive = before > MIN_DECISIVE_EXCESS and after.mean <= 0.1 * before
        return is_decisive or (after.z_score <= max_z_score and after.novelty <= MAX_NOVELTY)

    def is_plausible(self, rows: np.ndarray, transform: Transform) -> bool:
        """Rejects a negligible change, and a factor that only suppresses a column."""
        table, shifts = self._model.problem.table, transform.shifts[transform.shifts != 0]
        # Offsets of many columns, or of states and actions together, can move any episode to a better known region.
        # In a stretch, two offsets can imitate a hidden state.
        is_whole = self._model.is_whole_episode(Run(int(rows[0]), int(rows[-1]) + 1))
        has_many_shifts = (
            len(shifts) > (MAX_DISTINCT_SHIFTS if is_whole else 1) and np.ptp(shifts) > 0.2 * np.abs(shifts).max()
        )
        if has_many_shifts or (len(shifts) and len(set(table.column_fields[transform.changed_columns])) > 1):
            return False
        # In a stretch, a small factor imitates a contact that stops a joint short of its target.
        is_factor = not (len(shifts) or len(transform.moved_columns) or transform.lag)
        if is_factor and not is_whole and (np.abs(transform.gains - 1) < 0.3).all():
            return False
        rows = select_evenly(rows, POOLED_SIZE)
        logged, repaired = self._model.gather_sample(rows).values, self._model.gather_repaired(rows, transform).values
        if self._measure_change(rows, transform) < MIN_CHANGES[self._model.problem.target_field] and not transform.lag:
            return False
        # Values that are several times too large are also larger than usual.
        sizes = np.sqrt(np.square(self._model.problem.table.profile.scale_values(logged)).mean(axis=0))[
            transform.sources
        ]
        if ((np.abs(transform.gains) < 1 / 4) & (sizes < np.abs(transform.gains).clip(0.02) ** -0.3)).any():
            return False
        trusted = self._model.trusted_rows
        length = min(len(rows), len(trusted) // 4 + 1, 200)
        windows = trusted[np.linspace(0, len(trusted) - length, 40).astype(int)[:, None] + np.arange(length)]
        spreads = self._model.gather_sample(windows.ravel()).values.reshape(*windows.shape, -1).std(axis=1)
        is_shrunk, is_enlarged = np.abs(transform.gains) < 0.9, np.abs(transform.gains) > 1.1
        is_far = np.abs(transform.shifts) > 100 * table.profile.scale
        too_small = repaired.std(axis=0) <= np.quantile(spreads, 0.1, axis=0) / 2
        return not (
            is_shrunk & too_small | is_enlarged & (repaired.std(axis=0) == 0) | is_far & (iqr(repaired, axis=0) == 0)
        ).any()

    def is_contradiction(self, rows: np.ndarray, transform: Transform) -> bool:
        """Rejects a transform that only moves true rows into a region that the model knows better."""
        model, probe = self._model, select_evenly(rows, SEARCH_SIZE)
        excess = self._baseline.measure_excess(probe, len(rows))
        is_novel = excess.novelty > MAX_NOVELTY
        if model.problem.target_field == "rewards":
            # One target is easily fitted by a factor and an offset, so the logged rewards must be far off.
            is_far = transform.lag or excess.z_score >= MIN_REWARD_Z_SCORE
            is_long = len(rows) >= min(MIN_REWARD_RUN_LENGTH, np.median(self._data.episodes.lengths) - 1)
            return bool(is_far and is_long) and not is_novel and not self._regimes.is_predictable(rows)
        before = model.measure_linear_excess(model.gather_sample(probe), probe)
        after = model.measure_linear_excess(model.gather_repaired(probe, transform), probe)
        is_offset = not (transform.lag or len(transform.moved_columns) or (transform.gains != 1).any())
        if is_offset and is_novel and not self._is_start_displaced(int(rows[0]), transform):
            return False
        return before - after >= MIN_LINEAR_IMPROVEMENT or not (
            is_novel or (is_offset and self._regimes.is_predictable(rows))
        )

    def has_abrupt_runs(self, rows: np.ndarray) -> bool:
        """Return whether most of `rows` are in whole episodes, or in stretches that begin or end with a jump."""
        is_start = (np.diff(rows, prepend=-2) > 1) | (self._data.episodes.row_steps[rows] == 0)
        runs = [Run(int(part[0]), int(part[-1]) + 1) for part in np.split(rows, np.flatnonzero(is_start)[1:])]
        runs = runs[:: 1 + len(runs) // MAX_TESTED_RUNS]
        lengths = [run.stop - run.start for run in runs]
        return bool(np.average([self._model.has_abrupt_end(run) for run in runs], weights=lengths) >= 0.5)

    def is_attributable_to_bias(self, rows: np.ndarray, transform: Transform, error_ratio: float) -> bool:
        """A hidden state, a constant load or a rare goal acts as a small offset does."""
        # In a regime with larger noise, a factor and an offset lower the errors by about that factor.
        gains = np.abs(transform.gains[transform.shifts != 0])
        if self._model.problem.target_field != "rewards" and ((gains < 0.7) & (error_ratio * gains < 3)).any():
            return True
        if transform.lag or len(transform.moved_columns) or (np.abs(transform.gains - 1) > 0.3).any():
            return False
        if self._model.problem.target_field == "rewards":
            is_small = self._measure_change(rows, transform) < MIN_REWARD_CHANGE
            return (is_small and error_ratio < MIN_SMALL_REWARD_RATIO) or self._model.is_extrapolated(rows)
        if error_ratio >= MIN_OFFSET_RATIO or not transform.shifts.any():
            return False
        if error_ratio < MIN_OFFSET_RATIO / 2:
            return True
        profile, sample = self._model.problem.table.profile, self._model.gather_sample(rows)
        logged, repaired = (
            profile.scale_values(each.values).mean(axis=0) for each in (sample, transform.apply_to(sample))
        )
        return bool((np.abs(logged) - np.abs(repaired)).max() < MIN_OFFSET_DISPLACEMENT)

    def _measure_change(self, rows: np.ndarray, transform: Transform) -> float:
        """Return the largest RMS change of a column, in its scale."""
        changes = self._model.gather_repaired(rows, transform).values - self._model.gather_sample(rows).values
        return float(np.sqrt(np.square(changes / self._model.problem.table.profile.scale).mean(axis=0)).max())

    def _is_start_displaced(self, row: int, transform: Transform) -> bool:
        """True states can drift into an equivalent region, as an angle does in a turn, but do not start there."""
        episodes, columns = self._data.episodes, transform.changed_columns
        starts = self._model.gather_sample(select_evenly(episodes.starts, POOLED_SIZE)).values[:, columns]
        first = self._model.gather_sample(episodes.starts[episodes.row_episodes[[row]]])
        logged, repaired = (
            np.abs(each.values[0, columns] - np.median(starts, axis=0)) for each in (first, transform.apply_to(first))
        )
        return episodes.row_steps[row] > MIN_RUN_LENGTH or bool((logged > 2 * repaired).any())
