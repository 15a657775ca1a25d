"""Checks what the engine assumes about an agent's losses. A violation would otherwise train wrongly, with no error."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from poisonkit.agents.agent import Agent, compute_zero_loss
from poisonkit.engine.execution import Execution
from poisonkit.engine.learner import Loss, Member, Step
from poisonkit.engine.networks import Network, NetworkSpec
from poisonkit.engine.population import Population
from poisonkit.engine.replay_buffer import TrainingData
from poisonkit.registry import ContractError
from poisonkit.rng import Stream

SAMPLE_ROW_COUNT = 256
VALUE_READING_METHODS = ("item", "tolist", "numpy", "__array__", "__bool__", "__float__", "__int__", "__index__")


def validate_losses(agent: Agent[Any], member: Member) -> None:
    """Run one update of each phase on the CPU, on a sample of `member`'s rows."""
    network_names = agent.networks().keys()
    if missing := {*agent.sam_networks, *agent.acting_networks} - network_names:
        raise ContractError(
            f"networks() of {agent.name} lacks {min(missing)!r}; expected every name in sam_networks and "
            "acting_networks."
        )
    indices = np.flatnonzero(member.rows.usable)[:SAMPLE_ROW_COUNT]
    sample = TrainingData(
        {name: column[indices] for name, column in member.rows.columns.items()}, member.rows.usable[indices]
    )
    Population(
        _ValidatingLearner(agent, agent.batch_size, agent.period),
        [dataclasses.replace(member, rows=sample)],
        steps=agent.period,
        stream=Stream.VICTIM,
        device=torch.device("cpu"),
        execution=Execution(precision="float32", compile=False),
    ).train()


@dataclass(frozen=True)
class _ValidatingLearner:
    agent: Agent[Any]
    batch_size: int
    period: int

    def networks(self) -> dict[str, NetworkSpec]:
        return self.agent.networks()

    def build_losses(self, step: Step) -> dict[str, Loss]:
        with _ValueReadGuard(self.agent.name):
            losses = self.agent.build_losses(step)
        for name, loss in losses.items():
            if name not in step.networks:
                raise ContractError(f"objectives() of {self.agent.name} returns {name!r}, which networks() lacks.")
            if loss is not compute_zero_loss:
                _validate_loss(self.agent, name, loss, step.networks)
        return losses


class _ValueReadGuard(TorchFunctionMode):
    """A compiled graph or a CUDA graph would keep the value that Python read at the first update."""

    def __init__(self, algo: str) -> None:
        super().__init__()
        self._algo = algo

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function.__name__ in VALUE_READING_METHODS:
            raise ContractError(
                f"objectives() of {self._algo} reads a tensor's value in Python, by {function.__name__}. "
                "Use tensor operations such as torch.where."
            )
        return function(*args, **kwargs or {})


def _validate_loss(agent: Agent[Any], name: str, loss: Loss, networks: Mapping[str, Network]) -> None:
    subject = f"The {name!r} loss of {agent.name}"
    with _ValueReadGuard(agent.name):
        value = loss(networks[name])
    if value.shape != (1,):
        raise ContractError(f"{subject} has shape {tuple(value.shape)} for 1 member; expected one value per member.")
    if not _has_gradient(value, networks[name]):
        raise ContractError(f"{subject} has no gradient with respect to the {name!r} network.")
    for other_name, other_network in networks.items():
        if other_name == name or not _has_gradient(value, other_network):
            continue
        if other_name not in agent.shared_gradients.get(name, ()):
            raise ContractError(
                f"{subject} sends gradients to the {other_name!r} network. Call that network through .frozen(), or "
                f"declare shared_gradients = {{{name!r}: ({other_name!r},)}}."
            )
        if other_name in agent.sam_networks:
            raise ContractError(
                f"{subject} sends gradients to {other_name!r}, which is in sam_networks: SAM drops them."
            )
    if name in agent.sam_networks:
        copy = networks[name].with_weights([weight.detach().requires_grad_() for weight in networks[name].weights])
        if _has_gradient(loss(copy), networks[name]):
            raise ContractError(
                f"{subject} reads step.networks[{name!r}] in place of its argument, so SAM cannot evaluate it at "
                f"perturbed weights. Use the argument, or remove {name!r} from sam_networks."
            )


def _has_gradient(value: Tensor, network: Network) -> bool:
    """By the autograd graph, so that a term whose weight is 0 during a warm-up counts too."""
    if not value.requires_grad:
        return False
    gradients = torch.autograd.grad(value.sum(), list(network.weights), retain_graph=True, allow_unused=True)
    return any(gradient is not None for gradient in gradients)
