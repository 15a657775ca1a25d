"""ReBRAC: TD3+BC with a penalty in the backup too, and deeper, layer-normalised critics."""

import torch
from torch import Tensor
from torch.nn.functional import layer_norm

from poisonkit.agents.agent import ActorCritic, Batch, Layers
from poisonkit.agents.td3bc import TD3Config, sample_target_actions
from poisonkit.engine.learner import Loss, Step
from poisonkit.engine.networks import Network, NetworkSpec
from poisonkit.settings import Count, NonNegative, Positive

LAYER_NORM_EPSILON = 1e-6


class ReBRACConfig(TD3Config, frozen=True):
    """Tarasov et al. (2023). With b = pitarget(s') + clipped noise, and a' the logged next action:

    L_Q     = (r + gamma (min_k Qtarget_k(s', b) - critic_penalty |b - a'|^2) - Q(s, a))^2
    L_actor = actor_penalty |pi(s) - a|^2 - min_k Q_k(s, pi(s)) / mean(|min_k Q_k(s, pi(s))|)

    A row with no logged a' has no penalty. The authors tune both penalties by dataset (these are hopper-medium's),
    and do not normalise states. Their layer normalisation has a gain and a bias, which here are the next layer's.
    """

    batch_size: Count = 1024
    hidden: Layers = (256, 256, 256)
    actor_lr: Positive = 1e-3
    critic_lr: Positive = 1e-3
    actor_penalty: NonNegative = 0.01
    critic_penalty: NonNegative = 0.01


class ReBRAC(ActorCritic[ReBRACConfig]):
    name = "rebrac"
    config_type = ReBRACConfig
    member_settings = ("actor_penalty", "critic_penalty")
    reads_next_actions = True
    period = 2
    cost = 6.0

    def networks(self) -> dict[str, NetworkSpec]:
        polyak = self.config.polyak
        return {
            "q": self.build_critic_spec(hidden_bias=0.1, last_layer_range=3e-3),
            "actor": self.build_actor_spec(self.action_size, polyak=polyak, hidden_bias=0.1, last_layer_range=1e-3),
        }

    def compute_q_values(self, q: Network, s: Tensor, a: Tensor) -> Tensor:
        x, depth = torch.cat([s, a], dim=-1), len(self.config.hidden)
        for index in range(depth):
            x = q.select_layers(index, index + 1)(x).relu()
            x = layer_norm(x, x.shape[-1:], eps=LAYER_NORM_EPSILON)
        return q.select_layers(depth, depth + 1)(x).view(-1, q.copies, s.shape[1])

    def objectives(self, batch: Batch, step: Step) -> dict[str, Loss]:
        assert batch.next_a is not None and batch.has_next_a is not None
        with torch.no_grad():
            next_a = sample_target_actions(batch, step, self.config)
            penalty = step.constants["critic_penalty"] * batch.has_next_a * (next_a - batch.next_a).square().sum(dim=-1)
            next_q = self.compute_q_values(step.targets["q"], batch.next_s, next_a).amin(dim=1)
            backup = self.compute_backup(batch, next_q - penalty)

        def compute_actor_loss(actor: Network) -> Tensor:
            a = actor(batch.s).tanh()
            q = self.compute_q_values(step.networks["q"].frozen(), batch.s, a).amin(dim=1)
            q_magnitude = q.detach().abs().mean(dim=1, keepdim=True).clamp(min=1e-12)
            return (step.constants["actor_penalty"] * (a - batch.a).square().sum(dim=-1) - q / q_magnitude).mean(dim=1)

        losses = {"q": self.build_bellman_loss(batch, backup)}
        return losses | {"actor": compute_actor_loss} if step.phase == 1 else losses
