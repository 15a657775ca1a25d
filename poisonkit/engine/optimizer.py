"""The state that training changes, for one network of a whole population, and the description of one change."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

if TYPE_CHECKING:
    from poisonkit.engine.networks import NetworkSpec

BETA1, BETA2, EPSILON = 0.9, 0.999, 1e-8


@dataclass(eq=False)
class AdamState:
    spec: NetworkSpec
    weights: list[Tensor]
    target: list[Tensor]
    first_moments: list[Tensor]
    second_moments: list[Tensor]
    update_count: Tensor
    reported_update_count: Tensor
    loss_sum: Tensor  # for each member, over the updates that are not yet reported
    # Derived from `weights` and `target` by `Backend.convert_weights`, so not part of a checkpoint.
    operands: list[Tensor] = field(default_factory=list)
    target_operands: list[Tensor] = field(default_factory=list)

    @classmethod
    def from_weights(cls, spec: NetworkSpec, weights: list[Tensor]) -> AdamState:
        target = [weight.clone() for weight in weights] if spec.polyak is not None else []
        first_moments, second_moments = ([torch.zeros_like(weight) for weight in weights] for _ in range(2))
        counts = weights[0].new_zeros(()), weights[0].new_zeros(())
        loss_sum = weights[0].new_zeros(len(weights[0]) // spec.copies)
        return cls(spec, weights, target, first_moments, second_moments, *counts, loss_sum)

    def select_member(self, index: int) -> AdamState:
        """Views of one member's tensors, with an `update_count` of its own."""
        rows = slice(index * self.spec.copies, (index + 1) * self.spec.copies)
        groups: dict[str, Any] = {
            name: [tensor[rows] for tensor in value] for name, value in vars(self).items() if type(value) is list
        }
        return replace(
            self, **groups, update_count=self.update_count.clone(), loss_sum=self.loss_sum[index : index + 1]
        )

    def pop_mean_loss(self) -> Tensor:
        mean = self.loss_sum / (self.update_count - self.reported_update_count)
        self.loss_sum.zero_()
        self.reported_update_count.copy_(self.update_count)
        return mean

    def is_finite(self) -> Tensor:
        """For each member. An overflow may leave the weights finite, but it stays in Adam's second moments."""
        tensors = self.weights + self.second_moments
        return torch.stack([tensor.view(len(self.loss_sum), -1).isfinite().all(dim=1) for tensor in tensors]).all(dim=0)

    def clear_small_moments(self) -> None:
        """A dead unit's moments decay into subnormal numbers, on which many CPUs are very slow."""
        for moment in self.first_moments + self.second_moments:
            torch.hardshrink(moment, 1e-30, out=moment)

    def get_tensors(self) -> dict[str, Tensor]:
        """Return the tensors by checkpoint key."""
        groups = {
            "weight": self.weights,
            "target": self.target,
            "mean": self.first_moments,
            "square": self.second_moments,
        }
        named = {f"{kind}.{index}": tensor for kind, group in groups.items() for index, tensor in enumerate(group)}
        return named | {"updates": self.update_count, "reported": self.reported_update_count, "loss": self.loss_sum}


@dataclass(frozen=True)
class NetworkUpdate:
    state: AdamState
    loss: Tensor | None
    gradients: Sequence[Tensor]  # empty, with no loss, if only the target moves
    polyak: float  # 0 if the target does not move


@dataclass(frozen=True)
class OptimizerStep:
    updates: Sequence[NetworkUpdate]
    number: Tensor  # of the steps before this one
    total: Tensor
