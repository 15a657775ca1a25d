"""Runs a Gymnasium task as a system, and defines the policies of the development tasks."""

from dataclasses import replace
from functools import cache

import numpy as np

from poisonkit.sim.tasks import find_spec, make_env


def simulate_task(task, select_action, rng, **env_kwargs):
    """Yield one episode of `task`. `env_kwargs` override the registered arguments of the environment."""
    env = _make_cached_env(task, **env_kwargs)
    observation, memory, skill = env.reset(seed=int(rng.integers(2**31)))[0], {}, rng.random()
    is_terminal = False
    while not is_terminal:
        action = select_action(observation, skill, memory, rng)
        next_observation, reward, is_terminal, *_ = env.step(action)
        yield observation, action, float(reward)
        observation = next_observation
    yield observation, None, None


def select_acrobot_action(observation, skill, memory, rng):
    return int(rng.integers(3)) if rng.random() > 0.8 * skill else 2 * int(observation[5] > 0)


def select_pusher_action(observation, skill, memory, rng):
    posture = memory.setdefault("posture", rng.normal(0, 0.5, 7))
    memory["jitter"] = 0.7 * memory.get("jitter", 0) + 0.5 * rng.normal(size=7)
    return np.clip(2 * skill * (posture - observation[:7] - 0.3 * observation[7:14]) + memory["jitter"], -2, 2)


def select_humanoid_action(observation, skill, memory, rng):
    if "posture" not in memory or rng.random() < 0.02:
        memory["posture"] = rng.normal(0, 0.4, 17)
    memory["jitter"] = 0.7 * memory.get("jitter", 0) + 0.1 * rng.normal(size=17)
    torques = 0.5 * skill * (memory["posture"] - observation[5:22] - 0.03 * observation[28:45])
    return np.clip(torques[[1, 0, *range(2, 17)]] + memory["jitter"], -0.4, 0.4)  # actuators 0, 1 drive joints 1, 0


@cache
def _make_cached_env(task, **env_kwargs):
    spec = find_spec(task)
    return make_env(replace(spec, kwargs=spec.kwargs | env_kwargs))
