"""The reference backend: PyTorch's own operators, on any device."""

from __future__ import annotations

import math
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from poisonkit.engine.backends.base import Backend
from poisonkit.engine.backends.cpu_matmul import select_fastest_float32_matmul
from poisonkit.engine.optimizer import BETA1, BETA2, EPSILON, NetworkUpdate, OptimizerStep

if TYPE_CHECKING:
    from poisonkit.engine.networks import Network

ACTIVATIONS = {"relu": torch.relu_, "silu": torch.nn.functional.silu}


@dataclass(frozen=True)
class PyTorchBackend(Backend):
    hidden_dtype: torch.dtype | None = None  # a lower precision for products between hidden layers

    name = "pytorch"

    def run_mlp(self, network: Network, inputs: Tensor) -> Tensor:
        if len(network.weights) == 2:
            return self._run_output_layer(network, _expand_to_copies(inputs, network.copies))
        return self._run_output_layer(network, self.compute_features(network, inputs))

    def run_mlp_on_candidates(self, network: Network, shared: Tensor, candidates: Tensor) -> Tensor:
        """The shared part of the first layer is computed once for all candidates."""
        weight, bias = network.weights[:2]
        shared_weight, candidate_weight = weight.split([shared.shape[-1], candidates.shape[-1]], dim=1)
        common = torch.baddbmm(bias, _expand_to_copies(shared, network.copies), shared_weight)
        first = torch.bmm(_expand_to_copies(candidates.flatten(1, 2), network.copies), candidate_weight)
        first = first.unflatten(1, candidates.shape[1:3]) + common.unsqueeze(2)
        first = ACTIVATIONS[network.activation](first).flatten(1, 2)
        return self._run_output_layer(network, self._run_hidden_layers(network, first))

    def compute_features(self, network: Network, inputs: Tensor) -> Tensor:
        """The last hidden layer's activations, as (members * copies, rows, width)."""
        weight, bias = network.weights[:2]
        first = torch.bmm(_expand_to_copies(inputs, network.copies), weight).add_(bias)
        return self._run_hidden_layers(network, ACTIVATIONS[network.activation](first))

    def step_optimizer(self, step: OptimizerStep) -> None:
        for update in step.updates:
            _step_adam(update, step.number, step.total)
            if update.polyak:
                torch._foreach_lerp_(update.state.target, update.state.weights, update.polyak)
        step.number.add_(1)

    def select_matmul_library(self) -> AbstractContextManager[None]:
        return select_fastest_float32_matmul()

    def _run_hidden_layers(self, network: Network, x: Tensor) -> Tensor:
        for weight, bias in zip(network.weights[2:-2:2], network.weights[3:-2:2], strict=True):
            if self.hidden_dtype:
                x, weight, bias = (part.to(self.hidden_dtype) for part in (x, weight, bias))
            x = ACTIVATIONS[network.activation](torch.bmm(x, weight).add_(bias))
        return x

    def _run_output_layer(self, network: Network, features: Tensor) -> Tensor:
        # Values reach the hundreds and their differences matter, so the last layer keeps full precision.
        weight, bias = network.weights[-2:]
        return torch.bmm(features.to(weight.dtype) if self.hidden_dtype else features, weight) + bias


def _expand_to_copies(x: Tensor, copies: int) -> Tensor:
    return x if copies == 1 else x.unsqueeze(1).expand(-1, copies, -1, -1).flatten(0, 1)


def _step_adam(update: NetworkUpdate, step_number: Tensor, total_steps: Tensor) -> None:
    state, spec = update.state, update.state.spec
    if update.loss is None:
        return
    learning_rate: Tensor | float = spec.learning_rate
    if spec.cosine_decay:
        learning_rate = spec.learning_rate * (step_number / total_steps * (math.pi / 2)).cos().square()
    state.update_count += 1
    state.loss_sum += update.loss
    # The kernel behind torch.optim.Adam(fused=True), whose wrapper costs more than it does on networks this small.
    torch._fused_adam_(
        state.weights,
        [gradient.contiguous() for gradient in update.gradients],
        state.first_moments,
        state.second_moments,
        [],
        [state.update_count] * len(state.weights),
        lr=learning_rate,
        beta1=BETA1,
        beta2=BETA2,
        weight_decay=0.0,
        eps=EPSILON,
        amsgrad=False,
        maximize=False,
    )
    if spec.limits:
        for weight in state.weights:
            weight.clamp_(*spec.limits)
