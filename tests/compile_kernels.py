"""Compiles every kind of kernel with no GPU, and runs none: compile_kernels.py CAPABILITY."""

import sys
from functools import partial
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from poisonkit.engine.backends.triton.backend import TritonBackend
from poisonkit.engine.networks import Network, NetworkSpec
from poisonkit.engine.optimizer import AdamState, NetworkUpdate, OptimizerStep

capability = int(sys.argv[1])
target = GPUTarget("cuda", capability, 32)
driver = SimpleNamespace(get_current_target=lambda: target, get_current_device=int, get_current_stream=int)
triton.runtime.driver.set_active(driver)
run_kernel = triton.JITFunction.run


def compile_kernel(function, *arguments, **options):
    kernel = run_kernel(function, *arguments, **options | {"warmup": True})
    print(kernel.name, kernel.metadata.shared)


triton.JITFunction.run = compile_kernel
backend = TritonBackend()
# The tilings for few rows and for many.
for sizes, row_count, activation in [
    ((256, 256), 256, "relu"),
    ((23, 256, 256, 1), 256, "relu"),
    ((111, 300, 256, 12), 40_000, "silu"),
]:
    spec = NetworkSpec(sizes, 1e-3, cosine_decay=True, polyak=0.1, limits=(-1, 1))
    weights = list(map(partial(torch.zeros, requires_grad=True), spec.shapes))
    inputs = torch.zeros(1, row_count, sizes[0], requires_grad=True)
    gradients = torch.autograd.grad(Network(weights, 1, activation, backend)(inputs).sum(), [*weights, inputs])
state = AdamState.from_weights(spec, [weight.detach() for weight in weights])
state.operands, state.target_operands = map(backend.convert_weights, (state.weights, state.target))
update = NetworkUpdate(state, torch.zeros(1), gradients[:-1], 0.1)
backend.step_optimizer(OptimizerStep([update], torch.tensor(0), torch.tensor(10)))
