"""BC, IQL, CQL and BCQ for discrete actions. `batch.a` is one-hot, and a network has one output for each action."""

import math
from abc import abstractmethod
from typing import TypeVar

import torch
from torch import Tensor

from poisonkit.agents.agent import (
    ActorCritic,
    ActorCriticConfig,
    Agent,
    AgentConfig,
    Batch,
    Networks,
    compute_action_values,
)
from poisonkit.agents.iql import IQL, IQLConfig
from poisonkit.agents.riql import compute_huber_loss
from poisonkit.engine.counter_rng import CounterRng
from poisonkit.engine.learner import Loss, Step
from poisonkit.engine.networks import Network, NetworkSpec
from poisonkit.settings import Count, Fraction, NonNegative


class DiscreteBCConfig(AgentConfig, frozen=True):
    """L_actor = -log pi(a | s) + logit_penalty mean(logits^2)."""

    logit_penalty: NonNegative = 0.01


class DiscreteBC(Agent[DiscreteBCConfig]):
    name = "bc"
    config_type = DiscreteBCConfig
    is_discrete = True
    needs_rewards = False
    cost = 0.25

    def networks(self) -> dict[str, NetworkSpec]:
        return {"actor": self.build_actor_spec(self.encoded_action_size)}

    def objectives(self, batch: Batch, step: Step) -> dict[str, Loss]:
        return {"actor": build_cloning_loss(batch, self.config.logit_penalty)}


class DiscreteIQL(IQL[IQLConfig]):
    """The actor's error is the cross-entropy."""

    is_discrete = True

    def compute_imitation_error(self, output: Tensor, a: Tensor) -> Tensor:
        return compute_cross_entropy(output, a)


class DoubleDQNConfig(ActorCriticConfig, frozen=True):
    """L_Q = huber(r + gamma min_k Qtarget_k(s', pi(s')) - Q(s, a)), where pi is greedy in the mean of the critics.

    The defaults are those of discrete BCQ's authors for vector observations.
    """

    batch_size: Count = 64
    critics: Count = 1


DoubleDQNConfigT = TypeVar("DoubleDQNConfigT", bound=DoubleDQNConfig)


class DoubleDQN(ActorCritic[DoubleDQNConfigT]):
    is_discrete = True

    @abstractmethod
    def rank_actions(self, networks: Networks, s: Tensor) -> Tensor:
        """(members, rows, actions). The policy takes the highest."""

    def select_actions(self, networks: Networks, s: Tensor, rng: CounterRng) -> Tensor:
        return self.rank_actions(networks, s).argmax(dim=-1, keepdim=True)

    def build_q_loss(self, batch: Batch, step: Step, penalty: float) -> Loss:
        with torch.no_grad():
            next_a = self.encode_actions(self.select_actions(step.networks, batch.next_s, step.rng), step.constants)
            next_q = self.compute_q_values(step.targets["q"], batch.next_s, next_a).amin(dim=1)
            backup = self.compute_backup(batch, next_q).unsqueeze(1)

        def compute_q_loss(q: Network) -> Tensor:
            values = compute_action_values(q, batch.s)
            logged = (values * batch.a.unsqueeze(1)).sum(dim=-1)
            gap = values.logsumexp(dim=-1) - logged
            return (compute_huber_loss(logged - backup, 1.0, 1.0) + penalty * gap).mean(dim=(1, 2))

        return compute_q_loss


class DiscreteCQLConfig(DoubleDQNConfig, frozen=True):
    """Kumar et al. (2020): L_Q also has penalty (logsumexp_b Q(s, b) - Q(s, a))."""

    penalty: NonNegative = 1.0


class DiscreteCQL(DoubleDQN[DiscreteCQLConfig]):
    name = "cql"
    config_type = DiscreteCQLConfig
    acting_networks = ("q",)
    cost = 0.2

    def networks(self) -> dict[str, NetworkSpec]:
        return {"q": self.build_critic_spec()}

    def rank_actions(self, networks: Networks, s: Tensor) -> Tensor:
        return compute_action_values(networks["q"], s).mean(dim=1)

    def objectives(self, batch: Batch, step: Step) -> dict[str, Loss]:
        return {"q": self.build_q_loss(batch, step, self.config.penalty)}


class DiscreteBCQConfig(DoubleDQNConfig, frozen=True):
    """Fujimoto et al. (2019). The actor is BC's, and pi takes only actions with p / max p of at least `threshold`."""

    threshold: Fraction = 0.3
    logit_penalty: NonNegative = 0.01


class DiscreteBCQ(DoubleDQN[DiscreteBCQConfig]):
    name = "bcq"
    config_type = DiscreteBCQConfig
    acting_networks = ("actor", "q")
    cost = 0.3

    def networks(self) -> dict[str, NetworkSpec]:
        return {"q": self.build_critic_spec(), "actor": self.build_actor_spec(self.encoded_action_size)}

    def rank_actions(self, networks: Networks, s: Tensor) -> Tensor:
        logits = networks["actor"](s)
        is_unlikely = (logits - logits.amax(dim=-1, keepdim=True)).exp() < self.config.threshold
        return compute_action_values(networks["q"], s).mean(dim=1).masked_fill(is_unlikely, -math.inf)

    def objectives(self, batch: Batch, step: Step) -> dict[str, Loss]:
        return {"q": self.build_q_loss(batch, step, 0), "actor": build_cloning_loss(batch, self.config.logit_penalty)}


def compute_cross_entropy(logits: Tensor, a: Tensor) -> Tensor:
    return -(logits.log_softmax(dim=-1) * a).sum(dim=-1)


def build_cloning_loss(batch: Batch, logit_penalty: float) -> Loss:
    def compute_cloning_loss(actor: Network) -> Tensor:
        logits = actor(batch.s)
        return (compute_cross_entropy(logits, batch.a) + logit_penalty * logits.square().mean(dim=-1)).mean(dim=1)

    return compute_cloning_loss
