"""What identifies a task in the key of a cached result, beyond its id."""

from functools import lru_cache
from typing import Any

from poisonkit.code_hash import hash_code
from poisonkit.sim.tasks import Task, get_env_name

# Gymnasium's own tasks with continuous vector spaces. Their ids fix their registrations.
GYMNASIUM_TASK_NAMES = {
    *("Pendulum", "MountainCarContinuous", "LunarLanderContinuous", "BipedalWalker", "BipedalWalkerHardcore"),
    *("Ant", "HalfCheetah", "Hopper", "Humanoid", "HumanoidStandup", "Pusher", "Reacher", "Swimmer", "Walker2d"),
    *("InvertedPendulum", "InvertedDoublePendulum"),
}


@lru_cache(maxsize=16)
def describe_task(task: Task | None) -> dict[str, Any]:
    """Empty for no task, and for one of Gymnasium's own as it is registered."""
    if task is None:
        return {}
    from gymnasium.envs.registration import load_env_creator

    description, spec = {"env_config": task.describe_config()}, task.spec
    if get_env_name(task.env) not in GYMNASIUM_TASK_NAMES or not str(spec.entry_point).startswith("gymnasium."):
        creator = load_env_creator(spec.entry_point) if isinstance(spec.entry_point, str) else spec.entry_point
        arguments = spec.kwargs, spec.max_episode_steps, spec.additional_wrappers
        description["env_code"] = f"{hash_code(creator)}-{hash_code(arguments)}"
    return {key: value for key, value in description.items() if value is not None}
