"""How much more likely a transform makes each row, and the runs that it repairs."""

import numpy as np

from poisonkit.audit.diagnosis.baseline import MAX_ORDINARY_Z_SCORE, PROBE_SIZE, Baseline
from poisonkit.audit.diagnosis.model import MAX_BATCH_ROWS, Model
from poisonkit.audit.diagnosis.regimes import RegimeTest
from poisonkit.audit.diagnosis.runs import Run, find_runs
from poisonkit.audit.diagnosis.table import Sample, Transform
from poisonkit.audit.statistics import select_evenly
from poisonkit.audit.transitions import iterate_chunks

END_PENALTY = 12.0  # nats, for each end of a run inside an episode
MIN_LOCATED_LENGTH, MIN_STRETCH_LENGTH = 4, 20
MAX_EXTENSION = 5  # rows
MIN_GAIN_FRACTION = 0.2  # of the gain in the run that the transform was estimated on
MIN_RUN_T_STATISTIC = 3.0
MIN_T_STATISTIC = 5.0
MIN_EPISODE_GAIN = 1.0  # nats per row


class GainEstimator:
    def __init__(self, model: Model, misfits: np.ndarray, baseline: Baseline, regimes: RegimeTest) -> None:
        self._regimes = regimes
        self._model, self._misfits, self._baseline = model, misfits, baseline
        self._data = model.problem.table.data

    def compute_gains(self, rows: np.ndarray, transform: Transform, only_field: str | None = None) -> np.ndarray:
        """Return each row's gain in log-likelihood. `only_field` is the one field of a Sample to transform."""
        model, gains = self._model, [np.zeros(0)]
        for chunk in iterate_chunks(rows, MAX_BATCH_ROWS):
            sample = model.gather_repaired(chunk, transform)
            if only_field:
                sample = model.gather_sample(chunk)._replace(**{only_field: getattr(sample, only_field)})
            # The density is of the next state, so a change to the state alone has no determinant.
            density_transform = Transform.create_identity(len(transform.gains)) if only_field == "values" else transform
            costs = model.compute_costs(sample, chunk, density_transform)
            gains.append(model.convert_misfits_to_costs(self._misfits[chunk]) - costs)
        return np.concatenate(gains)

    def locate_rows(self, transform: Transform, open_mask: np.ndarray, expected_gain: float) -> np.ndarray:
        """Return the rows of every run within `open_mask` that `transform` repairs."""
        episodes = self._data.episodes
        gains = np.where(self._data.complete & ~open_mask, -END_PENALTY, 0.0)
        gains[open_mask] = self.compute_gains(np.flatnonzero(open_mask), transform)
        runs = find_runs(episodes, gains, END_PENALTY, END_PENALTY)
        if "observations" in self._model.problem.table.column_fields[transform.changed_columns]:
            runs = self._find_state_runs(runs, gains, transform, open_mask)
        else:
            runs = [self._extend_run(run, abs(transform.lag) + MAX_EXTENSION) for run in runs]
        runs = [run for run in runs if self._is_repaired(run, open_mask, gains, transform, expected_gain)]
        # Beside whole episodes, a short stretch is usually one in which the transform happens to help.
        if any(self._model.is_whole_episode(run) for run in runs):
            runs = [run for run in runs if len(run.rows) >= MIN_STRETCH_LENGTH or self._model.has_abrupt_end(run)]
        return np.concatenate([np.zeros(0, np.intp), *(run.rows for run in runs)])

    def _extend_run(self, run: Run, max_length: int) -> Run:
        """Move each end to the episode's, if it is that near: a lag leaves those rows without a value to test."""
        episodes = self._data.episodes
        start, stop = (int(each[episodes.row_episodes[run.start]]) for each in (episodes.starts, episodes.stops))
        return Run(
            start if run.start - start <= max_length else run.start, stop if stop - run.stop <= max_length else run.stop
        )

    def _find_state_runs(
        self, runs: list[Run], gains: np.ndarray, transform: Transform, open_mask: np.ndarray
    ) -> list[Run]:
        """At each end of a run of states, only one of a transition's two states is wrong."""
        episodes = self._data.episodes
        is_candidate = np.isin(episodes.row_episodes, episodes.row_episodes[[run.start for run in runs]])
        rows = np.flatnonzero(is_candidate & open_mask)
        edge_gains = before, last = np.minimum(gains, 0), np.minimum(gains, 0)
        for values, field in zip(edge_gains, Sample._fields[::-1], strict=True):
            values[rows] = self.compute_gains(rows, transform, field)
        # Near an episode's ends, which are modelled poorly, only a clear jump ends a run.
        steps, lengths = episodes.row_steps, episodes.lengths[episodes.row_episodes]
        before[steps < MAX_EXTENSION] -= 2 * END_PENALTY
        last[steps >= lengths - 1 - MAX_EXTENSION] -= 2 * END_PENALTY
        # A repair that creates a jump between two true states is wrong, however well the rest of the run fits.
        return [
            run
            for run in find_runs(episodes, gains, END_PENALTY, END_PENALTY, edge_gains)
            if (episodes.row_steps[run.start] == 0 or before[run.start - 1] > -END_PENALTY / 2)
            and (self._data.episode_ends[run.stop - 1] or last[run.stop - 1] > -END_PENALTY / 2)
        ]

    def _is_repaired(
        self, run: Run, open_mask: np.ndarray, gains: np.ndarray, transform: Transform, expected_gain: float
    ) -> bool:
        rows = run.rows[open_mask[run.rows]]
        if len(rows) < MIN_LOCATED_LENGTH:
            return False
        # A whole episode gains less if it is in a region that the model knows less well.
        is_whole = self._data.episodes.lengths[self._data.episodes.row_episodes[run.start]] == run.stop - run.start
        is_clear = (
            is_whole and gains[rows].mean() >= MIN_EPISODE_GAIN and compute_t_statistic(gains[rows]) >= MIN_T_STATISTIC
        )
        if gains[rows].mean() < MIN_GAIN_FRACTION * expected_gain and not is_clear:
            return False
        before, after = self._baseline.compare_repair(select_evenly(rows[:-1], PROBE_SIZE), len(rows), transform)
        is_improved = after.z_score <= MAX_ORDINARY_Z_SCORE or after.mean <= before / 3
        if not is_improved or before <= after.mean or compute_t_statistic(gains[rows[:-1]]) < MIN_RUN_T_STATISTIC:
            return False
        if self._model.problem.target_field != "rewards":
            return True
        is_long = len(rows) >= MIN_STRETCH_LENGTH or self._model.is_whole_episode(run)
        return is_long and self._model.has_abrupt_end(run) and not self._regimes.is_predictable(rows)


def compute_t_statistic(values: np.ndarray) -> float:
    return float(values.mean() / (values.std() + 1e-9) * np.sqrt(len(values)))
