"""How well the model fits ordinary rows, so that a poorly modelled region is not taken for a defect."""

from typing import NamedTuple

import numpy as np

from poisonkit.audit.diagnosis.model import Model
from poisonkit.audit.diagnosis.table import Sample, Transform
from poisonkit.audit.statistics import estimate_spread, select_evenly

MAX_REFERENCE_ROWS = 5000
NEIGHBOUR_COUNT = 8
NEIGHBOUR_RANK = 2  # below the median, since some neighbours may have the defect
WINDOW_COUNT = 48
WINDOW_LENGTHS = (12, 40, 160)
PROBE_SIZE = 24  # rows that represent a run
MIN_SPREAD = 0.03
MAX_ORDINARY_Z_SCORE = 3.0


class Excess(NamedTuple):
    """Of some rows' misfits over those of their nearest neighbours in other folds, relative to ordinary rows."""

    mean: float
    median: float
    spread: float  # of `mean` among ordinary runs of that length
    novelty: float  # the distance to the neighbours, over that of the most remote ordinary runs

    @property
    def z_score(self) -> float:
        return self.mean / self.spread


class Baseline:
    def __init__(self, model: Model, misfits: np.ndarray, reference_rows: np.ndarray) -> None:
        """`reference_rows` include those that the model left out: a rare regime has its neighbours there."""
        self._model, self._misfits = model, misfits
        self._rows = select_evenly(reference_rows, MAX_REFERENCE_ROWS)
        self._inputs = model.problem.compute_inputs(model.gather_sample(self._rows))
        self._norms = np.square(self._inputs).sum(axis=1)
        self._statistics: dict[int, tuple[float, float, float]] = {}

    def measure_excess(self, rows: np.ndarray, run_length: int) -> Excess:
        return self._measure_excess(rows, run_length, self._model.gather_sample(rows), self._misfits[rows])

    def compare_repair(self, rows: np.ndarray, run_length: int, transform: Transform) -> tuple[float, Excess]:
        """Return the mean excess as logged, and the excess after `transform`, both over the same neighbours."""
        sample = self._model.gather_repaired(rows, transform)
        misfits = self._model.compute_misfits(sample, rows)
        after = self._measure_excess(rows, run_length, sample, misfits)
        return after.mean + float((self._misfits[rows] - misfits).mean()), after

    def _measure_excess(self, rows: np.ndarray, run_length: int, sample: Sample, misfits: np.ndarray) -> Excess:
        expected, distances = self._query_neighbours(rows, sample)
        differences = misfits - expected
        centre, spread, max_distance = self._get_statistics(run_length)
        mean, median = float(differences.mean()) - centre, float(np.median(differences)) - centre
        return Excess(mean, median, spread, float(np.median(distances)) / max_distance)

    def _query_neighbours(self, rows: np.ndarray, sample: Sample) -> tuple[np.ndarray, np.ndarray]:
        inputs, folds = self._model.problem.compute_inputs(sample), self._model.folds
        squares = self._norms - 2 * inputs @ self._inputs.T
        squares[folds[rows, None] == folds[self._rows]] = np.inf
        nearest = np.argpartition(squares, NEIGHBOUR_COUNT, axis=1)[:, :NEIGHBOUR_COUNT]
        distances = np.linalg.norm(self._inputs[nearest] - inputs[:, None], axis=2).mean(axis=1)
        return np.sort(self._misfits[self._rows[nearest]], axis=1)[:, NEIGHBOUR_RANK], distances

    def _get_statistics(self, run_length: int) -> tuple[float, float, float]:
        """Return the centre and the spread of ordinary windows' excess, and a high quantile of their distances."""
        trusted = self._model.trusted_rows
        length = min(min(WINDOW_LENGTHS, key=lambda each: abs(np.log(each / run_length))), len(trusted) // 4 + 1)
        if length not in self._statistics:
            starts = np.linspace(0, len(trusted) - length, WINDOW_COUNT).astype(int)
            windows = trusted[starts[:, None] + select_evenly(np.arange(length), PROBE_SIZE)]
            rows = windows.ravel()
            expected, distances = self._query_neighbours(rows, self._model.gather_sample(rows))
            means = (self._misfits[rows] - expected).reshape(windows.shape).mean(axis=1)
            max_distance = np.quantile(np.median(distances.reshape(windows.shape), axis=1), 0.95)
            spread = max(estimate_spread(means), (np.quantile(means, 0.9) - np.median(means)) / 1.28, MIN_SPREAD)
            self._statistics[length] = float(np.median(means)), float(spread), max(float(max_distance), 0.1)
        return self._statistics[length]
