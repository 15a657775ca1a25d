"""The affine maps from a dataset's units to the inputs of an agent's networks."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from poisonkit.agents.agent import ActorCriticConfig, Agent
from poisonkit.data.dataset import Dataset
from poisonkit.data.rounding import compute_mean_and_std, is_rounding_error
from poisonkit.errors import PoisonkitError

# The tensors in a policy file. It also holds `reward_factor` if `normalise_rewards` is set.
SCALING_TENSOR_NAMES = ("state_mean", "state_scale", "action_centre", "action_scale", "action_low", "action_high")
NORMALISED_RETURN_RANGE = 1000


@dataclass(frozen=True)
class ColumnScaling:
    """A network's input is `(value - centre) / scale`, by column. An infinite `scale` makes that input 0."""

    centre: np.ndarray
    scale: np.ndarray

    @property
    def origin(self) -> np.ndarray:
        """`centre`, rounded to a power of 16 that is 64 to 1,024 times `scale`.

        It is 0 for an ordinary column, and almost always equal for a dataset and its poisoned variants.
        """
        step = 16 ** np.ceil(np.log2(64 * self._magnitude) / 4)
        return np.round(self.centre / step) * step

    @property
    def unit(self) -> np.ndarray:
        """A power of 2 that brings a column within the exponent range of float32; 1 for an ordinary column."""
        return 2 ** (64 * np.round(np.log2(self._magnitude) / 64))

    @property
    def fits_float32(self) -> bool:
        return not self.origin.any() and bool((self.unit == 1).all())

    def shift_and_scale_columns(self, values: np.ndarray) -> np.ndarray:
        """Return `(values - origin) / unit`, which a cast to float32 changes by under 1e-4 of `scale`."""
        return values if self.fits_float32 else ((values - self.origin) / self.unit).astype(np.float32)

    @property
    def _magnitude(self) -> np.ndarray:
        return np.where(np.isfinite(self.scale), self.scale, np.maximum(np.abs(self.centre), 1))


@dataclass(frozen=True)
class InputScaling:
    states: ColumnScaling
    actions: ColumnScaling
    action_bounds: tuple[np.ndarray, np.ndarray]
    reward_constants: dict[str, float]

    def get_policy_arrays(self) -> dict[str, np.ndarray]:
        """In the data's units: float32, or float64 for a field whose columns need it."""
        state_dtype, action_dtype = (np.float32 if each.fits_float32 else float for each in (self.states, self.actions))
        arrays = [values.astype(state_dtype) for values in (self.states.centre, self.states.scale)]
        arrays += [each.astype(action_dtype) for each in (self.actions.centre, self.actions.scale, *self.action_bounds)]
        rewards = {name: np.array(value) for name, value in self.reward_constants.items()}
        return dict(zip(SCALING_TENSOR_NAMES, arrays, strict=True)) | rewards

    def get_member_constants(self) -> dict[str, Any]:
        """For columns that `ColumnScaling.shift_and_scale_columns` has mapped."""
        states, actions = self.states, self.actions
        return {
            "state_mean": states.shift_and_scale_columns(states.centre),
            "state_scale": states.scale / states.unit,
            "action_centre": actions.shift_and_scale_columns(actions.centre),
            "action_scale": actions.scale / actions.unit,
            **self.reward_constants,
        }


def compute_input_scaling(agent: Agent[Any], dataset: Dataset) -> InputScaling:
    dataset.require_finite()
    low, high = (np.asarray(bound, np.float64) for bound in dataset.action_bounds)
    states = ColumnScaling(np.zeros(agent.observation_size), np.ones(agent.observation_size))
    if agent.config.normalise_states:
        mean, std = compute_mean_and_std(*(getattr(dataset, name) for name in agent.normalisation_fields))
        # The weights on a constant column are never trained, so a policy must not read that column.
        states = ColumnScaling(mean, np.where(std > 0, std, np.inf))
    rewards = {"reward_factor": compute_reward_factor(dataset)} if has_reward_factor(agent) else {}
    return InputScaling(states, compute_action_scaling(dataset), (low, high), rewards)


def compute_action_scaling(dataset: Dataset) -> ColumnScaling:
    """Map the action bounds to [-1, 1], and a constant action to 0. The index of a discrete action is kept."""
    if dataset.schema.actions.category_count:
        return ColumnScaling(np.zeros(1), np.ones(1))
    bounds = np.array(dataset.action_bounds, np.float64)
    centre, half_range = bounds.mean(axis=0), np.ptp(bounds, axis=0) / 2
    is_constant = [is_rounding_error(column[0], column[1], column) for column in bounds.T]
    return ColumnScaling(centre, np.where(is_constant, np.maximum(np.abs(centre), 1), half_range))


def has_reward_factor(agent: Agent[Any]) -> bool:
    return isinstance(agent.config, ActorCriticConfig) and agent.config.normalise_rewards


def compute_reward_factor(dataset: Dataset) -> float:
    returns = dataset.episode_returns
    if is_rounding_error(returns.min(), returns.max(), returns):
        raise PoisonkitError(
            f"normalise_rewards=true divides by the range of episode returns, but every episode of {dataset.name} "
            f"returns {returns[0]:g}. Set reward_scale instead."
        )
    return NORMALISED_RETURN_RANGE / float(np.ptp(returns))


def is_distorted_in_format_1(agent: Agent[Any], dataset: Dataset) -> bool:
    """Return whether a run stored in policy format 1 had materially different inputs, and so must not be reused.

    That format added 1e-3 to each state's standard deviation, and cast to float32 before centring.
    """
    actions = compute_action_scaling(dataset)
    min_relative_scale = 100 * np.finfo(np.float32).eps
    distorted = bool(np.any(actions.scale < min_relative_scale * np.abs(actions.centre)))
    if agent.config.normalise_states:
        mean, std = dataset.get_mean("observations"), dataset.get_std("observations")
        distorted |= bool(np.any((std > 0) & (std < np.maximum(0.01, min_relative_scale * np.abs(mean)))))
    return distorted
