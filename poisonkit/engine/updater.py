"""One update of a group of members: sampling, losses, gradients and the optimizer step."""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from poisonkit.engine.backends.base import Backend
from poisonkit.engine.counter_rng import CounterRng
from poisonkit.engine.gradients import compute_losses_and_gradients
from poisonkit.engine.learner import Learner, Step
from poisonkit.engine.networks import Network
from poisonkit.engine.optimizer import AdamState, NetworkUpdate, OptimizerStep
from poisonkit.engine.replay_buffer import ReplayBuffer

Gradients = tuple[dict[str, Tensor], dict[str, list[Tensor]]]  # losses and gradients, by network
StepRunner = Callable[[int, int], None]  # runs the steps from the first number up to the second


@dataclass(frozen=True, eq=False)
class Updater:
    learner: Learner
    backend: Backend
    states: Mapping[str, AdamState]
    replay_buffer: ReplayBuffer
    rng_keys: Tensor
    constants: Mapping[str, Tensor]
    sam_on: Collection[str]
    sam_rho: Tensor
    step_number: Tensor
    total_steps: Tensor

    @torch.enable_grad()
    def compute_gradients(self, phase: int) -> Gradients:
        networks, targets = {}, {}
        for name, state in self.states.items():
            leaves = [weight.detach().requires_grad_() for weight in state.weights]
            networks[name] = Network(leaves, state.spec.copies, state.spec.activation, self.backend, state.operands)
            if state.target:
                targets[name] = networks[name].with_weights(state.target, state.target_operands)
        rng = CounterRng(self.rng_keys, self.step_number)
        batch = self.replay_buffer.sample_batch(rng, self.learner.batch_size)
        step = Step(networks, targets, batch, self.constants, rng, self.step_number, self.total_steps, phase)
        return compute_losses_and_gradients(self.learner.build_losses(step), networks, self.sam_on, self.sam_rho)

    def run_step(self, compute_gradients: Callable[[], Gradients], phase: int) -> None:
        losses, gradients = compute_gradients()
        updates = []
        for name, state in self.states.items():
            polyak = (state.spec.polyak or 0.0) if phase == self.learner.period - 1 else 0.0
            if name in losses or polyak:
                updates.append(NetworkUpdate(state, losses.get(name), gradients.get(name, ()), polyak))
        self.backend.step_optimizer(OptimizerStep(updates, self.step_number, self.total_steps))

    def get_tensors(self) -> dict[str, Tensor]:
        """Every tensor that a checkpoint must hold."""
        tensors = {"step": self.step_number}
        for name, state in self.states.items():
            tensors |= {f"{name}.{key}": tensor for key, tensor in state.get_tensors().items()}
        return tensors

    def load_tensors(self, tensors: Mapping[str, Tensor]) -> None:
        """In place, since compiled code and CUDA graphs hold the tensors' addresses."""
        for name, tensor in self.get_tensors().items():
            tensor.copy_(tensors[name])
        for state in self.states.values():
            for operand, values in self.compute_operand_values(state):
                operand.copy_(values)

    def compute_operand_values(self, state: AdamState) -> Iterator[tuple[Tensor, Tensor]]:
        """Each operand of `state`, with the values that its current weights convert to."""
        converted = self.backend.convert_weights(state.weights) + self.backend.convert_weights(state.target)
        return zip(state.operands + state.target_operands, converted, strict=True)

    def get_counters(self) -> list[Tensor]:
        """The tensors that an update changes and that have no member axis."""
        return [self.step_number, *(state.update_count for state in self.states.values())]

    def select_member(self, index: int) -> Updater:
        """An updater of that member alone. It changes this one's tensors, except for the counters."""
        member = slice(index, index + 1)
        return dataclasses.replace(
            self,
            states={name: state.select_member(index) for name, state in self.states.items()},
            replay_buffer=self.replay_buffer.select_members(member),
            rng_keys=self.rng_keys[member],
            constants={name: values[member] for name, values in self.constants.items()},
            sam_rho=self.sam_rho[member],
            step_number=self.step_number.clone(),
        )

    def copy_to_backend(self, backend: Backend) -> Updater:
        """Return an updater with its own copy of every tensor that an update changes."""
        states = copy.deepcopy(self.states)
        for state in states.values():
            state.operands, state.target_operands = map(backend.convert_weights, (state.weights, state.target))
        return dataclasses.replace(self, backend=backend, states=states, step_number=self.step_number.clone())
