"""Turns datasets into members of a population."""

from typing import Any

import numpy as np

from poisonkit.agents.agent import ActorCriticConfig, Agent
from poisonkit.agents.scaling import InputScaling
from poisonkit.data.dataset import Dataset
from poisonkit.data.episodes import NO_ROW
from poisonkit.engine.replay_buffer import TrainingData
from poisonkit.errors import PoisonkitError
from poisonkit.progress import logger


def build_training_rows(agent: Agent[Any], dataset: Dataset, scaling: InputScaling) -> TrainingData:
    """Columns that the engine can store in float32, to be used with `scaling.get_member_constants()`.

    They are not standardised here: each variant of a dataset has its own mean, so no rows would be shared.
    """
    if not dataset.learnable.any():
        raise PoisonkitError(f"No row of {dataset.name} has a next state or is terminal, so nothing can be learned.")
    offset = agent.config.reward_offset if isinstance(agent.config, ActorCriticConfig) else 0
    columns = {
        "observations": scaling.states.shift_and_scale_columns(dataset.observations),
        "actions": scaling.actions.shift_and_scale_columns(dataset.actions),
        "rewards": dataset.rewards + np.float64(offset) if offset else dataset.rewards,
        "next_observations": scaling.states.shift_and_scale_columns(dataset.next_observations),
        "terminals": dataset.terminals,
    }
    if agent.reads_next_actions:
        next_rows = find_next_rows(dataset)
        if (next_rows == NO_ROW).all() and not dataset.terminals.all():
            logger.warning("No row of %s continues another, so %s has no logged next action.", dataset.name, agent.name)
        columns |= {"next_actions": columns["actions"][next_rows], "has_next_actions": next_rows != NO_ROW}
    return TrainingData(columns, dataset.learnable)


def find_next_rows(dataset: Dataset) -> np.ndarray:
    """The row that holds each row's next action, or NO_ROW. In ordered data, a corrupted state breaks no link."""
    links = dataset.compute_row_links()
    return np.where(dataset.episode_ends, NO_ROW, np.arange(1, len(dataset) + 1)) if links.in_order else links.following
