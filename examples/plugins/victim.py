"""A victim: behaviour cloning that weights each action by how far its reward exceeds a learned baseline v(s).

poisonkit train SOURCE --plugin victim.py --algo weighted-bc --set temperature=0.5
"""

from torch import Tensor

from poisonkit.plugins import AGENTS, Agent, AgentConfig, Batch, Loss, Network, NetworkSpec, Positive, Step


class WeightedBCConfig(AgentConfig, frozen=True):
    critic_lr: Positive = 1e-3
    temperature: Positive = 1.0  # in the units of the reward


class WeightedBC(Agent[WeightedBCConfig]):
    name = "weighted-bc"
    config_type = WeightedBCConfig
    sam_networks = ("actor", "v")
    cost = 0.5  # of one update, relative to IQL

    def networks(self) -> dict[str, NetworkSpec]:
        return {
            "actor": self.build_actor_spec(self.action_size),
            "v": NetworkSpec((self.observation_size, *self.config.hidden, 1), self.config.critic_lr),
        }

    def objectives(self, batch: Batch, step: Step) -> dict[str, Loss]:
        """Tensors are (members, rows, ...), and a loss returns one value for each member."""
        advantage = batch.r - step.networks["v"].frozen()(batch.s).squeeze(-1)
        weight = (advantage / self.config.temperature).softmax(dim=1)

        def compute_actor_loss(actor: Network) -> Tensor:
            return (weight * (actor(batch.s).tanh() - batch.a).square().mean(dim=2)).sum(dim=1)

        def compute_v_loss(v: Network) -> Tensor:
            return (v(batch.s).squeeze(-1) - batch.r).square().mean(dim=1)

        return {"actor": compute_actor_loss, "v": compute_v_loss}


AGENTS["weighted-bc"] = WeightedBC
