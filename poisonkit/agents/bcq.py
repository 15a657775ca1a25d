"""Batch-constrained Q-learning."""

from torch import Tensor

from poisonkit.agents.agent import Batch, Layers, Networks, compute_q_values
from poisonkit.agents.batch_constrained import (
    BatchConstrained,
    BatchConstrainedConfig,
    apply_to_candidates,
    sample_behaviour_pre_tanh,
)
from poisonkit.engine.learner import Loss, Step
from poisonkit.engine.networks import Network, NetworkSpec
from poisonkit.settings import Count, NonNegative, Positive


class BCQConfig(BatchConstrainedConfig, frozen=True):
    """Fujimoto, Meger and Precup (2019). A candidate is a VAE sample b, moved by at most `max_perturbation`.

    L_actor = -Q_1(s, b + max_perturbation tanh(actor(s, b)))
    """

    batch_size: Count = 100
    hidden: Layers = (400, 300)
    actor_lr: Positive = 1e-3
    critic_lr: Positive = 1e-3
    vae_lr: Positive = 1e-3
    max_perturbation: NonNegative = 0.05


class BCQ(BatchConstrained[BCQConfig]):
    name = "bcq"
    config_type = BCQConfig
    acting_networks = ("actor", "decoder", "q")
    cost = 5.5

    def networks(self) -> dict[str, NetworkSpec]:
        sizes = (self.observation_size + self.action_size, *self.config.hidden, self.action_size)
        return super().networks() | {"actor": NetworkSpec(sizes, self.config.actor_lr, polyak=self.config.polyak)}

    def sample_candidates(self, networks: Networks, s: Tensor, noise: Tensor) -> Tensor:
        b = sample_behaviour_pre_tanh(networks, s, noise).tanh()
        return (b + self.config.max_perturbation * apply_to_candidates(networks["actor"], s, b).tanh()).clamp(-1, 1)

    def objectives(self, batch: Batch, step: Step) -> dict[str, Loss]:
        noise = step.rng.sample_normal(self.batch_size, 1, self.latent_size)

        def compute_actor_loss(actor: Network) -> Tensor:
            a = self.sample_candidates({**step.networks, "actor": actor}, batch.s, noise).squeeze(2)
            return -compute_q_values(step.networks["q"].frozen().select_first_copy(), batch.s, a).mean(dim=(1, 2))

        return super().objectives(batch, step) | {"actor": compute_actor_loss}
