"""The weight and bias gradients of all layers of an MLP, in one launch."""

from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from poisonkit.engine.backends.triton.tiling import select_weight_gradient_tiling


class LayerGradient(NamedTuple):
    """The fields that are not tensors are `tl.constexpr`."""

    inputs: Tensor  # (networks / copies, rows, padded_inputs)
    deltas: Tensor  # (networks, rows, padded_outputs): the scaled gradient of the layer's product
    copies: Any
    input_width: Any
    output_width: Any
    padded_inputs: Any
    padded_outputs: Any
    block_m: Any
    block_n: Any
    first_program: Any
    end_program: Any
    weight_offset: Any  # in the flat buffer of gradients
    bias_offset: Any


def get_gradient_offsets(network_count: int, sizes: Sequence[int]) -> list[int]:
    """Where each weight's and bias's gradient starts in the flat buffer, then the buffer's length."""
    lengths = (network_count * rows * outputs for inputs, outputs in pairwise(sizes) for rows in (inputs, 1))
    return [0, *accumulate(triton.cdiv(length, 16) * 16 for length in lengths)]


@triton.jit
def compute_gradient_tile(
    layer: LayerGradient, output: tl.tensor, scale: tl.tensor, network: tl.tensor, row_count: tl.tensor,
    SPLIT_ROWS: tl.constexpr, BLOCK_K: tl.constexpr,
) -> None:  # fmt: skip
    column_block_count: tl.constexpr = layer.padded_outputs // layer.block_n
    program = tl.program_id(0) - layer.first_program
    first_input = program // column_block_count * layer.block_m
    columns = program % column_block_count * layer.block_n + tl.arange(0, layer.block_n)
    first_row = tl.program_id(2) * SPLIT_ROWS
    remaining = row_count - first_row
    rows = tl.arange(0, BLOCK_K)[:, None]
    deltas = layer.deltas + (network * row_count + first_row) * layer.padded_outputs
    deltas += rows * layer.padded_outputs + columns[None, :]
    # One extra row of programs multiplies by ones in place of the inputs, which gives the bias gradient.
    if first_input >= layer.padded_inputs:
        ones = tl.full((16, BLOCK_K), 1, layer.deltas.dtype.element_ty)  # type: ignore[attr-defined]
        sums = tl.zeros((16, columns.shape[0]), tl.float32)
        for start in range(0, SPLIT_ROWS, BLOCK_K):
            sums = tl.dot(ones, tl.load(deltas + start * layer.padded_outputs, rows < remaining - start, 0.0), sums)
        bias = output + layer.bias_offset + network * layer.output_width + columns[None, :]
        is_first = tl.arange(0, 16)[:, None] == 0
        bias, mask = tl.broadcast(bias, is_first & (columns[None, :] < layer.output_width))
        tl.store(bias, sums * scale, mask)
    else:
        indices = first_input + tl.arange(0, layer.block_m)
        inputs = layer.inputs + (network // layer.copies * row_count + first_row) * layer.padded_inputs
        inputs += rows * layer.padded_inputs + indices[None, :]
        total = tl.zeros((indices.shape[0], columns.shape[0]), tl.float32)
        for start in range(0, SPLIT_ROWS, BLOCK_K):
            x = tl.load(inputs + start * layer.padded_inputs, rows < remaining - start, 0.0)
            delta = tl.load(deltas + start * layer.padded_outputs, rows < remaining - start, 0.0)
            total = tl.dot(tl.trans(x), delta, total)
        weight = output + layer.weight_offset + network * (layer.input_width * layer.output_width)
        is_inside = (indices[:, None] < layer.input_width) & (columns[None, :] < layer.output_width)
        tl.store(weight + indices[:, None] * layer.output_width + columns[None, :], total * scale, is_inside)


@triton.jit
def weight_gradient_kernel(
    layers: tl.tuple, output: tl.tensor, scales: tl.tensor, output_length: tl.tensor, row_count: tl.tensor,
    SPLIT_ROWS: tl.constexpr, BLOCK_K: tl.constexpr,
) -> None:  # fmt: skip
    network = tl.program_id(1).to(tl.int64)
    output += tl.program_id(2).to(tl.int64) * output_length
    scale = tl.load(scales + network)
    for index in tl.static_range(len(layers)):
        if (tl.program_id(0) >= layers[index].first_program) & (tl.program_id(0) < layers[index].end_program):
            compute_gradient_tile(layers[index], output, scale, network, row_count, SPLIT_ROWS, BLOCK_K)


def launch_weight_gradients(
    inputs: Sequence[Tensor], deltas: Sequence[Tensor], scales: Tensor, sizes: Sequence[int], output: Tensor
) -> None:
    """Write to each row of `output` (splits, flat length) the gradients from one slice of the batch's rows."""
    network_count, row_count = deltas[0].shape[:2]
    tiling = select_weight_gradient_tiling(len(output) * network_count * max(a * b for a, b in pairwise(sizes)))
    offsets, layers, program_count = get_gradient_offsets(network_count, sizes), [], 0
    for index, (x, delta) in enumerate(zip(inputs, deltas, strict=True)):
        padded = x.shape[2], delta.shape[2]
        blocks = min(tiling.block_m, padded[0]), min(tiling.block_n, padded[1])
        first_program = program_count
        program_count += (padded[0] // blocks[0] + 1) * (padded[1] // blocks[1])
        constants = network_count // len(x), *sizes[index : index + 2], *padded, *blocks, first_program, program_count
        layers.append(LayerGradient(x, delta, *map(tl.constexpr, (*constants, *offsets[2 * index : 2 * index + 2]))))
    rows_per_split = triton.cdiv(row_count, len(output) * tiling.block_k) * tiling.block_k
    tiling.launch_kernel(
        weight_gradient_kernel[program_count, network_count, len(output)],
        tuple(layers),
        output,
        scales,
        output.shape[1],
        row_count,
        rows_per_split,
        tiling.block_k,
    )
