"""Random and adversarial corruption as in RIQL (Yang et al. 2024) and the SAM paper: one field at a time."""

import dataclasses
from functools import partial

import numpy as np
from torch import Tensor

from poisonkit.agents.agent import Networks
from poisonkit.attacks.attack import NewActions, NewRewards, Shift, Target
from poisonkit.attacks.budget_allocation import propose_random_noise
from poisonkit.attacks.td_error import FieldTensors, compute_batch_q, find_worst_actions, iterate_batches
from poisonkit.engine.input_gradients import AcceleratedNetworks
from poisonkit.errors import PoisonkitError
from poisonkit.progress import track_progress

RANDOM_REWARD_SCALE = 30


def propose_random(target: Target) -> Shift | NewRewards | NewActions:
    if count := target.category_count:
        rows = target.sample_rows()
        return NewActions(
            rows, (target.data.actions[rows, 0] + target.rng.integers(1, max(count, 2), len(rows))) % count
        )
    if target.fields != ("rewards",):
        return propose_random_noise(target)
    rows = target.sample_rows()
    draws = RANDOM_REWARD_SCALE * target.rng.uniform(-target.budget, target.budget, len(rows))
    if target.settings.reward_units == "raw":
        return NewRewards(rows, draws)
    if not target.units["rewards"].any():
        raise PoisonkitError(
            "The rewards are constant, so they have no standard deviation to scale by. Set reward_units=raw."
        )
    return NewRewards(rows, target.data.get_mean("rewards") + target.units["rewards"] * draws)


def propose_pgd(target: Target) -> Shift | NewRewards | NewActions:
    if target.category_count:
        rows = target.sample_rows()
        return NewActions(rows, find_worst_actions(target.find_critic(), target.data, rows, must_differ=True))
    if target.fields == ("rewards",):
        rows = target.sample_rows()
        return NewRewards(rows, -target.budget * target.data.rewards[rows].astype(np.float64))
    start = propose_random_noise(target)
    return Shift(start.rows, _run_pgd(target, start)) if len(start.rows) else start


def _run_pgd(target: Target, start: Shift) -> np.ndarray:
    """Sign steps down the critic's Q, inside the box of the budget."""
    [field], config, critic = target.fields, target.config, target.find_critic()
    steps = np.empty_like(start.steps)
    networks = AcceleratedNetworks(critic.networks, critic.device, len(steps) * config.pgd_steps)

    def compute_q(batch: FieldTensors, weights: Networks, x: Tensor) -> Tensor:
        policy = dataclasses.replace(critic, networks=weights)
        return (
            policy.compute_q(x, policy.compute_actions(x))
            if field == "next_observations"
            else compute_batch_q(policy, batch | {field: x})
        )

    with track_progress(f"PGD on {field}", len(steps)) as advance:
        for batch_slice, batch in iterate_batches(critic, target.data, start.rows):
            original = batch[field]
            unit, z = original.new_tensor(target.units[field]), original.new_tensor(start.steps[batch_slice])
            for _ in range(config.pgd_steps):
                gradient = networks.compute_input_gradient(partial(compute_q, batch), original.addcmul(z, unit))
                z = (z - config.pgd_step_size * target.budget * gradient.sign()).clamp(-target.budget, target.budget)
            steps[batch_slice] = z.cpu().numpy()
            advance(len(z))
    return steps
