"""Behaviour cloning: the control that ignores rewards."""

from poisonkit.agents.agent import Agent, AgentConfig, Batch
from poisonkit.engine.learner import Loss, Step
from poisonkit.engine.networks import NetworkSpec


class BCConfig(AgentConfig, frozen=True):
    """L_actor = mean((pi(s) - a)^2)."""


class BC(Agent[BCConfig]):
    name = "bc"
    config_type = BCConfig
    needs_rewards = False
    cost = 0.25

    def networks(self) -> dict[str, NetworkSpec]:
        return {"actor": self.build_actor_spec(self.action_size)}

    def objectives(self, batch: Batch, step: Step) -> dict[str, Loss]:
        return {"actor": lambda actor: (actor(batch.s).tanh() - batch.a).square().mean(dim=(1, 2))}
