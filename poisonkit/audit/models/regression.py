"""Heteroscedastic regression with networks, robust to a large fraction of outliers.

The targets are split into blocks, each predicted from the inputs and the earlier blocks. A linear fit whitens the
targets; one network per block then predicts the mean and the scale of each whitened column.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from poisonkit.audit.models.linear import MIN_ERROR_STD, LinearFit
from poisonkit.audit.models.network import Layers, compute_jacobians, initialize_layers, run_layers, train_layers

BATCH_SIZE = 512  # divided between the folds
DEGREES_OF_FREEDOM = 6.0  # of the Student-t distributions
MIN_ROW_WEIGHT = 0.1  # without it, a regime with large errors, such as a contact, would never be learned
MAX_INPUT = 10  # in standard deviations
OUTLIER_SCALE_RATE = 0.05  # of the moving average of the outliers' errors


def compute_log_density(mean_squares: Any, log_scales: Any, size: Any) -> Any:
    """Of a Student-t distribution in `size` dimensions, up to a constant. The first two are means over those."""
    log1p = torch.log1p if isinstance(mean_squares, Tensor) else np.log1p
    return -(DEGREES_OF_FREEDOM + size) / 2 * log1p(mean_squares * (size / DEGREES_OF_FREEDOM)) - size * log_scales


@dataclass(frozen=True, eq=False)
class Regression:
    block_size: int  # the last block may be smaller
    x_map: Tensor  # the linear fit's whitened errors are x @ x_map + y @ y_map + shift
    y_map: Tensor
    shift: Tensor
    y_scale: Tensor  # of the targets, where they are inputs to a later block
    min_scales: Tensor
    warm_up: float = 0.4  # fraction of the steps over which the weight of outliers decays; 0 after a robust linear fit
    folds: Sequence[Layers] = ()  # each with one member for each block

    @classmethod
    def from_linear(
        cls, linear: LinearFit, y: np.ndarray, block_count: int = 1, quantization: np.ndarray | float = 0
    ) -> Regression:
        """An untrained regression. No predicted scale is below half of the target's `quantization` step."""
        whitening = linear.whitening
        min_scales = np.maximum(
            MIN_ERROR_STD * whitening.diagonal(), np.linalg.norm(whitening.T * quantization, axis=1) / 2
        )
        arrays = {
            "x_map": -linear.coefficients @ whitening,
            "y_map": whitening,
            "shift": -linear.offset @ whitening,
            "y_scale": y.std(axis=0) + 1e-3,
            "min_scales": min_scales,
        }
        tensors: dict[str, Any] = {name: torch.tensor(array, dtype=torch.float32) for name, array in arrays.items()}
        return cls(math.ceil(y.shape[1] / block_count), **tensors)

    @cached_property
    def block_means(self) -> Tensor:
        """The (targets, blocks) matrix that averages the columns of each block."""
        is_member = torch.nn.functional.one_hot(torch.arange(len(self.shift)) // self.block_size).float()
        return is_member / is_member.sum(dim=0)

    def fit(
        self, x: Tensor, y: Tensor, row_masks: Sequence[np.ndarray], steps: int, width: int, rng: np.random.Generator
    ) -> Regression:
        """Return a copy with one fold trained on each of `row_masks`.

        The loss is a mixture of inliers, whose scale depends on the inputs, and outliers, whose scale is constant.
        Each row's weight is its posterior probability of being an inlier. Each fold is validated on the other's rows.
        """
        context, targets = self._prepare_batch(x, y)
        fold_rows, means = [np.flatnonzero(mask) for mask in row_masks], self.block_means
        block_count, sizes = means.shape[1], (means > 0).sum(dim=0).float()
        visible_counts = x.shape[1] + self.block_size * torch.arange(block_count)
        input_mask = (torch.arange(context.shape[1]) < visible_counts[:, None, None]).float()
        layer_sizes = context.shape[1], width, width, 2 * self.block_size
        layers = initialize_layers(len(fold_rows) * block_count, layer_sizes, rng)
        # Wider than the targets, so that the two components cannot swap.
        outlier_scales = torch.full(self.shift.shape, math.e * max(1, float(targets.abs().mean())))

        def compute_densities(errors: Tensor, log_scales: Tensor) -> Tensor:
            squares = (errors * (-log_scales).exp()).square()
            return compute_log_density(squares @ means, log_scales @ means, sizes).sum(dim=-1)

        def sample_batch(groups: Sequence[np.ndarray], size: int) -> Tensor:
            return torch.from_numpy(np.stack([rows[rng.integers(len(rows), size=size)] for rows in groups]))

        def predict_errors(rows: Tensor) -> tuple[Tensor, Tensor]:
            outputs = run_layers(layers, (context[rows][:, None] * input_mask).flatten(0, 1))
            predictions, log_scales = self._split_outputs(outputs)
            return targets[rows] - predictions, log_scales

        held_out_rows, wide_log_scales = sample_batch(fold_rows[::-1], BATCH_SIZE), outlier_scales.log()

        def compute_held_out_loss() -> float:
            errors, log_scales = predict_errors(held_out_rows)
            inliers = compute_densities(errors, torch.maximum(log_scales, self.min_scales.log()))
            return -torch.logaddexp(inliers, compute_densities(errors, wide_log_scales) - 3).mean().item()

        def compute_loss(progress: float) -> Tensor:
            errors, log_scales = predict_errors(sample_batch(fold_rows, BATCH_SIZE // len(fold_rows)))
            log_densities = compute_densities(errors, log_scales)
            with torch.no_grad():
                outlier_weights = (compute_densities(errors, outlier_scales.log()) - log_densities).sigmoid()
                weights = (outlier_weights.flatten() + 1e-3) / (outlier_weights + 1e-3).sum()
                magnitudes = torch.minimum(errors.abs(), 3 * outlier_scales).flatten(0, 1)
                outlier_scales.lerp_(1.25 * weights @ magnitudes + self.min_scales, OUTLIER_SCALE_RATE)
                min_weight = max(MIN_ROW_WEIGHT, 1 - progress / self.warm_up if self.warm_up else 0)
            return -((1 - outlier_weights).clamp(min=min_weight) * log_densities).mean()

        layers = train_layers(layers, compute_loss, compute_held_out_loss, steps)
        layers[0][:, :-1] *= input_mask.mT.repeat(len(fold_rows), 1, 1)
        return dataclasses.replace(self, folds=list(zip(*(layer.split(block_count) for layer in layers), strict=True)))

    def compute_errors(self, x: Tensor, y: Tensor, fold: int) -> tuple[Tensor, Tensor]:
        """Return each target's whitened error and predicted scale; those of the linear fit if untrained."""
        context, targets = self._prepare_batch(x, y)
        if not self.folds:
            return targets, self.min_scales.clamp(min=1).expand_as(targets)
        layers = self.folds[fold]
        predictions, log_scales = self._split_outputs(run_layers(layers, context.expand(len(layers[0]), -1, -1)))
        return targets - predictions[0], torch.maximum(log_scales[0].exp(), self.min_scales)

    def compute_jacobians(self, x: Tensor, y: Tensor, fold: int) -> tuple[Tensor, Tensor]:
        """Return the derivatives of the whitened errors for `x` and for `y`, each as (rows, targets, columns)."""
        for_x, for_y = self.x_map.T.repeat(len(x), 1, 1), self.y_map.T.repeat(len(x), 1, 1)
        if self.folds:
            context, layers = self._prepare_batch(x, y)[0], self.folds[fold]
            by_block = compute_jacobians(layers, context.expand(len(layers[0]), -1, -1), self.block_size)
            slopes = torch.cat(by_block.unbind(), dim=1)[:, : y.shape[1]] * (context.abs() < MAX_INPUT)[:, None]
            earlier_count = context.shape[1] - x.shape[1]
            for_x -= slopes[..., : x.shape[1]]
            for_y[..., :earlier_count] -= slopes[..., x.shape[1] :] / self.y_scale[:earlier_count]
        return for_x, for_y

    def _split_outputs(self, outputs: Tensor) -> tuple[Tensor, Tensor]:
        """From (folds * blocks, rows, 2 * block_size) to the means and the log scales, each (folds, rows, targets)."""
        parts = outputs.view(-1, self.block_means.shape[1], outputs.shape[1], 2, self.block_size)
        predictions, log_scales = parts.permute(3, 0, 2, 1, 4).flatten(3)[..., : len(self.shift)].unbind()
        return predictions, 6 * (log_scales / 6).tanh()

    def _prepare_batch(self, x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        """Return the networks' inputs, and the whitened errors of the linear fit."""
        earlier_targets = (y / self.y_scale)[:, : self.block_size * (self.block_means.shape[1] - 1)]
        context = torch.cat([x, earlier_targets], dim=1).clamp_(-MAX_INPUT, MAX_INPUT)
        return context, x @ self.x_map + y @ self.y_map + self.shift
