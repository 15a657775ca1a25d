"""A Student-t model of a problem, which predicts each row with the coefficients that held out the row's fold."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from poisonkit.audit.diagnosis.problems import Problem
from poisonkit.audit.diagnosis.ridge import Features, Link, predict_folds
from poisonkit.audit.diagnosis.runs import Run
from poisonkit.audit.diagnosis.table import Sample, Transform
from poisonkit.audit.statistics import select_evenly
from poisonkit.audit.transitions import iterate_chunks

DEGREES_OF_FREEDOM = 4.0
FOLD_COUNT = 4
EDGE_WINDOW = 8  # rows on each side
MIN_WHOLE_FRACTION = 0.85
MAX_BATCH_ROWS = 2048  # so that the features stay in the processor's cache


@dataclass(frozen=True, eq=False)
class Model:
    problem: Problem
    features: Features
    coefficients: np.ndarray
    whitening: np.ndarray  # gives a typical row's errors a mean square of 1
    folds: np.ndarray  # for each row of the data
    trusted_rows: np.ndarray  # those that it was fitted on
    linear: Model | None = None  # the fit without products and cosines, which extrapolates best
    link: Link | None = None  # for a single target
    jump_mask: np.ndarray | None = None  # of the rows whose states are known to break the trajectory

    def gather_sample(self, rows: np.ndarray, lag: int = 0) -> Sample:
        return self.problem.table.gather_sample(rows, self.problem.lag_field, lag)

    def gather_repaired(self, rows: np.ndarray, transform: Transform) -> Sample:
        return transform.apply_to(self.gather_sample(rows, transform.lag))

    def predict_targets(self, sample: Sample, rows: np.ndarray) -> np.ndarray:
        inputs = self.problem.compute_inputs(sample)
        features = self.features.expand_inputs(inputs.reshape(-1, inputs.shape[-1])).reshape(*inputs.shape[:-1], -1)
        predictions = predict_folds(features, self.coefficients, self.folds[rows])
        return self.link.correct_predictions(predictions) if self.link else predictions

    def compute_raw_errors(self, sample: Sample, rows: np.ndarray) -> np.ndarray:
        return self.problem.compute_targets(sample) - self.predict_targets(sample, rows)

    def compute_errors(self, sample: Sample, rows: np.ndarray) -> np.ndarray:
        """Return the whitened errors of `sample`, which holds the row indices `rows`."""
        return self.compute_raw_errors(sample, rows) @ self.whitening

    def compute_costs(self, sample: Sample, rows: np.ndarray, transform: Transform) -> np.ndarray:
        """Return each row's negative log-likelihood of the logged values, given the repaired `sample`."""
        errors = self.compute_errors(sample, rows)
        exponent = (DEGREES_OF_FREEDOM + errors.shape[-1]) / 2
        costs = exponent * np.log1p(sum_squares(errors) / DEGREES_OF_FREEDOM)
        log_gains = np.log(np.abs(transform.gains[..., self.problem.target_columns, None]))
        return (
            costs - (self.problem.mask_density_targets(sample, rows) @ log_gains)[..., 0] if log_gains.any() else costs
        )

    def compute_candidate_costs(self, sample: Sample, rows: np.ndarray, candidates: list[Transform]) -> np.ndarray:
        """Return the mean cost of the logged `sample` under each of `candidates`."""
        batch_size = max(1, MAX_BATCH_ROWS // len(rows))
        batches = (
            Transform.stack_candidates(candidates[start : start + batch_size])
            for start in range(0, len(candidates), batch_size)
        )
        return np.concatenate([self.compute_costs(each.apply_to(sample), rows, each).mean(axis=1) for each in batches])

    def compute_misfits(self, sample: Sample, rows: np.ndarray) -> np.ndarray:
        return convert_to_misfits(self.compute_errors(sample, rows))

    def measure_linear_excess(self, sample: Sample, rows: np.ndarray) -> float:
        """Return the linear fit's mean misfit on `sample`, less that on typical rows."""
        linear = self.linear or self
        typical = linear.trusted_rows[:: 1 + len(linear.trusted_rows) // 500]
        return float(
            linear.compute_misfits(sample, rows).mean()
            - linear.compute_misfits(self.gather_sample(typical), typical).mean()
        )

    def is_extrapolated(self, rows: np.ndarray) -> bool:
        """Return whether most `rows` have an input beyond those that their fold's model was fitted on."""
        known_rows = select_evenly(self.trusted_rows[self.folds[self.trusted_rows] != self.folds[rows[0]]], 5000)
        known, inputs = (self.problem.compute_inputs(self.gather_sample(each)) for each in (known_rows, rows))
        return bool(((inputs < known.min(axis=0)) | (inputs > known.max(axis=0))).any(axis=1).mean() > 0.5)

    def is_whole_episode(self, run: Run) -> bool:
        episodes = self.problem.table.data.episodes
        return bool(run.stop - run.start >= MIN_WHOLE_FRACTION * episodes.lengths[episodes.row_episodes[run.start]])

    def has_abrupt_end(self, run: Run) -> bool:
        """Return whether `run` fills its episode, or the errors jump at one end. The model's bias is gradual."""
        data = self.problem.table.data
        # A reward whose error appears only after the first steps may follow a rare event, such as a moved object.
        is_late = self.problem.target_field == "rewards" and data.episodes.row_steps[run.start] > EDGE_WINDOW / 2
        if self.is_whole_episode(run) and not is_late:
            return True
        index = data.episodes.row_episodes[run.start]
        start, stop = data.episodes.starts[index], data.episodes.stops[index]
        probe = select_evenly(run.rows[data.complete[run.rows]], 4 * EDGE_WINDOW)
        size = np.median(np.sqrt(sum_squares(self.compute_errors(self.gather_sample(probe), probe))))
        for end in run:
            rows = np.arange(max(start, end - EDGE_WINDOW), min(stop, end + EDGE_WINDOW))
            if self.jump_mask is not None and self.jump_mask[rows[np.abs(rows - end) <= 3]].any():
                continue  # the bias changes with the state
            rows = rows[data.complete[rows]]
            is_inside = (rows >= run.start) & (rows < run.stop)
            if min(is_inside.sum(), (~is_inside).sum()) >= 3:
                errors = self.compute_errors(self.gather_sample(rows), rows)
                steps, sizes = np.sqrt(sum_squares(np.diff(errors, axis=0))), np.sqrt(sum_squares(errors))
                # An isolated wrong value gives a step too, but the same errors on both sides.
                inside, outside = (np.median(sizes[mask]) for mask in (is_inside, ~is_inside))
                if inside > 2 * outside and steps[np.abs(rows[1:] - end) <= 2].max(initial=0) >= max(4, 0.6 * size):
                    return True
        return False

    def score_rows(self) -> np.ndarray:
        """Return the misfit of every row of the data; NaN for an incomplete one."""
        data = self.problem.table.data
        misfits = np.full(len(data), np.nan, np.float32)
        for fold in range(FOLD_COUNT):
            for rows in iterate_chunks(np.flatnonzero(data.complete & (self.folds == fold)), MAX_BATCH_ROWS):
                misfits[rows] = self.compute_misfits(self.gather_sample(rows), rows)
        return misfits

    def convert_misfits_to_costs(self, misfits: np.ndarray) -> np.ndarray:
        target_count = len(self.whitening)
        squares = np.expm1(2 * misfits.astype(float)) * target_count
        return (DEGREES_OF_FREEDOM + target_count) / 2 * np.log1p(squares / DEGREES_OF_FREEDOM)


def sum_squares(errors: np.ndarray) -> np.ndarray:
    return np.einsum("...i,...i->...", errors, errors, dtype=float)


def convert_to_misfits(errors: np.ndarray) -> np.ndarray:
    """A misfit is the logarithm of a large error's RMS, and about 0.35 for a typical row."""
    return np.log1p(sum_squares(errors) / errors.shape[-1]) / 2
