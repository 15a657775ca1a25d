"""The Triton kernels behind the engine's backend interface."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch
from torch import Tensor, fx

from poisonkit.engine.backends.base import Backend
from poisonkit.engine.backends.triton.adam import launch_optimizer_step
from poisonkit.engine.backends.triton.mlp import apply_mlp, convert_matrices
from poisonkit.engine.backends.triton.scheduling import merge_independent_passes
from poisonkit.engine.optimizer import OptimizerStep

if TYPE_CHECKING:
    from poisonkit.engine.networks import Network


@dataclass(frozen=True)
class TritonBackend(Backend):
    operand_dtype: torch.dtype = torch.float16  # which has the 10-bit mantissa of TF32

    name = "triton"

    def run_mlp(self, network: Network, inputs: Tensor) -> Tensor:
        operands = network.operands or self.convert_weights(network.weights)
        return apply_mlp(inputs, network.weights, operands, network.activation)

    def step_optimizer(self, step: OptimizerStep) -> None:
        launch_optimizer_step(step)

    def convert_weights(self, weights: Sequence[Tensor]) -> list[Tensor]:
        return convert_matrices(weights, self.operand_dtype)

    def schedule_graph(self, graph: fx.GraphModule, inputs: Sequence[Tensor]) -> fx.GraphModule:
        from torch.fx.experimental.proxy_tensor import make_fx

        # Reordering is only valid without in-place operations.
        return merge_independent_passes(make_fx(torch.func.functionalize(graph), tracing_mode="fake")(*inputs))
