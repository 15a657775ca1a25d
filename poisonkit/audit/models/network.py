"""Small perceptrons that train together, and their optimiser.

They run on the CPU on every device: a fit is a few hundred updates of a few thousand weights.
"""

from collections.abc import Callable, Sequence
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

LEARNING_RATE = 3e-2
WARM_UP_STEPS = 10
MOMENTUM, VARIANCE_DECAY = 0.9, 0.95
CHECKPOINT_INTERVAL = 10  # in the first 100 steps; it then grows
BASIS_INTERVAL = 20  # steps between eigendecompositions

Layers = Sequence[Tensor]  # each (members, inputs + 1, outputs); the last row is the bias


def initialize_layers(member_count: int, sizes: Sequence[int], rng: np.random.Generator) -> list[Tensor]:
    """The last layer is 0, so that training starts from the linear fit that the networks correct."""
    shapes = [(member_count, inputs + 1, outputs) for inputs, outputs in pairwise(sizes)]
    layers = [torch.from_numpy(rng.normal(0, shape[1] ** -0.5, shape).astype(np.float32)) for shape in shapes]
    layers[-1].zero_()
    return layers


def run_layers(layers: Layers, x: Tensor) -> Tensor:
    """`x` has the shape (members, rows, inputs)."""
    for index, layer in enumerate(layers):
        weight, bias = layer.split_with_sizes([layer.shape[1] - 1, 1], dim=1)
        x = torch.bmm(torch.nn.functional.silu(x) if index else x, weight).add_(bias)
    return x


def compute_jacobians(layers: Layers, x: Tensor, output_count: int) -> Tensor:
    """Return the derivatives of the first `output_count` outputs, as (members, rows, outputs, inputs)."""
    slopes = []
    for layer in layers[:-1]:
        x = run_layers([layer], x)
        gate = x.sigmoid()
        slopes.append(gate * (1 + x * (1 - gate)))
        x = x * gate
    jacobians = layers[-1][:, None, :-1, :output_count].mT.contiguous()
    for layer, slope in zip(layers[-2::-1], slopes[::-1], strict=True):
        products = (jacobians * slope[:, :, None]).flatten(1, 2) @ layer[:, :-1].mT
        jacobians = products.unflatten(1, (-1, output_count))
    return jacobians


class SoapState:
    """Adam in the eigenbasis of one layer's gradient covariances (SOAP; Vyas et al. 2024)."""

    def __init__(self, layer: Tensor) -> None:
        self.momentum, self.variance = torch.zeros_like(layer), torch.zeros_like(layer)
        self.covariances = [layer.new_zeros(len(layer), size, size) for size in layer.shape[1:]]
        self.bases: list[Tensor] = []

    def compute_direction(self, gradient: Tensor, step: int) -> Tensor:
        if step % 2 == 0:
            self.covariances[0].baddbmm_(gradient, gradient.mT, beta=VARIANCE_DECAY)
            self.covariances[1].baddbmm_(gradient.mT, gradient, beta=VARIANCE_DECAY)
        if step % BASIS_INTERVAL == 0 or step == 4:
            self.bases = [_compute_eigenvectors(covariance) for covariance in self.covariances]
        left, right = self.bases
        self.momentum.lerp_(gradient, 1 - MOMENTUM)
        self.variance.lerp_((left.mT @ gradient @ right).square_(), max(1 - VARIANCE_DECAY, 1 / (step + 1)))
        return left @ (left.mT @ self.momentum @ right).div_(self.variance.sqrt().add_(1e-6)) @ right.mT


def _compute_eigenvectors(covariances: Tensor) -> Tensor:
    """The ramp on the diagonal separates equal eigenvalues, whose eigenvectors would depend on rounding error."""
    scaled = covariances / (covariances.amax(dim=(1, 2), keepdim=True) + 1e-20)
    scaled.diagonal(dim1=1, dim2=2).add_(torch.linspace(1e-4, 2e-4, scaled.shape[1]))
    return torch.linalg.eigh(scaled).eigenvectors


def train_layers(
    layers: Layers, compute_loss: Callable[[float], Tensor], compute_held_out_loss: Callable[[], float], steps: int
) -> list[Tensor]:
    """Return the layers of the step with the lowest held-out loss. `compute_loss` receives `step / steps`."""
    states = [SoapState(layer.requires_grad_()) for layer in layers]
    best_loss, best_layers = np.inf, []
    for step in range(steps):
        with torch.enable_grad():
            gradients = torch.autograd.grad(compute_loss(step / steps), layers)
        rate = LEARNING_RATE * min(1, (step + 1) / WARM_UP_STEPS) * (1 - step / steps)
        with torch.no_grad():
            for layer, state, gradient in zip(layers, states, gradients, strict=True):
                layer.sub_(state.compute_direction(gradient, step), alpha=rate)
            is_checkpoint = step == steps - 1 or step % (CHECKPOINT_INTERVAL * (1 + step // 100)) == 0
            if is_checkpoint and (loss := compute_held_out_loss()) <= best_loss:
                best_loss, best_layers = loss, [layer.detach().clone() for layer in layers]
    if not best_layers:
        raise FloatingPointError("a network diverged")
    return best_layers
