"""TD3 with a behaviour-cloning term."""

import torch
from torch import Tensor

from poisonkit.agents.agent import ActorCritic, ActorCriticConfig, Batch, compute_q_values
from poisonkit.engine.learner import Loss, Step
from poisonkit.engine.networks import Network, NetworkSpec
from poisonkit.settings import NonNegative


class TD3Config(ActorCriticConfig, frozen=True):
    target_noise: NonNegative = 0.2
    noise_clip: NonNegative = 0.5


class TD3BCConfig(TD3Config, frozen=True):
    """Fujimoto and Gu (2021). The actor and the targets move at every second step.

    L_Q     = (r + gamma min_k Qtarget_k(s', pitarget(s') + clipped noise) - Q(s, a))^2
    L_actor = mean((pi(s) - a)^2) - alpha mean(Q_1(s, pi(s))) / mean(|Q_1(s, pi(s))|)
    """

    alpha: NonNegative = 2.5


class TD3BC(ActorCritic[TD3BCConfig]):
    name = "td3bc"
    config_type = TD3BCConfig
    period = 2
    cost = 0.8

    def networks(self) -> dict[str, NetworkSpec]:
        return {
            "q": self.build_critic_spec(),
            "actor": self.build_actor_spec(self.action_size, polyak=self.config.polyak),
        }

    def objectives(self, batch: Batch, step: Step) -> dict[str, Loss]:
        config = self.config
        with torch.no_grad():
            next_a = sample_target_actions(batch, step, config)
            backup = self.compute_backup(batch, compute_q_values(step.targets["q"], batch.next_s, next_a).amin(dim=1))

        def compute_actor_loss(actor: Network) -> Tensor:
            a = actor(batch.s).tanh()
            q = compute_q_values(step.networks["q"].frozen().select_first_copy(), batch.s, a)
            q_magnitude = q.detach().abs().mean(dim=(1, 2)).clamp(min=1e-12)
            return (a - batch.a).square().mean(dim=(1, 2)) - config.alpha * q.mean(dim=(1, 2)) / q_magnitude

        losses = {"q": self.build_bellman_loss(batch, backup)}
        return losses | {"actor": compute_actor_loss} if step.phase == 1 else losses


def sample_target_actions(batch: Batch, step: Step, config: TD3Config) -> Tensor:
    noise = step.rng.sample_normal(*batch.a.shape[1:]) * config.target_noise
    next_a = step.targets["actor"](batch.next_s).tanh() + noise.clamp(-config.noise_clip, config.noise_clip)
    return next_a.clamp(-1, 1)
