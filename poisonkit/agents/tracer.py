"""TRACER: RIQL with distributional values, and a model that infers each field of a row from the others."""

import math
from collections.abc import Sequence
from dataclasses import replace
from types import MappingProxyType

import torch
from torch import Tensor

from poisonkit.agents.agent import ActorCritic, Batch, Networks
from poisonkit.agents.iql import compute_advantage_weights, compute_expectile_loss
from poisonkit.agents.riql import RIQL, RIQLConfig, clip_backup, compute_ensemble_quantile, compute_huber_loss
from poisonkit.engine.counter_rng import CounterRng
from poisonkit.engine.learner import Loss, Step
from poisonkit.engine.networks import NetworkSpec
from poisonkit.settings import Count, Fraction, NonNegative, Positive

TRUNK_LAYER_COUNT = 2
LOG_STD_RANGE = (-5, 2)
CONSISTENCY_RAMP = (5 / 3000, 2000 / 3000)  # its start and end, as fractions of the run
MAX_ENTROPY_EXPONENT = 30  # the exponent is divided by the mean value, which may be near 0


class TRACERConfig(RIQLConfig, frozen=True):
    """Yang et al. (NeurIPS 2024), with the settings of the authors' run script.

    V(s, tau) and Q_k(s, a, r, tau) are implicit quantile networks. RIQL's three losses apply to each of
    `quantile_count` levels tau, and L_Q is a quantile regression. A Gaussian model infers each of s, a and r from the
    other two, s' and the quantiles of Q. Its loss trains the critics too:

    L_model = mean(huber((mean - field) std) + 2 log std) + consistency mean(w regression(Q(sampled row), Q(row)))

    The error is multiplied by std, as in the authors' code. w is in [min_entropy_weight, 1], and is lowest where
    the entropy of Q, divided by the mean of Q, is highest. The authors' policy is Gaussian, and their critics take
    one Adam step for each of the two losses; here the policy is deterministic, and one step follows the sum.
    """

    batch_size: Count = 16
    sigma: Positive = 0.1
    terminal_scale: Positive = 1.0
    quantile_count: Count = 32
    cosine_count: Count = 64
    model_lr: Positive = 3e-4
    model_sigma: Positive = 0.1
    consistency_start: NonNegative = 1e-4
    consistency_end: NonNegative = 1e-2
    min_entropy_weight: Fraction = 0.9


class TRACER(ActorCritic[TRACERConfig]):
    name = "tracer"
    config_type = TRACERConfig
    member_settings = RIQL.member_settings
    normalisation_fields = RIQL.normalisation_fields
    shared_gradients = MappingProxyType({"v": ("v_embedding",), "q": ("q_embedding",), "model": ("q", "q_embedding")})
    has_q_function = False  # its critics read the reward
    period = 2  # of the target updates
    cost = 11.0

    def networks(self) -> dict[str, NetworkSpec]:
        config, width = self.config, self.config.hidden[0]
        row_size = self.observation_size + self.action_size + 1
        model_sizes = (row_size + self.observation_size + config.quantile_count, *config.hidden, 2 * row_size)
        q = self.build_critic_spec(hidden_bias=0.1, last_layer_range=3e-3)
        embedding = NetworkSpec((config.cosine_count, width), config.critic_lr)
        return {
            "v": replace(q, sizes=(self.observation_size, width, *config.hidden, 1), copies=1, polyak=None),
            "v_embedding": embedding,
            "q": replace(q, sizes=(row_size, width, *config.hidden, 1)),
            "q_embedding": replace(embedding, copies=q.copies, polyak=q.polyak),
            "model": NetworkSpec(model_sizes, config.model_lr, copies=3),
            "actor": self.build_actor_spec(self.action_size, cosine_decay=True),
        }

    def count_activations(self) -> int:
        return super().count_activations() * self.config.quantile_count

    def objectives(self, batch: Batch, step: Step) -> dict[str, Loss]:
        config, networks = self.config, step.networks
        fields = batch.s, batch.a, (batch.r * config.reward_scale).unsqueeze(-1)
        row = torch.cat(fields, dim=-1)
        target_tau, v_tau, next_tau = (self._sample_levels(step.rng, copies)[0] for copies in (config.critics, 1, 1))
        tau, masses = self._sample_levels(step.rng, config.critics)
        with torch.no_grad():
            target_q = compute_ensemble_quantile(self._compute_quantiles(step.targets, "q", row, target_tau), step)
            next_v = self._compute_quantiles(networks, "v", batch.next_s, next_tau)
            backup = fields[2].unsqueeze(1) + config.gamma * batch.not_terminal[:, None, :, None] * next_v
        advantage = target_q - self._compute_quantiles(networks, "v", batch.s, v_tau).squeeze(1)
        weight = compute_advantage_weights(advantage, config).mean(dim=-1)
        q = self._compute_quantiles(networks, "q", row, tau)
        t = step.constants["sigma"] ** -2
        c = t * torch.where(batch.not_terminal > 0, 1.0, step.constants["terminal_scale"])
        model_loss = self._compute_model_loss(fields, batch.next_s, q, tau, masses, step)
        return {
            "v": lambda _: compute_expectile_loss(advantage, config).mean(dim=(1, 2)),
            "q": lambda _: _compute_quantile_loss(q, clip_backup(backup, config), tau, t, c).mean(dim=(1, 2, 3)),
            "model": lambda _: model_loss,
            "actor": lambda actor: (weight * (actor(batch.s).tanh() - batch.a).square().sum(dim=-1)).mean(dim=1),
        }

    def _sample_levels(self, rng: CounterRng, copies: int) -> tuple[Tensor, Tensor]:
        """The midpoints and the widths of a random partition of [0, 1], as (members, copies, rows, levels)."""
        masses = rng.sample_uniform(copies, self.batch_size, self.config.quantile_count) / 2 + 0.6
        masses = masses / masses.sum(dim=-1, keepdim=True)
        return masses.cumsum(dim=-1) - masses / 2, masses

    def _compute_quantiles(self, networks: Networks, name: str, x: Tensor, tau: Tensor) -> Tensor:
        """head(trunk(x) relu(embedding(cos(pi i tau)))), shaped as `tau`. Batches stacked in `x` share `tau`."""
        network, frequencies = networks[name], torch.arange(1, self.config.cosine_count + 1, device=x.device) * math.pi
        cosines = (tau.flatten(0, 1).flatten(1).unsqueeze(-1) * frequencies).cos()
        embedding = networks[f"{name}_embedding"].split_copies()(cosines).relu()
        features = network.select_layers(0, TRUNK_LAYER_COUNT)(x).unflatten(1, (-1, tau.shape[2], 1))
        product = features * embedding.unflatten(1, (1, *tau.shape[2:]))
        head = network.select_layers(TRUNK_LAYER_COUNT, len(network.weights) // 2)
        return head(product.flatten(1, 3)).view(*tau.shape[:2], -1, tau.shape[3])

    def _infer_fields(self, step: Step, fields: Sequence[Tensor], next_s: Tensor, q: Tensor) -> tuple[Tensor, Tensor]:
        """The mean and the log std of (s, a, r). Copy i of the model infers field i, which is 0 in its input."""
        masked_rows = _replace_each_field(fields, [torch.zeros_like(field) for field in fields])
        inputs = torch.stack([torch.cat([row, next_s, q], dim=-1) for row in masked_rows], dim=1).flatten(0, 1)
        outputs = step.networks["model"].split_copies()(inputs).unflatten(0, (-1, 3)).unflatten(-1, (2, -1))
        parts = outputs.split([field.shape[-1] for field in fields], dim=-1)
        mean, log_std = torch.cat([part[:, index] for index, part in enumerate(parts)], dim=-1).unbind(dim=2)
        return mean, log_std.clamp(*LOG_STD_RANGE)

    def _compute_model_loss(
        self,
        fields: Sequence[Tensor],
        next_s: Tensor,
        q: Tensor,
        tau: Tensor,
        masses: Tensor,
        step: Step,
    ) -> Tensor:
        config, ensemble_q = self.config, compute_ensemble_quantile(q, step)
        mean, log_std = self._infer_fields(step, fields, next_s, ensemble_q)
        error, threshold = (mean - torch.cat(list(fields), dim=-1)) * log_std.exp(), config.model_sigma**-2
        reconstruction = (compute_huber_loss(error, threshold, threshold) + 2 * log_std).mean(dim=(1, 2))

        mean, log_std = self._infer_fields(step, fields, next_s, ensemble_q.detach())
        noise = step.rng.sample_normal(*mean.shape[1:])
        samples = (mean + log_std.exp() * noise).split([field.shape[-1] for field in fields], dim=-1)
        sampled_q = self._compute_quantiles(step.networks, "q", torch.cat(_replace_each_field(fields, samples), 1), tau)
        q, tau, masses = (values.repeat(1, 1, 3, 1) for values in (q.detach(), tau, masses))
        weight = _compute_entropy_weights(sampled_q.detach(), masses, config.min_entropy_weight)
        t = step.constants["sigma"] ** -2
        consistency = (weight * _compute_quantile_loss(sampled_q, q, tau, t, t)).mean(dim=(1, 2, 3))
        start, end = CONSISTENCY_RAMP
        progress = ((step.number / step.total - start) / (end - start)).clamp(0, 1)
        factor = config.consistency_start + progress * (config.consistency_end - config.consistency_start)
        return reconstruction + factor * consistency


def _replace_each_field(fields: Sequence[Tensor], replacements: Sequence[Tensor]) -> list[Tensor]:
    return [torch.cat([*fields[:index], new, *fields[index + 1 :]], dim=-1) for index, new in enumerate(replacements)]


def _compute_quantile_loss(values: Tensor, targets: Tensor, tau: Tensor, t: Tensor, c: Tensor) -> Tensor:
    """The quantile Huber loss of each value, summed over its row's targets. `t` and `c` are (members, 1 or rows)."""
    error = values.unsqueeze(-1) - targets.unsqueeze(-2)
    loss = compute_huber_loss(error, t[:, None, :, None, None], c[:, None, :, None, None])
    return (torch.where(error > 0, 1 - tau.unsqueeze(-1), tau.unsqueeze(-1)) * loss).sum(dim=-1)


def _compute_entropy_weights(q: Tensor, masses: Tensor, min_weight: float) -> Tensor:
    """(members, critics, rows, 1), scaled to [min_weight, 1] within each member."""
    ordered, order = q.sort(dim=-1)
    masses = masses.gather(-1, order)
    middle = (masses[..., 1:] + masses[..., :-1]) / 2
    entropy = -(ordered.diff(dim=-1) * middle * middle.log()).sum(dim=-1, keepdim=True)
    axes = (1, 2, 3)
    weight = (-entropy / (q.mean(dim=axes, keepdim=True) + 1e-6)).clamp(max=MAX_ENTROPY_EXPONENT).exp()
    weight = weight - weight.amin(dim=axes, keepdim=True)
    return min_weight + (1 - min_weight) * weight / (weight.amax(dim=axes, keepdim=True) + 1e-6)
