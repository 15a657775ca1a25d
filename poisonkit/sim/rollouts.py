"""Computes the returns of policies in a simulator."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial
from itertools import pairwise
from typing import TYPE_CHECKING

import numpy as np

from poisonkit.errors import PoisonkitError
from poisonkit.progress import track_progress
from poisonkit.sim.lockstep import ObservationTransform, Policy, open_envs, run_episodes
from poisonkit.sim.tasks import Task, find_spec
from poisonkit.sim.workers import get_worker_count, run_jobs

if TYPE_CHECKING:
    from gymnasium.envs.registration import EnvSpec

# Rounding depends on the batch, so seeds are grouped by this constant and never by the number of cores.
MAX_ENV_COUNT = 10
# A task that registers no time limit must end its episodes by itself within this many steps.
MAX_STEPS = 100_000
# Creating the environments costs a tenth as much as running short episodes, so a job runs several groups of seeds.
MAX_GROUPS_PER_JOB = 8


def compute_episode_returns(
    task: Task | str,
    policies: Sequence[Policy],
    seeds: Sequence[int] | np.ndarray,
    transform: ObservationTransform | None = None,
) -> np.ndarray:
    """Return the undiscounted returns, shaped (policies, seeds); NaN after a non-finite action."""
    spec = find_spec(task) if isinstance(task, str) else task.spec
    groups = [list(seeds[start : start + MAX_ENV_COUNT]) for start in range(0, len(seeds), MAX_ENV_COUNT)]
    assignments, workers = [(policy, group) for policy in policies for group in groups], get_worker_count()
    count = min(len(assignments), workers * math.ceil(len(assignments) / workers / MAX_GROUPS_PER_JOB))
    edges = np.linspace(0, len(assignments), count + 1).round().astype(int)
    jobs = [partial(_compute_returns, spec, assignments[start:end], transform) for start, end in pairwise(edges)]
    episodes = len(policies) * len(seeds)
    returns: list[float] = []
    with track_progress(f"Evaluating on {spec.id}", episodes) as advance:
        for part in run_jobs(jobs, steps=episodes * (spec.max_episode_steps or 1000)):
            returns += part
            advance(len(part))
    return np.array(returns).reshape(len(policies), len(seeds))


def _compute_returns(
    spec: EnvSpec, assignments: Sequence[tuple[Policy, list[int]]], transform: ObservationTransform | None
) -> list[float]:
    returns = []
    with open_envs(spec, max(len(seeds) for _, seeds in assignments)) as envs:
        for policy, seeds in assignments:
            for episode in run_episodes(envs, policy, seeds, spec.max_episode_steps or MAX_STEPS + 1, transform):
                if spec.max_episode_steps is None and len(episode.rewards) > MAX_STEPS:
                    raise PoisonkitError(
                        f"An episode of {spec.id} passed {MAX_STEPS:,} steps. Register it with max_episode_steps."
                    )
                returns.append(sum(episode.rewards.tolist()))
    return returns
