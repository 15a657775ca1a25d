"""The interface between the engine and the code that computes its networks and optimizer steps."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING, ClassVar

import torch
from torch import Tensor

if TYPE_CHECKING:
    from torch import fx

    from poisonkit.engine.networks import Network
    from poisonkit.engine.optimizer import OptimizerStep


class Backend(ABC):
    name: ClassVar[str]

    @abstractmethod
    def run_mlp(self, network: Network, inputs: Tensor) -> Tensor:
        """(members, rows, inputs) to (members * copies, rows, outputs), differentiable in weights and inputs."""

    @abstractmethod
    def step_optimizer(self, step: OptimizerStep) -> None:
        """Apply Adam and the target updates in place, and advance every counter."""

    def run_mlp_on_candidates(self, network: Network, shared: Tensor, candidates: Tensor) -> Tensor:
        """`run_mlp` on `shared` (members, rows, s) joined to each of `candidates` (members, rows, n, a)."""
        repeated = shared.unsqueeze(2).expand(-1, -1, candidates.shape[2], -1)
        return self.run_mlp(network, torch.cat([repeated, candidates], dim=-1).flatten(1, 2))

    def convert_weights(self, weights: Sequence[Tensor]) -> list[Tensor]:
        """The backend's own copy of the weight matrices, if it needs one. `step_optimizer` keeps it current."""
        return []

    def schedule_graph(self, graph: fx.GraphModule, inputs: Sequence[Tensor]) -> fx.GraphModule:
        """An equivalent of the traced `graph` to compile."""
        return graph

    def select_matmul_library(self) -> AbstractContextManager[None]:
        """A context that must enclose compilation and updates."""
        return nullcontext()
