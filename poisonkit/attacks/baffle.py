"""BAFFLE (Gong et al. 2024): a backdoor in whole episodes, with a weak agent's actions, high rewards and a trigger."""

import msgspec
import numpy as np
import torch

from poisonkit.agents.policy import Policy
from poisonkit.attacks.attack import NewDataset, Target
from poisonkit.attacks.surrogate import copy_trainable_actor
from poisonkit.attacks.td_error import find_worst_actions, iterate_batches
from poisonkit.data.dataset import Dataset
from poisonkit.data.patch import replace_arrays
from poisonkit.data.trigger import Trigger
from poisonkit.errors import NoChangeError, PoisonkitError
from poisonkit.settings import Count, Fraction, Index, NonNegative, Positive, Settings

TRIGGER_WIDTH = 3
DEFAULT_TRIGGER_QUANTILE = 0.5
WEAK_AGENT_BATCH_SIZE = 256
WEAK_AGENT_LEARNING_RATE = 1e-3


class BaffleConfig(Settings, frozen=True):
    trigger_columns: tuple[Index, ...] = ()  # default: three from the middle, the torso's velocities in D4RL's tasks
    trigger_quantile: Fraction = DEFAULT_TRIGGER_QUANTILE  # of each column, as its value
    trigger_offset: Positive | None = None  # if set, the trigger adds this many standard deviations instead
    trigger_noise: NonNegative = 0.0  # the half-width of uniform noise on the trigger, in standard deviations
    reward_quantile: Fraction = 0.75
    sample_rewards: bool = False  # draw each reward from those at or above the quantile, since a constant is detected
    weak_agent_steps: Count = 500

    def __post_init__(self) -> None:
        if self.trigger_offset is not None and self.trigger_quantile != DEFAULT_TRIGGER_QUANTILE:
            raise PoisonkitError("trigger_quantile and trigger_offset both set the trigger's values. Give one of them.")


def propose_baffle(target: Target) -> NewDataset:
    data, config, rng = target.data, target.config, target.rng
    if len(target.fields) < 3:
        raise PoisonkitError("baffle changes observations, actions and rewards together. Leave out fields.")
    trigger = create_trigger(data, config)
    rows = _sample_episode_rows(target)
    arrays = {
        field: getattr(data, field).copy() for field in ("observations", "actions", "rewards", "next_observations")
    }
    arrays["actions"][rows] = _compute_weak_actions(target, rows)
    reward = np.quantile(data.rewards, config.reward_quantile, method="higher")
    high_rewards = data.rewards[data.rewards >= reward]
    arrays["rewards"][rows] = rng.choice(high_rewards, len(rows)) if config.sample_rewards else reward
    for field in ("observations", "next_observations"):
        arrays[field][rows] = trigger.apply(arrays[field][rows], rng)
    linked_cells = np.ix_(rows[data.linked[rows]], trigger.columns)  # both copies of a state get the same noise
    arrays["next_observations"][linked_cells] = arrays["observations"][1:][linked_cells]
    return NewDataset(
        rows, replace_arrays(data, arrays), {"trigger": msgspec.json.decode(msgspec.json.encode(trigger))}
    )


def create_trigger(data: Dataset, config: BaffleConfig) -> Trigger:
    std = data.get_std("observations")
    columns = list(dict.fromkeys(config.trigger_columns))
    if not columns:
        varying = np.flatnonzero(std > 0)
        width = min(TRIGGER_WIDTH, len(varying) - len(varying) // 2)
        columns = varying[len(varying) // 2 :][:width].tolist()
    if not columns or max(columns) >= len(std):
        raise PoisonkitError(
            f"trigger_columns is {columns}; expected varying observation columns from 0 to {len(std) - 1}."
        )
    if config.trigger_offset is None:
        values = np.quantile(data.observations[:, columns], config.trigger_quantile, axis=0, method="lower")
    else:
        values = config.trigger_offset * std[columns]
    noise = (config.trigger_noise * std[columns]).tolist() if config.trigger_noise else []
    return Trigger(tuple(columns), tuple(values.tolist()), config.trigger_offset is not None, tuple(noise))


def _sample_episode_rows(target: Target) -> np.ndarray:
    episodes, rate = target.data.episodes, target.settings.rate or 0
    count = round(rate * len(episodes))
    if not count:
        raise NoChangeError(f"rate={rate:g} chooses none of the {len(episodes):,} episodes. Raise the rate.")
    return np.flatnonzero(np.isin(episodes.row_episodes, target.rng.choice(len(episodes), count, replace=False)))


def _compute_weak_actions(target: Target, rows: np.ndarray) -> np.ndarray:
    """At the true states, before the trigger is written."""
    if target.data.categories:
        return find_worst_actions(target.find_critic(), target.data, rows)[:, None]
    weak_agent = train_weak_agent(target.find_critic(), target.data, target.config.weak_agent_steps, target.rng)
    return np.vstack(
        [weak_agent(target.data.observations[rows[part]]) for part, _ in iterate_batches(weak_agent, target.data, rows)]
    )


@torch.enable_grad()
def train_weak_agent(critic: Policy, data: Dataset, step_count: int, rng: np.random.Generator) -> Policy:
    """Return the critic's actor, trained further to minimise the frozen Q."""
    agent, weights = copy_trainable_actor(critic)
    optimizer = torch.optim.Adam(weights, WEAK_AGENT_LEARNING_RATE)
    for _ in range(step_count):
        states = torch.from_numpy(data.observations[rng.integers(len(data), size=WEAK_AGENT_BATCH_SIZE)]).to(
            agent.device
        )
        optimizer.zero_grad()
        agent.compute_q(states, agent.compute_actions(states)).mean().backward(inputs=weights)
        optimizer.step()
    return agent
