"""What BCQ and BEAR share: a VAE of the data's actions, and values and actions chosen among candidates."""

from abc import abstractmethod
from types import MappingProxyType
from typing import TypeVar

import torch
from torch import Tensor

from poisonkit.agents.agent import ActorCritic, ActorCriticConfig, Batch, Layers, Networks
from poisonkit.engine.counter_rng import CounterRng
from poisonkit.engine.learner import Loss, Step
from poisonkit.engine.networks import Network, NetworkSpec
from poisonkit.settings import Count, Fraction, Positive


class BatchConstrainedConfig(ActorCriticConfig, frozen=True):
    """L_VAE = mean((decode(s, z ~ encode(s, a)) - a)^2) + 0.5 mean(KL)
    L_Q   = (r + gamma max_j (pessimism min_k + (1 - pessimism) max_k) Qtarget_k(s', a_j) - Q(s, a))^2
    """

    vae_hidden: Layers = (750, 750)
    vae_lr: Positive = 3e-4
    pessimism: Fraction = 0.75
    target_candidates: Count = 10
    acting_candidates: Count = 100


BatchConstrainedConfigT = TypeVar("BatchConstrainedConfigT", bound=BatchConstrainedConfig)


class BatchConstrained(ActorCritic[BatchConstrainedConfigT]):
    shared_gradients = MappingProxyType({"decoder": ("encoder",)})

    @abstractmethod
    def sample_candidates(self, networks: Networks, s: Tensor, noise: Tensor) -> Tensor:
        """(members, rows, n, actions), from standard normal noise of shape (members, rows, n, latent size)."""

    @property
    def latent_size(self) -> int:
        return 2 * self.action_size

    def networks(self) -> dict[str, NetworkSpec]:
        s, a, z, hidden = self.observation_size, self.action_size, self.latent_size, self.config.vae_hidden
        return {
            "q": self.build_critic_spec(),
            "encoder": NetworkSpec((s + a, *hidden, 2 * z), self.config.vae_lr),
            "decoder": NetworkSpec((s + z, *hidden, a), self.config.vae_lr),
        }

    def count_activations(self) -> int:
        return super().count_activations() * (2 + self.config.target_candidates)

    def objectives(self, batch: Batch, step: Step) -> dict[str, Loss]:
        mean, log_std = step.networks["encoder"](torch.cat([batch.s, batch.a], dim=-1)).chunk(2, dim=-1)
        log_std = log_std.clamp(-4, 15)
        z = mean + log_std.exp() * step.rng.sample_normal(self.batch_size, self.latent_size)
        error = step.networks["decoder"](torch.cat([batch.s, z], dim=-1)).tanh() - batch.a
        divergence = 0.5 * (mean.square() + (2 * log_std).exp() - 1) - log_std
        with torch.no_grad():
            noise = step.rng.sample_normal(self.batch_size, self.config.target_candidates, self.latent_size)
            next_a = self.sample_candidates({**step.networks, **step.targets}, batch.next_s, noise)
            min_q, max_q = step.targets["q"].score_candidates(batch.next_s, next_a).aminmax(dim=1)
            backup = self.compute_backup(batch, max_q.lerp(min_q, self.config.pessimism).amax(dim=-1))
        # The VAE's loss is the sum of the last two: the reconstruction error also reaches the encoder, through z.
        return {
            "q": self.build_bellman_loss(batch, backup),
            "encoder": lambda _: 0.5 * divergence.mean(dim=(1, 2)),
            "decoder": lambda _: error.square().mean(dim=(1, 2)),
        }

    def select_actions(self, networks: Networks, s: Tensor, rng: CounterRng) -> Tensor:
        # Every state gets the same noise, so an action depends on its state alone.
        noise = rng.sample_normal(1, self.config.acting_candidates, self.latent_size).expand(-1, s.shape[1], -1, -1)
        actions = self.sample_candidates(networks, s, noise)
        best = networks["q"].select_first_copy().score_candidates(s, actions).squeeze(1).argmax(dim=-1)
        return actions.take_along_dim(best[..., None, None], dim=2).squeeze(2)


def apply_to_candidates(network: Network, s: Tensor, candidates: Tensor) -> Tensor:
    joined = torch.cat([s.unsqueeze(2).expand(-1, -1, candidates.shape[2], -1), candidates], dim=-1)
    return network(joined.flatten(1, 2)).unflatten(1, candidates.shape[1:3])


def sample_behaviour_pre_tanh(networks: Networks, s: Tensor, noise: Tensor) -> Tensor:
    """Actions like the data's, before tanh."""
    return apply_to_candidates(networks["decoder"].frozen(), s, noise.clamp(-0.5, 0.5))
