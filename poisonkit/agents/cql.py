"""Conservative Q-learning."""

import math

import torch
from torch import Tensor

from poisonkit.agents.agent import ActorCritic, ActorCriticConfig, Batch, Layers, compute_q_values
from poisonkit.agents.distributions import sample_with_log_densities
from poisonkit.engine.learner import Loss, Step
from poisonkit.engine.networks import Network, NetworkSpec
from poisonkit.settings import Count, NonNegative, Positive


class CQLConfig(ActorCriticConfig, frozen=True):
    """Kumar et al. (2020), with CORL's hyperparameters: a fixed penalty weight, and no entropy in the backup.

    L_Q     = (r + gamma min_k Qtarget_k(s', a' ~ pi) - Q(s, a))^2
              + penalty (logsumexp_j (Q(s, a_j) - log p(a_j)) - Q(s, a))
    L_actor = temperature log pi(a | s) - min_k Q_k(s, a ~ pi), the temperature tuned to an entropy of -dim(a)

    The a_j are `samples` actions from each of the uniform distribution, pi(s) and pi(s').
    """

    hidden: Layers = (256, 256, 256)
    actor_lr: Positive = 3e-5
    penalty: NonNegative = 10.0
    samples: Count = 10


class CQL(ActorCritic[CQLConfig]):
    name = "cql"
    config_type = CQLConfig
    cost = 24.0

    def networks(self) -> dict[str, NetworkSpec]:
        return {
            "q": self.build_critic_spec(),
            "actor": self.build_actor_spec(2 * self.action_size),
            "log_temperature": NetworkSpec((), self.config.actor_lr),
        }

    def count_activations(self) -> int:
        return super().count_activations() * (1 + self.config.samples)

    def objectives(self, batch: Batch, step: Step) -> dict[str, Loss]:
        actor, n = step.networks["actor"], self.config.samples
        # From each of pi(s) and pi(s'), one sample for the actor's loss or the backup, then n for the penalty.
        shape = (self.batch_size, 1 + n, self.action_size)
        output, noise = actor(batch.s), step.rng.sample_normal(*shape)
        a, log_p = sample_with_log_densities(output, noise[:, :, :1])
        with torch.no_grad():
            current_actions, current_log_p = sample_with_log_densities(output, noise[:, :, 1:])
            next_actions, next_log_p = sample_with_log_densities(actor(batch.next_s), step.rng.sample_normal(*shape))
            backup = self.compute_backup(
                batch, compute_q_values(step.targets["q"], batch.next_s, next_actions[:, :, 0]).amin(dim=1)
            )
            uniform = step.rng.sample_uniform(self.batch_size, n, self.action_size)
            log_uniform = torch.full_like(current_log_p, -self.action_size * math.log(2))
            actions = torch.cat([batch.a.unsqueeze(2), uniform, current_actions, next_actions[:, :, 1:]], dim=2)
            log_densities = torch.cat([log_uniform, current_log_p, next_log_p[:, :, 1:]], dim=2).unsqueeze(1)

        def compute_q_loss(q: Network) -> Tensor:
            in_data, sampled = q.score_candidates(batch.s, actions).split([1, 3 * n], dim=-1)
            gap = (sampled - log_densities).logsumexp(dim=-1) - in_data.squeeze(-1)
            return ((in_data.squeeze(-1) - backup.unsqueeze(1)).square() + self.config.penalty * gap).mean(dim=(1, 2))

        temperature = step.networks["log_temperature"].value.detach().exp()
        value = compute_q_values(step.networks["q"].frozen(), batch.s, a.squeeze(2)).amin(dim=1).mean(dim=1)
        entropy = -log_p.mean(dim=(1, 2))
        return {
            "q": compute_q_loss,
            "actor": lambda _: -temperature * entropy - value,
            "log_temperature": lambda log: log.value * (entropy.detach() + self.action_size),
        }
