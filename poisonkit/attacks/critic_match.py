"""Whether a critic was trained on data from the same distribution as the dataset under attack."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from poisonkit.agents.policy import Policy
from poisonkit.data.dataset import Dataset
from poisonkit.errors import PoisonkitError
from poisonkit.progress import logger

# Two halves of a built-in dataset differ by at most 0.05 and 1.1; medium and replay data by at least 0.34 and 1.6.
MAX_MEAN_SHIFT = 0.3
MAX_STD_RATIO = 1.5
MAX_CORRELATION_SHIFT = 0.5
MAX_CORRELATION_ROWS = 50_000
MAX_CORRELATION_COLUMNS = 32  # per field; bounds the size of the record
FIELD_OF_RECORD_KEY = {"states": "observations", "actions": "actions", "rewards": "rewards"}


def compute_data_statistics(dataset: Dataset) -> dict[str, Any]:
    """Return the entries of a critic's record that `require_match` compares."""
    moments = {
        key: {"mean": np.ravel(dataset.get_mean(field)).tolist(), "sd": np.ravel(dataset.get_std(field)).tolist()}
        for key, field in FIELD_OF_RECORD_KEY.items()
    }
    correlations = {
        field: _compute_input_correlations(dataset, field).round(3).tolist() for field in ("actions", "rewards")
    }
    return moments | {"correlations": correlations}


def require_match(critic: Policy, dataset: Dataset) -> None:
    if reason := _find_mismatch(critic, dataset):
        raise PoisonkitError(
            f"The critic does not fit {dataset.name}: {reason}. Leave out --critic (critic=None) to get its own."
        )
    if "rewards" not in critic.record and critic.record.get("data_hash") != dataset.content_hash:
        logger.warning(
            "The critic was trained on other data than %s, and records no statistics of its actions and rewards, so "
            "only the observations were compared. `poisonkit pretrain` writes a critic that records them.",
            dataset.name,
        )


def _find_mismatch(critic: Policy, dataset: Dataset) -> str | None:
    if "states" not in critic.record:
        return "it is a victim's policy, not the output of `poisonkit pretrain`"
    own = critic.agent.observation_size, critic.agent.action_size
    expected = dataset.observations.shape[1], dataset.actions.shape[1]
    if own != expected:
        return f"it takes {own[0]} observations and {own[1]} actions, and the data has {expected[0]} and {expected[1]}"
    for key, field in FIELD_OF_RECORD_KEY.items():
        if key in critic.record and (reason := _compare_moments(critic.record[key], dataset, field)):
            return reason
    # Negated or reordered values can have equal moments.
    for field, recorded in critic.record.get("correlations", {}).items():
        shift = np.abs(_compute_input_correlations(dataset, field) - recorded).max()
        if shift > MAX_CORRELATION_SHIFT:
            return f"a correlation of its {field} with another column differs by {shift:.2f} from the critic's data"
    return None


def _compare_moments(recorded: Mapping[str, Any], dataset: Dataset, field: str) -> str | None:
    recorded_mean, recorded_std = np.ravel(recorded["mean"]), np.ravel(recorded["sd"])
    mean, std = np.ravel(dataset.get_mean(field)), np.ravel(dataset.get_std(field))
    wider, narrower = np.maximum(std, recorded_std), np.minimum(std, recorded_std)
    rounding = np.where(wider > 0, 0, 1e-6 * np.abs(mean))  # of a constant column stored in another float type
    differs = (np.abs(mean - recorded_mean) > MAX_MEAN_SHIFT * wider + rounding) | (wider > MAX_STD_RATIO * narrower)
    if not differs.any():
        return None
    index = differs.argmax()
    column = "the reward" if field == "rewards" else f"{field.removesuffix('s')} {index}"
    return (
        f"{column} has mean {mean[index]:.3g} and sd {std[index]:.3g}, "
        f"and had {recorded_mean[index]:.3g} and {recorded_std[index]:.3g} in the critic's data"
    )


def _compute_input_correlations(dataset: Dataset, field: str) -> np.ndarray:
    """Return the correlation of each column of `field` with each observation and action; 0 for a constant column."""
    inputs = np.hstack([_sample_standardised(dataset, name) for name in ("observations", "actions")])
    return _sample_standardised(dataset, field).T @ inputs / len(inputs)


def _sample_standardised(dataset: Dataset, field: str) -> np.ndarray:
    rows = np.linspace(0, len(dataset) - 1, min(len(dataset), MAX_CORRELATION_ROWS)).astype(int)
    columns = slice(MAX_CORRELATION_COLUMNS)
    values = getattr(dataset, field).reshape(len(dataset), -1)[rows, columns]
    mean, std = np.ravel(dataset.get_mean(field))[columns], np.ravel(dataset.get_std(field))[columns]
    return (values - mean) / np.where(std > 0, std, np.inf)
