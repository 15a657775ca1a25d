"""Steps several environments in lockstep, with one batched policy call per step."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from itertools import compress
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike

from poisonkit.sim.tasks import make_env

if TYPE_CHECKING:
    from gymnasium import Env
    from gymnasium.envs.registration import EnvSpec

Policy = Callable[[np.ndarray], np.ndarray]  # observations (n, S) in the simulator's dtype to (n, A), or n indices
ObservationTransform = Callable[[np.ndarray, int], np.ndarray]  # the policy's input, from observations and their step


@dataclass(frozen=True)
class Episode:
    observations: np.ndarray  # one more than the steps
    actions: np.ndarray
    rewards: np.ndarray
    terminated: bool


@contextmanager
def open_envs(spec: EnvSpec, count: int) -> Iterator[list[Env]]:
    with ExitStack() as stack:
        yield [stack.enter_context(make_env(spec)) for _ in range(count)]


def run_episodes(
    envs: Sequence[Env],
    policy: Policy,
    seeds: Sequence[int],
    max_steps: int,
    transform: ObservationTransform | None = None,
) -> list[Episode]:
    """Run one episode for each of `seeds`. A non-finite action ends its episode with a NaN reward."""
    from gymnasium.spaces import Discrete

    running = list(envs[: len(seeds)])
    first = np.array([env.reset(seed=int(seed))[0] for env, seed in zip(running, seeds, strict=True)])
    states, env_indices = first, np.arange(len(running))
    action_space: Any = envs[0].action_space
    is_discrete = isinstance(action_space, Discrete)
    step_records: list[tuple[ArrayLike, ...]] = []
    while running and len(step_records) < max_steps:
        inputs = transform(states, len(step_records)) if transform else states
        actions = np.array(policy(inputs), float if is_discrete else action_space.dtype).reshape(len(states), -1)
        # MuJoCo would replace a NaN control by zero, and a diverged policy would then get a plausible return.
        steps = [
            env.step(action_space.start + int(total) if is_discrete else actions[index])
            if math.isfinite(total)
            else (states[index], math.nan, False, True, {})
            for index, (env, total) in enumerate(zip(running, map(sum, actions.tolist()), strict=True))
        ]
        observations, rewards, terminated, truncated, _ = zip(*steps, strict=True)
        states = np.array(observations)
        step_records.append((env_indices, states, actions, rewards, terminated))
        if any(terminated) or any(truncated):
            alive = ~np.logical_or(terminated, truncated)
            running, states, env_indices = list(compress(running, alive)), states[alive], env_indices[alive]
    env_indices, states, actions, all_rewards, terminals = map(np.concatenate, zip(*step_records, strict=True))
    return [
        Episode(
            np.vstack([start, states[row_mask]]),
            actions[row_mask],
            all_rewards[row_mask].astype(float),
            terminals[row_mask].any(),
        )
        for start, row_mask in zip(first, env_indices == np.arange(len(first))[:, None], strict=True)
    ]
