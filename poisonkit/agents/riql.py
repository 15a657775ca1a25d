"""Robust IQL."""

import torch
from torch import Tensor

from poisonkit.agents.agent import Batch, compute_q_values
from poisonkit.agents.iql import IQL, IQLConfig
from poisonkit.engine.learner import Loss, Step
from poisonkit.engine.networks import Network, NetworkSpec
from poisonkit.settings import Count, Fraction, Positive


class RIQLConfig(IQLConfig, frozen=True):
    """Yang et al. (2024): IQL with a quantile of the target critics in place of their minimum, and a smooth-L1 Q loss.

    With d the TD error and t = 1 / sigma^2, L_Q = d^2 / (2 t) if |d| < c, else (|d| - c / 2) c / t.

    The threshold c is t, but `terminal_scale` t at a terminal row. The error there is a whole value, about
    1 / (1 - gamma) rewards, so the paper's c = t treats terminations as outliers and learns values that ignore them.
    """

    critics: Count = 5
    quantile: Fraction = 0.25
    sigma: Positive = 1.0
    terminal_scale: Positive = 100.0  # the paper's is 1
    target_min: float | None = None  # the paper's code clips targets to [-100, 1000], which suits only its rewards
    target_max: float | None = None


class RIQL(IQL[RIQLConfig]):
    name = "riql"
    config_type = RIQLConfig
    member_settings = ("quantile", "sigma", "terminal_scale")
    normalisation_fields = ("observations", "next_observations")
    cost = 1.8

    def networks(self) -> dict[str, NetworkSpec]:
        return super().networks() | {"q": self.build_critic_spec(hidden_bias=0.1, last_layer_range=3e-3)}

    def aggregate_target_q(self, q: Tensor, step: Step) -> Tensor:
        return compute_ensemble_quantile(q, step)

    def build_q_loss(self, batch: Batch, backup: Tensor, step: Step) -> Loss:
        backup = clip_backup(backup, self.config)
        t = step.constants["sigma"].unsqueeze(-1) ** -2
        c = t * torch.where(batch.not_terminal > 0, 1.0, step.constants["terminal_scale"]).unsqueeze(1)

        def compute_q_loss(q: Network) -> Tensor:
            error = compute_q_values(q, batch.s, batch.a) - backup.unsqueeze(1)
            return compute_huber_loss(error, t, c).mean(dim=(1, 2))

        return compute_q_loss


def compute_ensemble_quantile(q: Tensor, step: Step) -> Tensor:
    """Over axis 1. torch.quantile takes one level for all members; these weights interpolate each member's own."""
    critic_count = q.shape[1]
    ranks = torch.arange(critic_count, device=q.device)
    weights = (1 - (ranks - step.constants["quantile"] * (critic_count - 1)).abs()).clamp(min=0)
    return (q.sort(dim=1).values * weights.view(*weights.shape, *[1] * (q.ndim - 2))).sum(dim=1)


def clip_backup(backup: Tensor, config: RIQLConfig) -> Tensor:
    limits = config.target_min, config.target_max
    return backup if limits == (None, None) else backup.clamp(*limits)


def compute_huber_loss(error: Tensor, t: Tensor | float, c: Tensor | float) -> Tensor:
    """See `RIQLConfig`."""
    d = error.abs()
    return torch.where(d < c, d.square() / (2 * t), (d - c / 2) * (c / t))
