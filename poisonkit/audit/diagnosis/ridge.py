"""Ridge regression on linear, quadratic and random cosine features, with one fit for each held-out fold."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

SQUARE_LIMIT = 4.0  # in standard deviations; beyond it a product grows linearly
GRADIENT_STEP = 0.05
LINK_BIN_COUNT = 24
MIN_BIN_SIZE = 30
MAX_PAIRED_INPUTS = 14  # with more, the only products are squares
# For each row, of the linear, product and cosine features. The first fits a linear system almost exactly.
PENALTIES = ((1e-7, 1e3, 1e3), (1e-7, 1e-5, 1e3), (1e-7, 1e-5, 1e-5), (1e-7, 1e-3, 1e-3), (1e-7, 3e-2, 3e-2))


@dataclass(frozen=True, eq=False)
class Features:
    frequencies: np.ndarray  # (inputs, cosine features)
    phases: np.ndarray

    @classmethod
    def draw_features(cls, input_count: int, cosine_count: int, rng: np.random.Generator) -> Features:
        """Each feature depends on 1, 2, 3 or all inputs, since most physical laws couple few variables."""
        active_counts = np.minimum(rng.choice([1, 2, 2, 3, input_count], cosine_count), input_count)
        ranks = rng.random((input_count, cosine_count)).argsort(axis=0)
        bandwidths = np.exp(rng.uniform(np.log(0.5), np.log(2.5), cosine_count)) / np.sqrt(active_counts)
        frequencies = rng.standard_normal(ranks.shape) * (ranks < active_counts) * bandwidths
        return cls(frequencies.astype(np.float32), rng.uniform(0, 2 * np.pi, cosine_count).astype(np.float32))

    def adapt_frequencies(self, inputs: np.ndarray, coefficients: np.ndarray, rng: np.random.Generator) -> Features:
        """Redraw most frequencies along the gradients of a fit of one target, so that irrelevant inputs drop out."""
        steps = GRADIENT_STEP * np.eye(inputs.shape[1], dtype=np.float32)
        gradients = np.hstack(
            [(self.expand_inputs(inputs + each) - self.expand_inputs(inputs - each)) @ coefficients for each in steps]
        )
        _, singular_values, directions = np.linalg.svd(gradients, full_matrices=False)
        kept_count = len(self.phases) // 4
        drawn = directions.T * singular_values @ rng.standard_normal((len(directions), len(self.phases) - kept_count))
        drawn *= np.exp(rng.uniform(np.log(0.5), np.log(4), drawn.shape[1])) / ((inputs @ drawn).std(axis=0) + 1e-12)
        return Features(np.hstack([self.frequencies[:, :kept_count], drawn], dtype=np.float32), self.phases)

    @property
    def linear_count(self) -> int:
        return 1 + len(self.frequencies)

    def list_penalties(self, feature_count: int) -> np.ndarray:
        """Return the candidate penalty vectors. Products extrapolate better than cosines, so they may be used alone."""
        counts = self.linear_count, feature_count - self.linear_count - len(self.phases), len(self.phases)
        return np.repeat(np.array(PENALTIES[: None if len(self.phases) else 1]), counts, axis=1)

    def expand_inputs(self, inputs: np.ndarray) -> np.ndarray:
        """Return a constant, the inputs and, if there are cosines, products and cosines."""
        parts = [np.ones_like(inputs[:, :1]), inputs]
        if len(self.phases):
            angles = inputs @ self.frequencies
            angles += self.phases
            count = inputs.shape[1]
            first, second = np.triu_indices(count) if count <= MAX_PAIRED_INPUTS else np.diag_indices(count)
            products = inputs.take(first, axis=1) * inputs.clip(-SQUARE_LIMIT, SQUARE_LIMIT).take(second, axis=1)
            parts += [products, np.cos(angles, out=angles)]
        return np.concatenate(parts, axis=1)


@dataclass(frozen=True, eq=False)
class Link:
    """A correction that depends on the prediction alone. It turns a squared distance into a distance or a threshold."""

    knots: np.ndarray
    corrections: np.ndarray

    @classmethod
    def fit_medians(cls, predictions: np.ndarray, targets: np.ndarray) -> Link:
        order = np.argsort(predictions, axis=None)
        # The bins narrow towards both ends, where the correction changes most.
        edges = len(order) * (1 - np.cos(np.linspace(0, np.pi, LINK_BIN_COUNT + 1)[1:-1])) / 2
        bins = [each for each in np.split(order, edges.astype(int)) if len(each) >= MIN_BIN_SIZE]
        medians = [(np.median(predictions[each]), np.median(targets[each] - predictions[each])) for each in bins]
        return cls(*np.array(medians or [(0, 0)]).T)

    def correct_predictions(self, predictions: np.ndarray) -> np.ndarray:
        return predictions + np.interp(predictions, self.knots, self.corrections).astype(np.float32)


def fit_folds(
    features: np.ndarray,
    targets: np.ndarray,
    weights: np.ndarray,
    folds: np.ndarray,
    fold_count: int,
    penalties: np.ndarray,
) -> np.ndarray:
    """Return coefficients of shape (folds, features, targets). Those of a fold are fitted on the other folds."""
    feature_count = features.shape[1]
    table = np.concatenate([features, targets], axis=1) * np.sqrt(weights, dtype=float)[:, None]
    parts = (table[(folds == fold) & (weights > 0)] for fold in range(fold_count))
    held_out = np.stack([part.T @ part for part in parts])
    training = (held_out.sum(axis=0) - held_out) / weights.sum()
    inputs, outputs = slice(feature_count), slice(feature_count, None)

    solutions = np.stack(
        [
            np.linalg.solve(training[:, inputs, inputs] + np.diag(each), training[:, inputs, outputs])
            for each in penalties
        ]
    )
    errors = (solutions * (held_out[:, inputs, inputs] @ solutions - 2 * held_out[:, inputs, outputs])).sum(axis=(1, 2))
    # Each target takes the penalty with its least held-out squared error.
    return np.take_along_axis(solutions, errors.argmin(axis=0)[None, None, None], axis=0)[0].astype(np.float32)


def predict_folds(features: np.ndarray, coefficients: np.ndarray, folds: np.ndarray) -> np.ndarray:
    """`features` has the shape (..., rows, features), and `folds` has one entry for each row."""
    if (folds == folds[0]).all():
        return features @ coefficients[folds[0]]
    predictions = np.empty((*features.shape[:-1], coefficients.shape[2]), np.float32)
    for fold in np.unique(folds):
        predictions[..., folds == fold, :] = features[..., folds == fold, :] @ coefficients[fold]
    return predictions
