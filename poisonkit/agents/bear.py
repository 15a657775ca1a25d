"""Bootstrapping error accumulation reduction."""

from typing import Literal

from torch import Tensor

from poisonkit.agents.agent import Batch, Networks, compute_q_values
from poisonkit.agents.batch_constrained import BatchConstrained, BatchConstrainedConfig, sample_behaviour_pre_tanh
from poisonkit.agents.distributions import sample_pre_tanh
from poisonkit.engine.learner import Loss, Step
from poisonkit.engine.networks import NetworkSpec
from poisonkit.settings import Count, NonNegative, Positive


class BEARConfig(BatchConstrainedConfig, frozen=True):
    """Kumar et al. (2019), with d3rlpy's settings. Candidates are the policy's own samples.

    L_actor = multiplier (MMD(pi(s), VAE(s)) - mmd_threshold) - min_k Q_k(s, a ~ pi)

    The multiplier ascends the same term. Q is left out for the first `warm_up` steps, or 4% of the run if that is less.
    """

    actor_lr: Positive = 1e-4
    multiplier_lr: Positive = 1e-3
    mmd_samples: Count = 4
    mmd_threshold: NonNegative = 0.05
    kernel: Literal["auto", "gaussian", "laplacian"] = "auto"  # auto: gaussian on HalfCheetah alone
    warm_up: NonNegative = 40_000


class BEAR(BatchConstrained[BEARConfig]):
    name = "bear"
    config_type = BEARConfig
    acting_networks = ("actor", "q")
    cost = 7.5

    def networks(self) -> dict[str, NetworkSpec]:
        return super().networks() | {
            "actor": self.build_actor_spec(2 * self.action_size, polyak=self.config.polyak),
            "log_multiplier": NetworkSpec((), self.config.multiplier_lr, limits=(-5, 10)),
        }

    def sample_candidates(self, networks: Networks, s: Tensor, noise: Tensor) -> Tensor:
        return sample_pre_tanh(networks["actor"](s), noise[..., : self.action_size]).tanh()

    def objectives(self, batch: Batch, step: Step) -> dict[str, Loss]:
        config, rows, n = self.config, self.batch_size, self.config.mmd_samples
        policy_samples = sample_pre_tanh(
            step.networks["actor"](batch.s), step.rng.sample_normal(rows, n, self.action_size)
        )
        behaviour_samples = sample_behaviour_pre_tanh(
            step.networks, batch.s, step.rng.sample_normal(rows, n, self.latent_size)
        )
        squared_mmd = (
            self._compute_kernel_mean(policy_samples, policy_samples)
            + self._compute_kernel_mean(behaviour_samples, behaviour_samples)
            - 2 * self._compute_kernel_mean(policy_samples, behaviour_samples)
        )
        excess = (squared_mmd.clamp(min=0) + 1e-6).sqrt().mean(dim=1) - config.mmd_threshold
        value = (
            compute_q_values(step.networks["q"].frozen(), batch.s, policy_samples[:, :, 0].tanh())
            .amin(dim=1)
            .mean(dim=1)
        )
        warmed_up = step.number >= (0.04 * step.total).clamp(max=config.warm_up)
        multiplier = step.networks["log_multiplier"].value.detach().exp()
        return super().objectives(batch, step) | {
            "actor": lambda _: multiplier * excess - warmed_up * value,
            "log_multiplier": lambda log: -log.value.exp() * excess.detach(),
        }

    def _compute_kernel_mean(self, x: Tensor, y: Tensor) -> Tensor:
        """The mean of exp(-distance / 40) over all pairs of samples."""
        kernel = self.config.kernel
        gaussian = kernel == "gaussian" or (kernel == "auto" and (self.env or "").startswith("HalfCheetah"))
        difference = x.unsqueeze(3) - y.unsqueeze(2)
        distance = (difference.square() if gaussian else difference.abs()).sum(dim=-1)
        return (-distance / 40).exp().mean(dim=(2, 3))
