"""An MLP as a differentiable function that runs on the Triton kernels."""

import dataclasses
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from poisonkit.engine.backends.triton.layers import pad_width
from poisonkit.engine.backends.triton.passes import Pass, run_pass
from poisonkit.engine.backends.triton.weight_gradients import get_gradient_offsets

SCALED_GRADIENT_MAGNITUDE = 16.0  # of the largest output gradient of a network: far from both limits of float16


def convert_matrices(weights: Sequence[Tensor], dtype: torch.dtype) -> list[Tensor]:
    """The padded operand of each layer. `weights` alternates matrices and biases."""
    return [
        pad(matrix.detach(), [end for width in matrix.shape[:0:-1] for end in (0, pad_width(width) - width)]).to(dtype)
        for matrix in weights[:-1:2]
    ]


def apply_mlp(inputs: Tensor, weights: Sequence[Tensor], operands: Sequence[Tensor], activation: str) -> Tensor:
    sizes = weights[0].shape[1], *(bias.shape[2] for bias in weights[1::2])
    if inputs.ndim != 3 or inputs.shape[2] != sizes[0] or len(weights[0]) % len(inputs):
        raise ValueError(f"inputs of shape {tuple(inputs.shape)} do not fit weights of {tuple(weights[0].shape)}")
    has_input_gradient = torch.is_grad_enabled() and inputs.requires_grad
    has_weight_gradients = torch.is_grad_enabled() and any(weight.requires_grad for weight in weights)
    description = Pass(sizes, activation, False, has_input_gradient, has_weight_gradients)
    return _MLPFunction.apply(description, operands, inputs, *weights)


def _convert_rows(values: Tensor, dtype: torch.dtype) -> Tensor:
    return pad(values, (0, pad_width(values.shape[2]) - values.shape[2])).to(dtype)


class _MLPFunction(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any, description: Pass, operands: Sequence[Tensor], inputs: Tensor, *weights: Tensor
    ) -> Tensor:
        x = _convert_rows(inputs, operands[0].dtype)
        result, *saved = run_pass(description, [x], operands, weights[1::2])
        context.description = dataclasses.replace(description, is_backward=True)
        context.save_for_backward(*operands, x, *saved)
        return result

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise NotImplementedError("the Triton backend has no second derivatives")
        description, saved = context.description, context.saved_tensors
        layer_count = len(description.sizes) - 1
        operands, layer_inputs = saved[:layer_count], saved[layer_count : 2 * layer_count]
        derivatives = saved[2 * layer_count :] or layer_inputs[1:]
        prepared = _scale_gradient(gradient, operands[0].dtype)
        outputs = run_pass(description, prepared, operands, layer_inputs, derivatives)
        input_gradient = None
        if description.has_input_gradient:
            per_copy = outputs[0].unflatten(0, (len(layer_inputs[0]), -1))
            input_gradient = per_copy.sum(dim=1) if per_copy.shape[1] > 1 else outputs[0]
        if not description.has_weight_gradients:
            return None, None, input_gradient, *[None] * (2 * layer_count)
        return None, None, input_gradient, *_split_gradients(outputs[-1], len(gradient), description.sizes)


def _scale_gradient(gradient: Tensor, dtype: torch.dtype) -> list[Tensor]:
    scales = gradient.abs().amax(dim=(1, 2), keepdim=True).clamp(min=1e-30) / SCALED_GRADIENT_MAGNITUDE
    return [_convert_rows(gradient / scales, dtype), scales]


def _split_gradients(splits: Tensor, network_count: int, sizes: Sequence[int]) -> list[Tensor]:
    flat = splits[0] if len(splits) == 1 else splits.sum(dim=0)
    shapes = [(network_count, rows, outputs) for inputs, outputs in pairwise(sizes) for rows in (inputs, 1)]
    return [
        flat[offset : offset + shape[0] * shape[1] * shape[2]].view(shape)
        for offset, shape in zip(get_gradient_offsets(network_count, sizes), shapes, strict=False)
    ]
