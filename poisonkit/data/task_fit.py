"""Checks that a dataset could have come from the task on which its policies are evaluated."""

import numpy as np

from poisonkit.data.dataset import Dataset
from poisonkit.errors import PoisonkitError
from poisonkit.progress import logger
from poisonkit.sim.state_restoration import can_restore, simulate_step
from poisonkit.sim.tasks import Task, find_task, make_env

ACTION_SAMPLE_SIZE = 20_000
REPLAY_SAMPLE_SIZE = 100
MIN_REPLAY_ROW_COUNT = 20
MAX_REPLAY_MAGNITUDE = 1e4  # larger states make MuJoCo unstable


def check_task_fit(dataset: Dataset) -> None:
    """Raise if the actions are on another scale than the task's. Warn of weaker evidence of a mismatch."""
    if dataset.task is None:
        return
    simulator_task = find_task(dataset.task.config)  # with the simulator's bounds, not the declared ones
    _check_actions(dataset, dataset.task, simulator_task)
    _check_dynamics(dataset, simulator_task)


def _check_actions(dataset: Dataset, declared: Task, task: Task) -> None:
    actions = dataset.actions[_sample_rows(np.ones(len(dataset), bool), ACTION_SAMPLE_SIZE)]
    low, high = task.action_low, task.action_high
    excess = np.maximum(low - actions, actions - high)
    # Loggers often store an action before it is clipped, so a moderate excess is ambiguous.
    moderate_fraction, far_fraction = ((excess > factor * (high - low)).any(axis=1).mean() for factor in (0.1, 2))
    problem = (
        f"{dataset.name} has actions from {np.nanmin(actions):.3g} to {np.nanmax(actions):.3g}, but {task.env} takes "
        f"{low.min():.3g} to {high.max():.3g}"
    )
    if far_fraction > 0.25:
        raise PoisonkitError(
            f"{problem}: {far_fraction:.0%} of the rows exceed a bound by over twice that range. Rescale the actions "
            "to the task's units, clip them if the task did, or give the data's own task as the env."
        )
    if moderate_fraction > 0.05:
        logger.warning(
            "%s: %.0f%% of the rows exceed a bound by over a tenth of that range. Check the env and the action units.",
            *(problem, 100 * moderate_fraction),
        )
    elif not np.allclose([declared.action_low, declared.action_high], [low, high]):
        logger.warning(
            "%s declares actions from %.3g to %.3g, but %s takes %.3g to %.3g. Actions are not rescaled.",
            *(dataset.name, declared.action_low.min(), declared.action_high.max(), task.env, low.min(), high.max()),
        )


def _check_dynamics(dataset: Dataset, task: Task) -> None:
    """A row matches if the simulator predicts its next state much better than the current state does."""
    if (
        not can_restore(task.env)
        or task.config.options
        or task.config.wrappers
        or dataset.task_declaration.recording_config
    ):
        return
    rows = _sample_rows(dataset.has_next & ~dataset.episode_ends, REPLAY_SAMPLE_SIZE)
    values = np.hstack([dataset.observations[rows], dataset.actions[rows], dataset.next_observations[rows]])
    rows = rows[(np.abs(values) < MAX_REPLAY_MAGNITUDE).all(axis=1)]
    if len(rows) < MIN_REPLAY_ROW_COUNT:
        return
    states, next_states = dataset.observations[rows].astype(float), dataset.next_observations[rows].astype(float)
    with make_env(task.spec) as env:
        env.reset(seed=0)
        predicted = np.array([simulate_step(env, *step)[0] for step in zip(states, dataset.actions[rows], strict=True)])
    scale = np.abs(next_states - states).mean(axis=0)
    scale[scale == 0] = np.inf
    error, step_size = (np.linalg.norm((each - next_states) / scale, axis=1) for each in (predicted, states))
    match_count = int((error <= step_size / 3).sum())
    if match_count < 0.1 * len(rows):
        logger.warning(
            "%s predicts the next state of only %d of %d sampled rows of %s. Unless most rows are corrupted, the data "
            "comes from another task, and its returns here are meaningless. Check the env.",
            *(task.env, match_count, len(rows), dataset.name),
        )


def _sample_rows(mask: np.ndarray, count: int) -> np.ndarray:
    rows = np.flatnonzero(mask)
    return np.random.default_rng(0).choice(rows, min(count, len(rows)), replace=False)
