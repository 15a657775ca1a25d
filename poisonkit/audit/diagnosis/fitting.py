"""Fits a model on the majority of the data, cross-fitted by episode."""

import dataclasses
from typing import NamedTuple

import numpy as np

from poisonkit.audit.diagnosis.core import CORE_FRACTION, select_core
from poisonkit.audit.diagnosis.model import FOLD_COUNT, Model, convert_to_misfits, sum_squares
from poisonkit.audit.diagnosis.problems import Problem
from poisonkit.audit.diagnosis.ridge import Features, Link, fit_folds, predict_folds
from poisonkit.audit.statistics import select_evenly
from poisonkit.audit.transitions import Transitions

BLOCK_SIZE = 25  # adjacent rows, which are kept or left out together
MAX_BLOCK_COUNT = 640
MAX_COSINE_COUNT = 256
MIN_ERROR_STD = 0.005  # in target scales
GRADIENT_ROW_COUNT = 200


class TrainingSet(NamedTuple):
    rows: np.ndarray  # sorted; whole blocks of adjacent rows
    blocks: np.ndarray
    is_safe: np.ndarray


def assign_folds(data: Transitions) -> np.ndarray:
    """Episodes take the folds in turn. One that holds much of the data is divided among them."""
    max_length = -(-len(data) // 8) if data.episodes.lengths.max() > 0.45 * len(data) else len(data)
    return (np.cumsum(data.episodes.row_steps % max_length == 0) % FOLD_COUNT).astype(np.int8)


def select_training_set(data: Transitions, safe_mask: np.ndarray, rng: np.random.Generator) -> TrainingSet:
    is_start = data.episodes.row_steps % BLOCK_SIZE == 0
    blocks = np.cumsum(is_start)
    rows = np.flatnonzero(data.complete)
    rows = rows[rng.random(blocks[-1] + 1)[blocks[rows]] * len(rows) < MAX_BLOCK_COUNT * BLOCK_SIZE]
    return TrainingSet(rows, np.unique(blocks[rows], return_inverse=True)[1], safe_mask[rows])


def fit_model(problem: Problem, training: TrainingSet, folds: np.ndarray, rng: np.random.Generator) -> Model:
    """A linear fit, which cannot learn two versions of the dynamics, selects the blocks for the flexible one."""
    fitter = _TrimmedFitter(problem, training, folds)
    input_count = fitter.inputs.shape[1]
    for is_core_only in True, False, False:
        linear = fitter.fit_features(Features.draw_features(input_count, 0, rng), is_core_only)
    cosine_count = min(MAX_COSINE_COUNT, 32 * input_count, len(fitter.inputs) // 10)
    model = fitter.fit_features(Features.draw_features(input_count, cosine_count, rng))
    if problem.target_field == "rewards":
        for _ in range(2):
            inputs = select_evenly(fitter.inputs[fitter.is_trusted], GRADIENT_ROW_COUNT)
            model = fitter.fit_features(model.features.adapt_frequencies(inputs, model.coefficients.mean(axis=0), rng))
    else:
        model = fitter.fit_features(model.features)
    return dataclasses.replace(model, linear=linear)


class _TrimmedFitter:
    """Each fit updates the row weights and the trusted blocks for the next one."""

    def __init__(self, problem: Problem, training: TrainingSet, folds: np.ndarray) -> None:
        self._problem, self._folds, self._rows = problem, folds, training.rows[training.is_safe]
        self._blocks = np.unique(training.blocks[training.is_safe], return_inverse=True)[1]
        sample = problem.table.gather_sample(self._rows)
        self.inputs, self._targets = problem.compute_inputs(sample), problem.compute_targets(sample)
        resolutions = problem.table.profile.resolution[problem.target_columns] / problem.target_scale
        self._min_errors = (resolutions / 4).clip(MIN_ERROR_STD, 0.25)
        self._weights = np.square(5 / np.maximum(5, np.abs(np.hstack([self.inputs, self._targets])).max(axis=1)))
        self.is_trusted = select_core(self.inputs, self._targets, self._weights, self._blocks, self._min_errors)

    def fit_features(self, features: Features, is_core_only: bool = False) -> Model:
        expanded, targets, is_trusted = features.expand_inputs(self.inputs), self._targets, self.is_trusted
        folds, penalties = self._folds[self._rows], features.list_penalties(expanded.shape[1])
        coefficients = fit_folds(expanded, targets, self._weights * is_trusted, folds, FOLD_COUNT, penalties)
        predictions, link = predict_folds(expanded, coefficients, folds), None
        if len(features.phases) and self._problem.target_field == "rewards":
            link = Link.fit_medians(predictions, targets)
            predictions = link.correct_predictions(predictions)
        whitening = _fit_whitening((targets - predictions)[is_trusted], self._weights[is_trusted], self._min_errors)
        errors = (targets - predictions) @ whitening
        # The limit is wide, so that contacts and bonuses are still learned.
        self._weights = 1 / np.maximum(1, sum_squares(errors) / (6 * len(whitening) + 20))
        block_misfits = np.bincount(self._blocks, convert_to_misfits(errors)) / np.bincount(self._blocks)
        self.is_trusted = _select_blocks(block_misfits, is_core_only)[self._blocks]
        return Model(self._problem, features, coefficients, whitening, self._folds, self._rows[is_trusted], link=link)


def _fit_whitening(errors: np.ndarray, weights: np.ndarray, min_errors: np.ndarray) -> np.ndarray:
    floor = np.diag(np.square(min_errors))
    for _ in range(3):
        covariance = (errors.T * weights) @ errors / weights.sum()
        whitening = np.linalg.inv(np.linalg.cholesky(covariance + floor + 1e-9 * np.diag(covariance.diagonal()))).T
        mean_squares = sum_squares(errors @ whitening) / len(whitening)
        weights = 1 / np.maximum(1, mean_squares / 4)
    return whitening.astype(np.float32)


def _select_blocks(misfits: np.ndarray, is_core_only: bool) -> np.ndarray:
    low, limit = np.quantile(misfits, [0.1, CORE_FRACTION])
    return misfits <= (limit if is_core_only else limit + 2 * (limit - low) + 0.05)
