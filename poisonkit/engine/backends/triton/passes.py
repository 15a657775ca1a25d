"""Forward and backward passes of MLPs as one PyTorch operator, which runs independent passes on parallel streams."""

import json
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass
from functools import partial
from itertools import islice

import torch
from torch import Tensor

from poisonkit.engine.backends.triton.layers import Layer, launch_layers
from poisonkit.engine.backends.triton.streams import run_concurrently
from poisonkit.engine.backends.triton.tiling import select_split_count
from poisonkit.engine.backends.triton.weight_gradients import get_gradient_offsets, launch_weight_gradients

Launch = Callable[[], None]


@dataclass(frozen=True)
class Pass:
    sizes: Sequence[int]
    activation: str
    is_backward: bool
    has_input_gradient: bool
    has_weight_gradients: bool

    @property
    def has_backward(self) -> bool:
        return self.has_input_gradient or self.has_weight_gradients


@dataclass(frozen=True)
class Plan:
    outputs: list[Tensor]
    launches: list[Launch]  # they keep every temporary tensor alive

    def launch_kernels(self) -> None:
        for launch in self.launches:
            launch()


def run_pass(description: Pass, *tensor_groups: Sequence[Tensor]) -> list[Tensor]:
    """`tensor_groups` are the arguments of `_plan_forward` or `_plan_backward`."""
    tensors = [tensor for group in tensor_groups for tensor in group]
    return RUN_PASSES(tensors, json.dumps([[asdict(description), list(map(len, tensor_groups))]]))


def _plan_forward(
    description: Pass, inputs: Sequence[Tensor], operands: Sequence[Tensor], biases: Sequence[Tensor]
) -> Plan:
    """The outputs are the result and, if a backward pass follows, the activations and then their derivatives."""
    x, activation = inputs[0].contiguous(), description.activation
    shape = len(operands[0]), x.shape[1]
    layers = []
    for weight, bias in zip(operands[:-1], biases, strict=False):
        allocate = partial(x.new_empty, *shape, weight.shape[2])
        derivative = allocate() if description.has_backward and activation != "relu" else None
        layers.append(Layer.from_tensors(weight, bias, derivative, allocate(), activation))
    result = x.new_empty(*shape, description.sizes[-1], dtype=torch.float32)
    saved = [layer.output for layer in layers] + [layer.derivative for layer in layers if layer.has_derivative]
    layers.append(Layer.from_tensors(operands[-1], biases[-1], None, result, "none"))
    outputs = [result, *saved] if description.has_backward else [result]
    return Plan(outputs, [partial(launch_layers, x, layers, None)])


def _plan_backward(
    description: Pass,
    gradient: Sequence[Tensor],
    operands: Sequence[Tensor],
    layer_inputs: Sequence[Tensor],
    derivatives: Sequence[Tensor],
) -> Plan:
    """The outputs are the input gradient, and the weight gradients as (splits, flat length), where they are required.

    `gradient` is the output gradient's operand, and the factor for each network by which it was divided.
    """
    sizes, scaled, scales = description.sizes, *(tensor.contiguous() for tensor in gradient)
    shape = network_count, row_count = scaled.shape[:2]
    layers, outputs = [], []
    for weight, derivative in zip(operands[:0:-1], derivatives[::-1], strict=True):
        output = derivative.new_empty(derivative.shape)
        layers.append(Layer.from_tensors(weight.mT, None, derivative, output, description.activation))
    deltas = [layer.output for layer in layers[::-1]]
    if description.has_input_gradient:
        outputs.append(scaled.new_empty(*shape, sizes[0], dtype=torch.float32))
        layers.append(Layer.from_tensors(operands[0].mT, None, None, outputs[0], "none"))
    launches: list[Launch] = [partial(launch_layers, scaled, layers, scales)] if layers else []
    if description.has_weight_gradients:
        split_count = select_split_count(network_count, row_count)
        outputs.append(scales.new_empty(split_count, get_gradient_offsets(network_count, sizes)[-1]))
        inputs = [tensor.contiguous() for tensor in layer_inputs]
        launches.append(partial(launch_weight_gradients, inputs, [*deltas, scaled], scales, sizes, outputs[-1]))
    return Plan(outputs, launches)


def _plan_passes(tensors: Sequence[Tensor], descriptions: str) -> Iterator[Plan]:
    remaining = iter(tensors)
    for fields, group_lengths in json.loads(descriptions):
        description, groups = Pass(**fields), [list(islice(remaining, length)) for length in group_lengths]
        yield _plan_backward(description, *groups) if description.is_backward else _plan_forward(description, *groups)


def _run_passes(tensors: Sequence[Tensor], descriptions: str) -> list[Tensor]:
    # The caching allocator tracks one stream, so all tensors are allocated before the fork and freed after the join.
    plans = list(_plan_passes(tensors, descriptions))
    run_concurrently([plan.launch_kernels for plan in plans], tensors[0].device)
    return [output for plan in plans for output in plan.outputs]


def _allocate_outputs(tensors: Sequence[Tensor], descriptions: str) -> list[Tensor]:
    return [output for plan in _plan_passes(tensors, descriptions) for output in plan.outputs]


# `torch.library.custom_op` would import Dynamo at the first call, which takes seconds.
torch.library.define("poisonkit::run_passes", "(Tensor[] tensors, str descriptions) -> Tensor[]")
torch.library.impl("poisonkit::run_passes", ("cpu", "cuda"), _run_passes)
torch.library.register_fake("poisonkit::run_passes", _allocate_outputs)
RUN_PASSES = torch.ops.poisonkit.run_passes.default
