"""Implicit Q-learning."""

from functools import cache
from typing import TypeVar

import torch
from torch import Tensor

from poisonkit.agents.agent import ActorCritic, ActorCriticConfig, Batch
from poisonkit.engine.learner import Loss, Step
from poisonkit.engine.networks import Network, NetworkSpec
from poisonkit.settings import Fraction, NonNegative, Positive


class IQLConfig(ActorCriticConfig, frozen=True):
    """Kostrikov, Nair and Levine (2022), with a deterministic policy and, by default, unnormalised rewards.

    With u = min_k Qtarget_k(s, a) - V(s):

    L_V     = |expectile - 1(u < 0)| u^2
    L_Q     = (r + gamma V(s') - Q(s, a))^2
    L_actor = min(exp(beta u), max_weight) |pi(s) - a|^2
    """

    expectile: Fraction = 0.7
    beta: NonNegative = 3.0
    max_weight: Positive = 100.0


IQLConfigT = TypeVar("IQLConfigT", bound=IQLConfig)


class IQL(ActorCritic[IQLConfigT]):
    name = "iql"
    config_type = IQLConfig
    sam_networks = ("v", "q", "actor")

    def networks(self) -> dict[str, NetworkSpec]:
        return {
            "v": NetworkSpec((self.observation_size, *self.config.hidden, 1), self.config.critic_lr),
            "q": self.build_critic_spec(),
            "actor": self.build_actor_spec(self.encoded_action_size, cosine_decay=True),
        }

    def objectives(self, batch: Batch, step: Step) -> dict[str, Loss]:
        config = self.config
        with torch.no_grad():
            target_q = self.aggregate_target_q(self.compute_q_values(step.targets["q"], batch.s, batch.a), step)
            backup = self.compute_backup(batch, step.networks["v"](batch.next_s).squeeze(-1))

        @cache  # V's loss and the actor's weight share one pass through V
        def compute_advantage(v: Network) -> Tensor:
            return target_q - v(batch.s).squeeze(-1)

        def compute_v_loss(v: Network) -> Tensor:
            return compute_expectile_loss(compute_advantage(v), config).mean(dim=1)

        def compute_actor_loss(actor: Network) -> Tensor:
            weight = compute_advantage_weights(compute_advantage(step.networks["v"]), config)
            return (weight * self.compute_imitation_error(actor(batch.s), batch.a)).mean(dim=1)

        return {"v": compute_v_loss, "q": self.build_q_loss(batch, backup, step), "actor": compute_actor_loss}

    def compute_imitation_error(self, output: Tensor, a: Tensor) -> Tensor:
        return (output.tanh() - a).square().sum(dim=-1)

    def aggregate_target_q(self, q: Tensor, step: Step) -> Tensor:
        return q.amin(dim=1)

    def build_q_loss(self, batch: Batch, backup: Tensor, step: Step) -> Loss:
        return self.build_bellman_loss(batch, backup)


def compute_expectile_loss(u: Tensor, config: IQLConfig) -> Tensor:
    return torch.where(u < 0, 1 - config.expectile, config.expectile) * u.square()


def compute_advantage_weights(u: Tensor, config: IQLConfig) -> Tensor:
    return (config.beta * u.detach()).exp().clamp(max=config.max_weight)
