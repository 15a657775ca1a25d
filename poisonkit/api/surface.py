"""Reward surfaces of trained policies."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import msgspec
import numpy as np

from poisonkit.agents.policy import Policy, load_policy
from poisonkit.engine.backends.torch_settings import use_default_torch_settings
from poisonkit.errors import PoisonkitError
from poisonkit.evaluate.reward_surface import SurfacesSummary, SurfaceSummary, compute_flatness, compute_reward_surface
from poisonkit.filesystem import check_output, write_outputs
from poisonkit.plugin_loader import PluginPaths, load_plugins
from poisonkit.progress import logger, track_progress
from poisonkit.report.figures import check_figure_path, is_matplotlib_file
from poisonkit.report.surfaces import write_surfaces
from poisonkit.settings import Count, Seed, parse_value
from poisonkit.sim.tasks import Task, get_env_name, restore_task


@dataclass(frozen=True)
class Surfaces:
    axis: np.ndarray
    returns: np.ndarray  # (policies, y, x)
    summary: dict[str, Any]
    result: SurfacesSummary  # the typed form of `summary`


@use_default_torch_settings()
def surface(
    *runs: Policy | str | Path,
    grid: int = 11,
    radius: float = 1.0,
    episodes: int = 5,
    env: str | None = None,
    seed: int = 0,
    out: str | Path | None = None,
    force: bool = False,
    plugins: PluginPaths = (),
) -> Surfaces:
    """Each of `runs` is a policy, its file, or its run's directory. With `out`, they are plotted on one scale."""
    load_plugins(plugins)
    grid = parse_value(grid, Annotated[int, msgspec.Meta(ge=3, le=101)], "grid")
    if grid % 2 == 0:
        raise PoisonkitError(f"grid cannot be {grid}: it must be odd, so that the trained policy is at its centre.")
    axis = np.linspace(-1, 1, grid) * parse_value(radius, Annotated[float, msgspec.Meta(gt=0, le=100)], "radius")
    episodes, seed = parse_value(episodes, Count, "episodes"), parse_value(seed, Seed, "seed")
    output = None
    if out is not None:
        check_figure_path(Path(out))
        output = check_output(out, force=force, is_own_output=is_matplotlib_file)
    policies = [run if isinstance(run, Policy) else load_policy(run) for run in runs]
    task = _find_common_task(policies, env)
    sizes = {(p.agent.observation_size, p.agent.action_size, p.agent.is_discrete) for p in policies}
    if sizes != {(task.observation_size, task.action_size, bool(task.category_count))}:
        raise PoisonkitError(f"Not every policy has the sizes of {task.env}. Give policies that were trained for it.")

    surfaces = []
    with track_progress("Reward surfaces", len(policies)) as advance:
        for policy in policies:
            returns = compute_reward_surface(policy, task, axis, episodes, seed)
            fields = {**policy.record, **compute_flatness(returns), "returns": returns.tolist()}
            surfaces.append(msgspec.convert(fields, SurfaceSummary))
            advance(1)
    result = SurfacesSummary(task.env, axis.tolist(), episodes, surfaces, str(out) if out else None)
    if output:
        with write_outputs([output]) as [temporary]:
            write_surfaces(result, temporary)
    return Surfaces(axis, np.array([each.returns for each in surfaces]), msgspec.to_builtins(result), result)


def _find_common_task(policies: list[Policy], env: str | None) -> Task:
    """The recorded settings apply to any version of the recorded task, and to no other task."""
    descriptions = set()
    for policy in policies:
        recorded, env_id = policy.agent.env, env or policy.agent.env
        is_same_task = get_env_name(str(recorded)) == get_env_name(str(env_id))
        descriptions.add((env_id, policy.record.get("env_config") if is_same_task else None))
    if len(descriptions) > 1:
        found = "; ".join(sorted(f"{env_id} {config or ''}".strip() for env_id, config in descriptions))
        raise PoisonkitError(f"The policies record different tasks ({found}). Draw their surfaces separately.")
    env_id, config = next(iter(descriptions), (None, None))
    if env_id is None:
        raise PoisonkitError("Surfaces need one or more policies for one known task. Name it with --env (env=).")
    for recorded in sorted({policy.agent.env or env_id for policy in policies} - {env_id}):
        logger.warning("A policy that was trained for %s is evaluated on %s, which `env` names.", recorded, env_id)
    return restore_task(env_id, config)
