"""What all victims share: their common settings, and the scaled view of a batch."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Annotated, Any, ClassVar, Generic, NamedTuple, TypeVar

import msgspec
import torch
from torch import Tensor

from poisonkit.agents.pickling import reduce_agent
from poisonkit.engine.counter_rng import CounterRng
from poisonkit.engine.execution import Execution
from poisonkit.engine.learner import Loss, Step
from poisonkit.engine.networks import Network, NetworkSpec
from poisonkit.settings import Count, Fraction, Positive, Settings

Layers = Annotated[tuple[Count, ...], msgspec.Meta(min_length=1)]
Networks = Mapping[str, Network]


class AgentConfig(Settings, frozen=True):
    batch_size: Count = 256
    hidden: Layers = (256, 256)
    actor_lr: Positive = 3e-4
    normalise_states: bool = True


class ActorCriticConfig(AgentConfig, frozen=True):
    """The critics learn from `(reward + reward_offset) * reward_scale`.

    `normalise_rewards` also multiplies that by 1000 / (largest - smallest episode return) of the member's own data.
    """

    critic_lr: Positive = 3e-4
    critics: Count = 2
    gamma: Fraction = 0.99
    polyak: Fraction = 0.005
    reward_scale: Positive = 1.0
    reward_offset: float = 0.0
    normalise_rewards: bool = False


class Batch(NamedTuple):
    """States are normalised and actions are scaled from their bounds to [-1, 1]. Discrete actions are one-hot."""

    s: Tensor
    a: Tensor
    r: Tensor
    next_s: Tensor
    not_terminal: Tensor  # 0 after a terminal; a time-out is not one
    # For an agent with `reads_next_actions`: the action logged in `next_s`, and 0 where there is none, else 1.
    next_a: Tensor | None = None
    has_next_a: Tensor | None = None


ConfigT = TypeVar("ConfigT", bound=AgentConfig)
ActorCriticConfigT = TypeVar("ActorCriticConfigT", bound=ActorCriticConfig)


@dataclass(frozen=True)
class Agent(ABC, Generic[ConfigT]):
    config: ConfigT
    observation_size: int
    action_size: int
    env: str | None = None
    category_count: int | None = None  # of discrete actions, for which `action_size` is 1

    name: ClassVar[str]
    config_type: ClassVar[type[Any]]
    period: ClassVar[int] = 1
    sam_networks: ClassVar[tuple[str, ...]] = ()
    # By loss, the other networks that it deliberately sends gradients to, as a VAE's decoder does to its encoder.
    # Such a network needs no loss of its own.
    shared_gradients: ClassVar[Mapping[str, tuple[str, ...]]] = {}
    acting_networks: ClassVar[tuple[str, ...]] = ("actor",)  # those that `act` reads
    member_settings: ClassVar[tuple[str, ...]] = ()  # may differ within a population: read them from `step.constants`
    normalisation_fields: ClassVar[tuple[str, ...]] = ("observations",)
    is_discrete: ClassVar[bool] = False  # the kind of actions that it takes
    needs_rewards: ClassVar[bool] = True
    reads_next_actions: ClassVar[bool] = False
    has_q_function: ClassVar[bool] = False  # whether `compute_q_values` applies to its "q" network
    cost: ClassVar[float] = 1.0  # of one update at the default settings, roughly, in IQL updates

    def __reduce__(self) -> tuple[Any, ...]:
        return reduce_agent(self)

    @property
    def batch_size(self) -> int:
        return self.config.batch_size

    @property
    def encoded_action_size(self) -> int:
        """The width of `batch.a`."""
        return self.category_count or self.action_size

    @property
    def relative_memory(self) -> float:
        """The activations of one update at these settings, roughly, in those of IQL at its defaults."""
        return self.cost * self.count_activations() / replace(self, config=self.config_type()).count_activations()

    def count_activations(self) -> int:
        """Up to a factor that no setting changes."""
        return self.batch_size * sum(spec.copies * sum(spec.sizes[1:-1]) for spec in self.networks().values())

    def resolve_execution(self, requested: Execution, device_type: str, steps: int, members: int) -> Execution:
        return requested.resolve_defaults(device_type, steps * self.cost, members)

    @abstractmethod
    def networks(self) -> dict[str, NetworkSpec]: ...

    @abstractmethod
    def objectives(self, batch: Batch, step: Step) -> dict[str, Loss]: ...

    def select_actions(self, networks: Networks, s: Tensor, rng: CounterRng) -> Tensor:
        """The action that is evaluated, in [-1, 1]; or the index of a discrete one, as (members, rows, 1)."""
        if self.is_discrete:
            return networks["actor"](s).argmax(dim=-1, keepdim=True)
        return networks["actor"](s)[..., : self.action_size].tanh()

    def compute_q_values(self, q: Network, s: Tensor, a: Tensor) -> Tensor:
        """(members, critics, rows)."""
        if self.is_discrete:
            return (compute_action_values(q, s) * a.unsqueeze(1)).sum(dim=-1)
        return compute_q_values(q, s, a)

    def encode_actions(self, actions: Tensor, scaling: Mapping[str, Tensor]) -> Tensor:
        """From the data's units to those of `batch.a`."""
        if self.is_discrete:
            return (actions == torch.arange(self.encoded_action_size, device=actions.device)).float()
        return (actions - scaling["action_centre"]) / scaling["action_scale"]

    def build_losses(self, step: Step) -> dict[str, Loss]:
        rows, scaling = step.batch, step.constants
        batch = Batch(
            scale_states(rows["observations"], scaling),
            self.encode_actions(rows["actions"], scaling),
            rows["rewards"] * scaling["reward_factor"] if "reward_factor" in scaling else rows["rewards"],
            scale_states(rows["next_observations"], scaling),
            1 - rows["terminals"],
        )
        if self.reads_next_actions:
            next_a = self.encode_actions(rows["next_actions"], scaling)
            batch = batch._replace(next_a=next_a, has_next_a=rows["has_next_actions"])
        losses = self.objectives(batch, step)
        recipients = [other for name in losses for other in self.shared_gradients.get(name, ()) if other not in losses]
        return losses | dict.fromkeys(recipients, compute_zero_loss)

    def build_actor_spec(self, outputs: int, **options: Any) -> NetworkSpec:
        return NetworkSpec((self.observation_size, *self.config.hidden, outputs), self.config.actor_lr, **options)


class ActorCritic(Agent[ActorCriticConfigT]):
    has_q_function = True

    def build_critic_spec(self, **options: Any) -> NetworkSpec:
        config = self.config
        sizes = (self.observation_size + self.action_size, *config.hidden, 1)
        if self.is_discrete:
            sizes = (self.observation_size, *config.hidden, self.encoded_action_size)
        return NetworkSpec(sizes, config.critic_lr, config.critics, polyak=config.polyak, **options)

    def build_bellman_loss(self, batch: Batch, target: Tensor) -> Loss:
        return lambda q: (self.compute_q_values(q, batch.s, batch.a) - target.unsqueeze(1)).square().mean(dim=(1, 2))

    def compute_backup(self, batch: Batch, next_value: Tensor) -> Tensor:
        return batch.r * self.config.reward_scale + self.config.gamma * batch.not_terminal * next_value


def scale_states(states: Tensor, scaling: Mapping[str, Tensor]) -> Tensor:
    return (states - scaling["state_mean"]) / scaling["state_scale"]


def compute_action_values(q: Network, s: Tensor) -> Tensor:
    """(members, critics, rows, actions), for discrete actions."""
    return q(s).unflatten(0, (-1, q.copies))


def compute_q_values(q: Network, s: Tensor, a: Tensor) -> Tensor:
    """(members, critics, rows)."""
    return q.compute_scores(torch.cat([s, a], dim=-1))


def compute_zero_loss(network: Network) -> Tensor:
    """Makes the engine update a network with the gradients that other losses send to it."""
    return network.weights[0].new_zeros(len(network.weights[0]) // network.copies)
