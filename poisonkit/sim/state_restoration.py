"""Sets a simulator to the state that an observation describes, for tasks whose observations hold their whole state."""

from collections.abc import Callable
from typing import Any

import numpy as np

from poisonkit.sim.tasks import get_env_name

VELOCITY_CLIP = 10


def _restore_mujoco(env: Any, state: np.ndarray) -> None:
    omitted_count = env.model.nq + env.model.nv - len(state)  # the root's horizontal position, which has no effect
    full_state = np.append(np.zeros(omitted_count), state)
    env.data.qacc_warmstart[:] = 0
    env.set_state(full_state[: env.model.nq], full_state[env.model.nq :])


def _restore_pendulum(env: Any, state: np.ndarray) -> None:
    env.state = np.array([np.arctan2(state[1], state[0]), state[2]])


def _restore_state_attribute(env: Any, state: np.ndarray) -> None:
    env.state = state


_RESTORERS: dict[str, Callable[[Any, np.ndarray], None]] = {
    **dict.fromkeys(("HalfCheetah", "Hopper", "Walker2d", "Swimmer", "InvertedPendulum"), _restore_mujoco),
    "Pendulum": _restore_pendulum,
    "MountainCarContinuous": _restore_state_attribute,
}


def can_restore(env_id: str) -> bool:
    return get_env_name(env_id) in _RESTORERS


def find_unclipped_rows(env_id: str, observations: np.ndarray) -> np.ndarray:
    """Hopper and Walker2d report clipped velocities, and a clipped observation does not determine the state."""
    if get_env_name(env_id) not in ("Hopper", "Walker2d"):
        return np.ones(len(observations), bool)
    return (observations.max(axis=1) < VELOCITY_CLIP) & (observations.min(axis=1) > -VELOCITY_CLIP)


def simulate_step(env: Any, observation: np.ndarray, action: np.ndarray) -> tuple[np.ndarray, float, bool]:
    """Return the next observation, the reward and `terminated`. `env` must have been reset; wrappers are bypassed."""
    _RESTORERS[get_env_name(env.spec.id)](env.unwrapped, observation.astype(float))
    next_observation, reward, terminated, *_ = env.unwrapped.step(action.astype(float))
    return next_observation, float(reward), bool(terminated)
