"""Networks whose layers are batched matrix products over members and ensemble copies."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Literal

import numpy as np
import torch
from torch import Tensor

from poisonkit.engine.backends.base import Backend
from poisonkit.engine.backends.pytorch import PyTorchBackend

Activation = Literal["relu", "silu"]
REFERENCE_BACKEND = PyTorchBackend()


@dataclass(frozen=True)
class NetworkSpec:
    """A network and how it is optimised. With no `sizes` it is one learned number that starts at 0."""

    sizes: tuple[int, ...]
    learning_rate: float
    copies: int = 1
    cosine_decay: bool = False
    polyak: float | None = None  # keep a target network that follows at this rate
    hidden_bias: float | None = None
    last_layer_range: float | None = None
    limits: tuple[float, float] | None = None  # weights are clamped to these after each update
    activation: Activation = "relu"

    @property
    def shapes(self) -> list[tuple[int, int, int]]:
        """The shapes of one member's weight and bias tensors, in layer order."""
        layers = [(self.copies, rows, outputs) for inputs, outputs in pairwise(self.sizes) for rows in (inputs, 1)]
        return layers or [(1, 1, 1)]

    @property
    def weight_count(self) -> int:
        """Of one member, biases included."""
        return sum(map(math.prod, self.shapes))

    def create_initial_weights(self, rng: np.random.Generator) -> list[Tensor]:
        """One member's weights; by default distributed as `torch.nn.Linear`'s."""
        if not self.sizes:
            return [torch.zeros(self.shapes[0])]
        weights = []
        for index, shape in enumerate(self.shapes):
            layer, is_bias = divmod(index, 2)
            is_last = layer == len(self.sizes) - 2
            bound = self.last_layer_range if is_last and self.last_layer_range else self.sizes[layer] ** -0.5
            values = rng.uniform(-bound, bound, shape)
            if is_bias and not is_last and self.hidden_bias is not None:
                values[:] = self.hidden_bias
            weights.append(torch.tensor(values, dtype=torch.float32))
        return weights


@dataclass(frozen=True, eq=False)
class Network:
    """`weights` alternates (members * copies, inputs, outputs) matrices and (members * copies, 1, outputs) biases."""

    weights: Sequence[Tensor]
    copies: int = 1
    activation: Activation = "relu"
    backend: Backend = REFERENCE_BACKEND
    operands: Sequence[Tensor] = ()  # `backend.convert_weights(weights)`, where that is already computed

    def __call__(self, x: Tensor) -> Tensor:
        """(members, rows, inputs) to (members, rows, outputs), for a network of one copy."""
        return self.backend.run_mlp(self, x)

    def compute_scores(self, x: Tensor) -> Tensor:
        """(members, rows, inputs) to (members, copies, rows), for a network of one output."""
        return self(x).view(-1, self.copies, x.shape[1])

    def score_candidates(self, shared: Tensor, candidates: Tensor) -> Tensor:
        """Score `shared` (members, rows, s) with each of `candidates` (members, rows, n, a), by copy, row and n."""
        return self.backend.run_mlp_on_candidates(self, shared, candidates).view(
            -1, self.copies, *candidates.shape[1:3]
        )

    def compute_features(self, x: Tensor) -> Tensor:
        """The last hidden layer's activations, as (members * copies, rows, width)."""
        return REFERENCE_BACKEND.compute_features(self, x)

    @property
    def value(self) -> Tensor:
        """The learned number of each member."""
        return self.weights[0].view(-1)

    def with_weights(self, weights: Sequence[Tensor], operands: Sequence[Tensor] = ()) -> Network:
        return dataclasses.replace(self, weights=weights, operands=operands)

    def to(self, device: torch.device) -> Network:
        return self.with_weights([weight.to(device) for weight in self.weights])

    def with_backend(self, backend: Backend) -> Network:
        return dataclasses.replace(self, backend=backend, operands=backend.convert_weights(self.weights))

    def frozen(self) -> Network:
        """Return a network with detached weights. Gradients still propagate to the input."""
        return self.with_weights([weight.detach() for weight in self.weights], self.operands)

    def split_copies(self) -> Network:
        """Return a network that takes one input for each copy, as (members * copies, rows, inputs)."""
        return dataclasses.replace(self, copies=1)

    def select_layers(self, start: int, stop: int) -> Network:
        """Return those layers, with no activation after the last. Past layer 0, each copy takes its own input."""
        layers = self.with_weights(self.weights[2 * start : 2 * stop], self.operands[start:stop])
        return layers.split_copies() if start else layers

    def select_first_copy(self) -> Network:
        weights, operands = ([tensor[:: self.copies] for tensor in group] for group in (self.weights, self.operands))
        return dataclasses.replace(self, weights=weights, operands=operands, copies=1)
