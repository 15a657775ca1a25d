"""A critic's actor as a surrogate for the victim's policy."""

import dataclasses

from torch import Tensor

from poisonkit.agents.policy import Policy
from poisonkit.errors import PoisonkitError


def copy_trainable_actor(critic: Policy) -> tuple[Policy, list[Tensor]]:
    """Return `critic` with a copy of its actor, and the copy's weights, which require gradients."""
    if critic.agent.acting_networks != ("actor",):
        raise PoisonkitError(
            f"This attack trains the critic's actor, but {critic.agent.name} selects actions with the networks "
            f"{', '.join(critic.agent.acting_networks)}; expected the actor alone. Use an iql critic."
        )
    actor = critic.networks["actor"]
    weights = [weight.detach().clone().requires_grad_() for weight in actor.weights]
    return dataclasses.replace(critic, networks={**critic.networks, "actor": actor.with_weights(weights)}), weights
