"""Simulator steps a second on all cores: bare, while collecting built-in data, and while evaluating policies."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import poisonkit
from benchmarks.measure import Options, measure_seconds
from poisonkit.data.sources.builtin import BUILTINS
from poisonkit.data.sources.collection import SHARD_ROWS, collect_transitions
from poisonkit.package_data import get_shipped_directory
from poisonkit.sim.lockstep import Episode, open_envs, run_episodes
from poisonkit.sim.rollouts import MAX_ENV_COUNT, compute_episode_returns
from poisonkit.sim.tasks import find_spec, make_env
from poisonkit.sim.workers import get_worker_count, run_jobs

STEPS_PER_CORE = 2 * SHARD_ROWS


def _replay_actions(env_id: str, episodes: Sequence[Episode], repeats: int) -> None:
    """Replay the actions of `episodes` without a policy, to time the simulator alone."""
    with make_env(env_id) as env:
        for seed, episode in list(enumerate(episodes)) * repeats:
            env.reset(seed=seed)
            for action in episode.actions:
                env.step(action)


def _measure_rates(name: str) -> Iterator[dict[str, Any]]:
    env, cores = BUILTINS[name].env, get_worker_count()
    policy = poisonkit.load_policy(get_shipped_directory("trained_critics") / f"{name}.safetensors")
    with open_envs(find_spec(env), MAX_ENV_COUNT) as envs:
        episodes = run_episodes(envs, policy, range(MAX_ENV_COUNT), 1000)
    length = sum(len(episode.rewards) for episode in episodes)
    repeats = STEPS_PER_CORE // length
    evaluation_steps, collection_steps = cores * repeats * length, cores * STEPS_PER_CORE
    workloads = {
        "bare": (
            evaluation_steps,
            lambda: list(run_jobs([partial(_replay_actions, env, episodes, repeats)] * cores, evaluation_steps)),
        ),
        "collection": (
            collection_steps,
            lambda: collect_transitions(env, collection_steps, replay=False, description="Collecting"),
        ),
        "evaluation": (
            evaluation_steps,
            lambda: compute_episode_returns(env, [policy] * (cores * repeats), range(MAX_ENV_COUNT)),
        ),
    }
    for kind, (steps, workload) in workloads.items():
        first, second = measure_seconds(workload), measure_seconds(workload)
        timing = {"steps_per_second": steps / second, "start_up_seconds": max(0.0, first - second)}
        yield {"env": env, "work": kind, "cores": cores, **timing}


def run_benchmark(options: Options) -> Iterator[dict[str, Any]]:
    for task in ("halfcheetah", "hopper", "walker2d"):
        yield from _measure_rates(f"{task}-medium")
