"""Adam, cosine decay, weight limits, target updates and operand refresh for all networks, in one launch."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from poisonkit.engine import optimizer
from poisonkit.engine.optimizer import NetworkUpdate, OptimizerStep

BLOCK_SIZE = 1024
WARP_COUNT = 4
BETA1, BETA2, EPSILON = map(tl.constexpr, (optimizer.BETA1, optimizer.BETA2, optimizer.EPSILON))
LOG_BETA1, LOG_BETA2 = (tl.constexpr(math.log(beta)) for beta in (optimizer.BETA1, optimizer.BETA2))
QUARTER_TURN = tl.constexpr(math.pi / 2)


class Parameter(NamedTuple):
    """One contiguous tensor of a network. The fields after `polyak` are `tl.constexpr`, and flag the tensors in use."""

    weight: Tensor
    gradient: Tensor
    first_moment: Tensor
    second_moment: Tensor
    target: Tensor
    operand: Tensor
    target_operand: Tensor
    update_count: Tensor
    learning_rate: float
    polyak: float
    has_gradient: Any
    has_target: Any
    has_operand: Any
    cosine_decay: Any
    has_limits: Any
    low: Any
    high: Any
    size: Any
    rows: Any
    columns: Any
    padded_rows: Any
    padded_columns: Any
    first_program: Any
    end_program: Any


@triton.jit
def store_operand(operand: tl.tensor, parameter: Parameter, offsets: tl.tensor, values: tl.tensor) -> None:
    row_padding = offsets // parameter.columns * (parameter.padded_columns - parameter.columns)
    matrix = offsets // (parameter.rows * parameter.columns)
    matrix_padding = matrix * ((parameter.padded_rows - parameter.rows) * parameter.padded_columns)
    tl.store(operand + offsets + row_padding + matrix_padding, values, offsets < parameter.size)


@triton.jit
def update_block(parameter: Parameter, step_number: tl.tensor, total_steps: tl.tensor, BLOCK: tl.constexpr) -> None:
    offsets = (tl.program_id(0) - parameter.first_program) * BLOCK + tl.arange(0, BLOCK)
    mask = offsets < parameter.size
    values = tl.load(parameter.weight + offsets, mask, 0.0)
    if parameter.has_target:
        target = tl.load(parameter.target + offsets, mask, 0.0)
    if parameter.has_gradient:
        gradient = tl.load(parameter.gradient + offsets, mask, 0.0)
        mean = BETA1 * tl.load(parameter.first_moment + offsets, mask, 0.0) + (1 - BETA1) * gradient
        square = BETA2 * tl.load(parameter.second_moment + offsets, mask, 0.0) + (1 - BETA2) * gradient * gradient
        count = tl.load(parameter.update_count) + 1
        step_size = parameter.learning_rate / (1 - tl.exp(count * LOG_BETA1))
        if parameter.cosine_decay:
            cosine = tl.cos(tl.load(step_number).to(tl.float32) / tl.load(total_steps).to(tl.float32) * QUARTER_TURN)
            step_size *= cosine * cosine
        values -= step_size * mean / (tl.sqrt(square) * tl.rsqrt(1 - tl.exp(count * LOG_BETA2)) + EPSILON)
        if parameter.has_limits:
            values = tl.clamp(values, parameter.low, parameter.high, propagate_nan=tl.PropagateNan.ALL)
        tl.store(parameter.first_moment + offsets, mean, mask)
        tl.store(parameter.second_moment + offsets, square, mask)
        tl.store(parameter.weight + offsets, values, mask)
        if parameter.has_operand:
            store_operand(parameter.operand, parameter, offsets, values)
    if parameter.has_target:
        target += parameter.polyak * (values - target)
        tl.store(parameter.target + offsets, target, mask)
        if parameter.has_operand:
            store_operand(parameter.target_operand, parameter, offsets, target)


@triton.jit
def adam_kernel(parameters: tl.tuple, step_number: tl.tensor, total_steps: tl.tensor, BLOCK: tl.constexpr) -> None:
    for index in tl.static_range(len(parameters)):
        if (tl.program_id(0) >= parameters[index].first_program) & (tl.program_id(0) < parameters[index].end_program):
            update_block(parameters[index], step_number, total_steps, BLOCK)


@triton.jit
def counter_kernel(
    update_counts: tl.tuple, loss_sums: tl.tuple, losses: tl.tuple, step_number: tl.tensor, member_count: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Apart from `adam_kernel`, all of whose programs must read the counters before they change."""
    members = tl.arange(0, BLOCK)
    mask = members < member_count
    for index in tl.static_range(len(losses)):
        total = tl.load(loss_sums[index] + members, mask) + tl.load(losses[index] + members, mask)
        tl.store(loss_sums[index] + members, total, mask)
        tl.store(update_counts[index], tl.load(update_counts[index]) + 1)
    tl.store(step_number, tl.load(step_number) + 1)


def launch_optimizer_step(step: OptimizerStep) -> None:
    parameters: list[Parameter] = []
    program_count = 0
    for update in step.updates:
        for *arguments, constants in _describe_parameters(update):
            first_program, program_count = program_count, program_count + triton.cdiv(arguments[0].numel(), BLOCK_SIZE)
            parameters.append(Parameter(*arguments, *map(tl.constexpr, (*constants, first_program, program_count))))
    update_counts, loss_sums, losses = zip(
        *(
            (update.state.update_count, update.state.loss_sum, update.loss.contiguous())
            for update in step.updates
            if update.loss is not None
        ),
        strict=True,
    )
    member_count = len(losses[0])
    with torch.cuda.device_of(step.number):
        adam_kernel[program_count,](tuple(parameters), step.number, step.total, BLOCK_SIZE, num_warps=WARP_COUNT)
        counter_kernel[1,](
            update_counts, loss_sums, losses, step.number, member_count, triton.next_power_of_2(member_count),
            num_warps=1,
        )  # fmt: skip


def _describe_parameters(update: NetworkUpdate) -> Iterator[tuple[Any, ...]]:
    state, spec = update.state, update.state.spec
    for index, weight in enumerate(state.weights):
        has_operand = index % 2 == 0 and bool(state.operands)
        operand = state.operands[index // 2] if has_operand else weight
        flags = bool(update.gradients), bool(update.polyak), has_operand, spec.cosine_decay, bool(spec.limits)
        yield (
            weight,
            update.gradients[index].contiguous() if update.gradients else weight,
            state.first_moments[index],
            state.second_moments[index],
            state.target[index] if update.polyak else weight,
            operand,
            state.target_operands[index // 2] if has_operand and update.polyak else weight,
            state.update_count,
            float(spec.learning_rate),
            float(update.polyak),
            (*flags, *map(float, spec.limits or (0, 0)), weight.numel(), *weight.shape[1:], *operand.shape[1:]),
        )
