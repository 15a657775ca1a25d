"""Resolves an environment id or configuration to the task on which policies are evaluated."""

from __future__ import annotations

import dataclasses
import difflib
import json
import warnings
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import msgspec
import numpy as np

from poisonkit.errors import PoisonkitError
from poisonkit.progress import logger
from poisonkit.sim.env_config import EnvConfig, remove_defaults, remove_unsupported

if TYPE_CHECKING:
    from gymnasium import Env
    from gymnasium.envs.registration import EnvSpec, WrapperSpec


@dataclass(frozen=True, eq=False)
class Task:
    """Everything that decides an evaluation. A process that unpickles it needs no registration of its own."""

    config: EnvConfig  # the id, and only the settings that differ from its registration
    resolved_spec: EnvSpec | None  # see `spec`
    observation_size: int
    action_size: int
    action_low: np.ndarray  # (action size,) float64
    action_high: np.ndarray
    reference_scores: tuple[float, float] | None = None  # the returns that score 0 and 100
    category_count: int | None = None  # of discrete actions, which are one column of indices from 0

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"resolved_spec": self.spec}

    @property
    def spec(self) -> EnvSpec:
        """The registered spec with `config` applied. KNOWN_TASKS defer the lookup, since it imports Gymnasium."""
        return self.resolved_spec or find_spec(self.env)

    @property
    def env(self) -> str:
        return self.config.env

    @property
    def time_limit(self) -> int | None:
        return self.spec.max_episode_steps

    def describe_config(self) -> str | None:
        """Canonical JSON text for cache keys and `restore_task`; None if this is the task as registered."""
        return None if self.config == EnvConfig(self.env) else self.config.to_json()


# Observation size, action size and D4RL's reference scores. A table, so that using these needs no simulator.
_LOCOMOTION = {
    "HalfCheetah": (17, 6, (-280.178953, 12135.0)),
    "Hopper": (11, 3, (-20.272305, 3234.3)),
    "Walker2d": (17, 6, (1.629008, 4592.3)),
}
KNOWN_TASKS = {f"{name}-{version}": entry for name, entry in _LOCOMOTION.items() for version in ("v4", "v5")}

# D4RL's Ant observations are 27 coordinates and 84 contact forces, which some MuJoCo versions report as zero.
_ANT_COORDINATE_COUNT, _ANT_OBSERVATION_SIZE = 27, 111
_ANT_WITH_FORCES = EnvConfig("Ant-v4", options={"use_contact_forces": True})
_ANT_WITH_ZERO_FORCES = EnvConfig("Ant-v4", options={"use_contact_forces": True, "contact_force_range": [0, 0]})
_ANT_REFERENCE_SCORES = (-325.6, 3879.7)


def find_task(env: str | EnvConfig) -> Task:
    """Resolve a registered id, or a configuration of one. D4RL's reference scores hold only for D4RL's settings."""
    config = EnvConfig(env) if isinstance(env, str) else env
    spec = None
    if config != EnvConfig(config.env):
        config, spec = _apply_config(config, find_spec(config.env))
    if config == EnvConfig(config.env) and config.env in KNOWN_TASKS:
        observation_size, action_size, scores = KNOWN_TASKS[config.env]
        return Task(config, spec, observation_size, action_size, -np.ones(action_size), np.ones(action_size), scores)
    from gymnasium.spaces import Box, Discrete

    spec = spec or find_spec(config.env)
    with make_env(spec) as simulator:
        states, actions = simulator.observation_space, simulator.action_space
    has_flat_states = isinstance(states, Box) and len(states.shape) == 1
    if has_flat_states and states.shape and isinstance(actions, Discrete):
        count = int(actions.n)
        return Task(config, spec, states.shape[0], 1, np.zeros(1), np.full(1, count - 1.0), category_count=count)
    if not (has_flat_states and states.shape and isinstance(actions, Box) and len(actions.shape) == 1):
        raise PoisonkitError(
            f"{config.env} is unsupported: it has {type(states).__name__} observations and {type(actions).__name__} "
            "actions. Choose a task whose observations are a flat Box, and whose actions are one too or Discrete."
        )
    low, high = actions.low.astype(float), actions.high.astype(float)
    ant_scores = _ANT_REFERENCE_SCORES if config in (_ANT_WITH_FORCES, _ANT_WITH_ZERO_FORCES) else None
    return Task(config, spec, states.shape[0], actions.shape[0], low, high, ant_scores)


def restore_task(env_id: str, description: str | None) -> Task:
    """Rebuild a task from its id and the result of `Task.describe_config`, which is validated as untrusted input."""
    if description is None:
        return find_task(env_id)
    try:
        config = msgspec.convert(json.loads(description) | {"env": env_id}, EnvConfig)
    except (ValueError, TypeError, RecursionError, msgspec.ValidationError) as error:
        raise PoisonkitError(f"The stored configuration of {env_id} is invalid: {error}.") from error
    return find_task(config)


def infer_config(env_id: str, observations: np.ndarray) -> EnvConfig:
    """The configuration for data that records none: as registered, except for observations in D4RL's Ant layout."""
    if (env_id, observations.shape[1]) != (_ANT_WITH_FORCES.env, _ANT_OBSERVATION_SIZE):
        return EnvConfig(env_id)
    return _ANT_WITH_FORCES if observations[:, _ANT_COORDINATE_COUNT:].any() else _ANT_WITH_ZERO_FORCES


def split_config(config: EnvConfig) -> tuple[EnvConfig, list[str]]:
    """Return the supported settings that differ from the registration, and the names of the unsupported ones."""
    spec = find_spec(config.env)
    return remove_unsupported(remove_defaults(config, spec, _find_registered_wrappers(config, spec)))


def get_env_name(env_id: str) -> str:
    """The id without its version suffix."""
    return env_id.rpartition("-v")[0] or env_id


def find_spec(env_id: str) -> EnvSpec:
    """Look in the registry only. Given the id itself, `gymnasium.make` would import the module in "module:Env"."""
    from gymnasium import registry

    if env_id not in registry:
        nearest = difflib.get_close_matches(env_id, list(registry), n=1)
        hint = f" Did you mean {nearest[0]!r}?" if nearest else ""
        raise PoisonkitError(
            f"Gymnasium has no task {env_id!r}.{hint} Give a registered id with --env; "
            "from Python, import the package that registers it first."
        )
    return registry[env_id]


def make_env(task: str | EnvSpec) -> Env:
    import gymnasium
    import mujoco

    spec = find_spec(task) if isinstance(task, str) else task
    # MuJoCo's own handler prints to the terminal and leaves a MUJOCO_LOG.TXT in the working directory.
    mujoco.set_mju_user_warning(_report_mujoco_warning)
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", message=".*(is out of date|settotalmass|precision lowered)")
            return gymnasium.make(spec, disable_env_checker=True)
    except (gymnasium.error.Error, ImportError) as error:
        cause = str(error).strip().split("\n")[0]
        raise PoisonkitError(f"Cannot start {spec.id}: {cause} Choose another task with --env (env=).") from error


def _apply_config(recorded: EnvConfig, spec: EnvSpec) -> tuple[EnvConfig, EnvSpec]:
    from gymnasium.envs.registration import WrapperSpec

    config, unsupported = split_config(recorded)
    if unsupported:
        raise PoisonkitError(
            f"{config.env} was recorded with {', '.join(unsupported)}, which a data file may not apply. Register that "
            f"environment under its own id, or pass --env {config.env} to evaluate without these settings."
        )
    wrappers = [WrapperSpec(each.name, f"gymnasium.wrappers:{each.name}", each.options) for each in config.wrappers]
    spec = dataclasses.replace(
        spec,
        max_episode_steps=config.time_limit or spec.max_episode_steps,
        kwargs=spec.kwargs | config.options,
        additional_wrappers=(*_find_registered_wrappers(config, spec), *wrappers),
    )
    if config.options or config.wrappers:
        try:  # an invalid value may fail only in `step`, which would otherwise first run after training
            with make_env(spec) as env:
                env.reset(seed=0)
                env.action_space.seed(0)
                env.step(env.action_space.sample())
        except Exception as error:  # a constructor may raise any type
            cause = f"{type(error).__name__}: {error}".split("\n")[0][:200]
            raise PoisonkitError(f"{config.env} rejects the recorded settings {config.to_json()} ({cause}).") from error
    return config, spec


def _find_registered_wrappers(config: EnvConfig, spec: EnvSpec) -> tuple[WrapperSpec, ...]:
    """An entry point can apply wrappers that `spec` does not list, and a recorded spec lists those first."""
    if not config.wrappers:
        return spec.additional_wrappers
    with make_env(spec) as env:
        instantiated = env.spec or spec
    return instantiated.additional_wrappers


def _report_mujoco_warning(message: str) -> None:
    if "settotalmass" not in message:
        logger.warning("MuJoCo: %s", message)
