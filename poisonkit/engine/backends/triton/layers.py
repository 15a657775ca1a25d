"""One layer of an MLP as one kernel. The backward pass is the same computation with transposed weights.

Matrix operands are zero-padded to `pad_width`, so only rows and unpadded float32 tensors need masks. Nothing is
clamped: an operand that overflows makes the network's output NaN.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from poisonkit.engine.backends.triton.tiling import MAX_BLOCK_SIZE, select_layer_tiling


class Layer(NamedTuple):
    """One product and its epilogue. The fields that are not tensors are `tl.constexpr`.

    Triton takes no None or string in a nested tuple, so an unused tensor is any other tensor, with a flag that says so.
    """

    weight: Tensor  # (networks, padded inputs, padded outputs), with any strides
    bias: Tensor
    derivative: Tensor  # of the activation; for ReLU, the activations themselves
    output: Tensor
    has_bias: Any  # in a forward pass
    has_derivative: Any
    network_stride: Any
    inner_stride: Any
    column_stride: Any
    bias_stride: Any
    bias_width: Any
    input_width: Any
    padded_width: Any
    output_width: Any
    is_result: Any  # the float32 result of a pass, which has no activation
    is_relu: Any  # else SiLU

    @classmethod
    def from_tensors(
        cls, weight: Tensor, bias: Tensor | None, derivative: Tensor | None, output: Tensor, activation: str
    ) -> "Layer":
        flags = [tensor is not None for tensor in (bias, derivative)]
        bias, derivative = (weight if tensor is None else tensor for tensor in (bias, derivative))
        layout = *weight.stride(), bias.stride(0), bias.shape[2], *weight.shape[1:], output.shape[2]
        constants = *flags, *layout, activation == "none", activation == "relu"
        return cls(weight, bias, derivative, output, *map(tl.constexpr, constants))


def pad_width(width: int) -> int:
    """A multiple of every tile size that is used at that width."""
    if width <= MAX_BLOCK_SIZE:
        return max(16, triton.next_power_of_2(width))
    return triton.cdiv(width, MAX_BLOCK_SIZE) * MAX_BLOCK_SIZE


@triton.jit
def apply_activation(tile: tl.tensor, layer: Layer, offsets: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """In a backward pass, multiply by the activation's derivative."""
    if not layer.has_bias:
        derivative = tl.load(layer.derivative + offsets, mask, 0.0)
        tile = tl.where(derivative > 0, tile, 0.0) if layer.is_relu else tile * derivative
    elif layer.is_relu:
        tile = tl.maximum(tile, 0.0, propagate_nan=tl.PropagateNan.ALL)
    else:
        sigmoid = tl.sigmoid(tile)
        tile *= sigmoid
        if layer.has_derivative:
            tl.store(layer.derivative + offsets, sigmoid + tile * (1 - sigmoid), mask)
    return tile


@triton.jit
def layer_kernel(
    inputs: tl.tensor, layer: Layer, scales: tl.tensor, row_count: tl.tensor,
    COPIES: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
) -> None:  # fmt: skip
    column_block_count: tl.constexpr = layer.padded_width // BLOCK_N
    first_row, network = tl.program_id(0) // column_block_count * BLOCK_M, tl.program_id(1).to(tl.int64)
    rows = tl.arange(0, BLOCK_M)[:, None]
    columns = tl.program_id(0) % column_block_count * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
    mask = rows < row_count - first_row
    inputs += (network // COPIES * row_count + first_row) * layer.input_width + rows * layer.input_width
    weight = layer.weight + network * layer.network_stride + columns * layer.column_stride
    tile = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for start in range(0, layer.input_width, BLOCK_K):
        inner = start + tl.arange(0, BLOCK_K)
        x = tl.load(inputs + inner[None, :], mask, 0.0)
        tile = tl.dot(x, tl.load(weight + inner[:, None] * layer.inner_stride), tile)
    if layer.has_bias:
        tile += tl.load(layer.bias + network * layer.bias_stride + columns, columns < layer.bias_width, 0.0)
    offsets = (network * row_count + first_row + rows) * layer.output_width + columns
    if layer.is_result:
        if scales is not None:
            tile *= tl.load(scales + network)
        # An infinite output must not vanish in a minimum or a tanh.
        tile = tl.where(tl.abs(tile) < float("inf"), tile, float("nan"))
        tl.store(layer.output + offsets, tile, mask & (columns < layer.output_width))
    else:
        tl.store(layer.output + offsets, apply_activation(tile, layer, offsets, mask), mask)


def launch_layers(inputs: Tensor, layers: Sequence[Layer], scales: Tensor | None) -> None:
    """Apply `layers` in turn. `scales` has one factor for each network's result."""
    network_count, row_count = len(layers[0].weight), inputs.shape[1]
    for layer in layers:
        input_width, padded_width = layer.weight.shape[1:]
        tiling = select_layer_tiling(network_count * row_count * padded_width)
        block_n, block_k = min(tiling.block_n, padded_width), min(tiling.block_k, input_width)
        grid = triton.cdiv(row_count, tiling.block_m) * (padded_width // block_n), network_count
        constants = network_count // len(inputs), tiling.block_m, block_n, block_k
        tiling.launch_kernel(layer_kernel[grid], inputs, layer, scales, row_count, *constants)
        inputs = layer.output
