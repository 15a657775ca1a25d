"""Gradients with respect to the inputs of trained networks, on the fastest backend that computes them correctly."""

from collections.abc import Callable, Mapping

import torch
from torch import Tensor

from poisonkit.engine.backends import selection
from poisonkit.engine.networks import Network
from poisonkit.engine.verification import check_gradients, report_fallback

Networks = Mapping[str, Network]
RowFunction = Callable[[Networks, Tensor], Tensor]  # one value for each row of the inputs

MIN_ROWS_FOR_TRITON = 20_000_000  # for fewer, loading the kernels takes longer than they save


class AcceleratedNetworks:
    """`row_count` is the total over all calls that will follow."""

    def __init__(self, networks: Networks, device: torch.device, row_count: int) -> None:
        self._reference = networks
        self._needs_verification = row_count >= MIN_ROWS_FOR_TRITON and selection.is_triton_supported(device)
        self._verified: Networks | None = None

    def compute_input_gradient(self, function: RowFunction, inputs: Tensor) -> Tensor:
        if self._needs_verification:
            self._verify_backend(function, inputs)
        if self._verified:
            values, gradient = _compute_input_gradients(function, self._verified, inputs)
            if values.isfinite().all() and gradient.isfinite().all():  # else a float16 operand overflowed
                return gradient
        return _compute_input_gradients(function, self._reference, inputs)[1]

    def _verify_backend(self, function: RowFunction, inputs: Tensor) -> None:
        self._needs_verification = False
        with report_fallback():
            backend = selection.create_backend("float16")
            networks = {name: network.with_backend(backend) for name, network in self._reference.items()}
            actual, expected = (
                _compute_input_gradients(function, each, inputs)[1] for each in (networks, self._reference)
            )
            check_gradients("the inputs", [actual], [expected], member_count=1)
            self._verified = networks


@torch.enable_grad()
def _compute_input_gradients(function: RowFunction, networks: Networks, inputs: Tensor) -> tuple[Tensor, Tensor]:
    leaf = inputs.detach().requires_grad_()
    values = function(networks, leaf)
    return values.detach(), torch.autograd.grad(values.sum(), leaf)[0]
