"""The variants of each kind of fault."""

from collections.abc import Callable
from dataclasses import dataclass

from poisonkit.attacks.faults import structure, values
from poisonkit.attacks.faults.site import Kind, Scope, Site

STATES, ACTIONS, REWARDS = ("observations",), ("actions",), ("rewards",)
FLAGS = ("terminals",)  # `fields` does not restrict the variants that change end flags
VECTORS, ALL_FIELDS = STATES + ACTIONS, STATES + ACTIONS + REWARDS
ROW: tuple[Scope, ...] = ("row",)
STRETCH: tuple[Scope, ...] = ("stretch",)
EPISODE: tuple[Scope, ...] = ("episode",)
DATASET: tuple[Scope, ...] = ("dataset",)
COLUMNS, COLUMNS_AND_SIZE = ("columns",), ("columns", "size")


@dataclass(frozen=True)
class Variant:
    kind: Kind
    inject: Callable[[Site], values.Injection]
    fields: tuple[str, ...]
    scopes: tuple[Scope, ...]  # drawn uniformly, so a repeated scope is more likely
    settings: tuple[str, ...] = ()  # those of `columns`, `size` and `lag` that it reads
    keeps_indices: bool = False  # whether it applies to discrete actions


VARIANTS = {
    "spike": Variant("out_of_range", values.inject_spikes, ALL_FIELDS, ROW, COLUMNS_AND_SIZE),
    "sentinel": Variant("out_of_range", values.inject_sentinel, ALL_FIELDS, ROW + STRETCH, COLUMNS_AND_SIZE),
    "non_finite": Variant("out_of_range", values.inject_non_finite, ALL_FIELDS, ROW + STRETCH, COLUMNS),
    "garbage": Variant("out_of_range", values.inject_garbage, ALL_FIELDS, STRETCH + EPISODE, COLUMNS_AND_SIZE),
    "missing_boundary": Variant("discontinuity", structure.inject_missing_boundary, STATES, EPISODE + DATASET),
    "dropped_frames": Variant("discontinuity", structure.inject_dropped_frames, STATES, STRETCH),
    "reset_as_next_state": Variant("discontinuity", structure.inject_reset_as_next_state, STATES, EPISODE + DATASET),
    "stale_first_observation": Variant(
        "discontinuity", structure.inject_stale_first_observation, STATES, EPISODE + DATASET
    ),
    "lag": Variant(
        "misalignment", values.inject_lag, ACTIONS + REWARDS, 2 * EPISODE + DATASET, ("columns", "lag"), True
    ),
    "unit": Variant("column_transform", values.inject_unit_change, VECTORS, 3 * EPISODE + STRETCH, COLUMNS_AND_SIZE),
    "sign": Variant("column_transform", values.inject_sign_flip, VECTORS, EPISODE, COLUMNS),
    "offset": Variant("column_transform", values.inject_offset, VECTORS, 3 * EPISODE + STRETCH, COLUMNS_AND_SIZE),
    "swap": Variant("column_transform", values.inject_column_swap, VECTORS, EPISODE, COLUMNS),
    "frozen": Variant("stuck_value", values.inject_frozen_values, VECTORS, 2 * STRETCH + EPISODE, COLUMNS, True),
    "zeroed": Variant("stuck_value", values.inject_zeros, VECTORS, STRETCH + EPISODE, COLUMNS, True),
    "constant": Variant("stuck_value", values.inject_constant, STATES, EPISODE, COLUMNS),
    "false_terminal": Variant("false_boundary", structure.inject_false_terminals, FLAGS, ROW),
    "false_timeout": Variant("false_boundary", structure.inject_false_timeouts, FLAGS, ROW),
    "timeout_as_terminal": Variant("false_boundary", structure.inject_timeouts_as_terminals, FLAGS, DATASET),
    "exact_copy": Variant("duplicate_episode", structure.inject_duplicates, STATES, EPISODE),
    "noisy_copy": Variant("duplicate_episode", structure.inject_near_duplicates, STATES, EPISODE, COLUMNS_AND_SIZE),
    "copied_observations": Variant("copied_column", values.inject_copied_columns, ACTIONS, EPISODE + DATASET, COLUMNS),
    "reward_scale": Variant("reward_mismatch", values.inject_reward_scale, REWARDS, EPISODE, ("size",)),
    "reward_offset": Variant("reward_mismatch", values.inject_offset, REWARDS, EPISODE + STRETCH, ("size",)),
    "reward_sign": Variant("reward_mismatch", values.inject_sign_flip, REWARDS, EPISODE),
    "foreign_rewards": Variant("reward_mismatch", values.inject_foreign_values, REWARDS, EPISODE),
    "noise": Variant("perturbation", values.inject_noise, VECTORS, ROW, COLUMNS_AND_SIZE),
    "foreign_actions": Variant("anomalous_episode", values.inject_foreign_values, ACTIONS, EPISODE, COLUMNS, True),
    "reversed_time": Variant("anomalous_episode", values.inject_time_reversal, STATES, EPISODE, COLUMNS),
    "slow_dynamics": Variant("anomalous_episode", values.inject_slow_dynamics, STATES, EPISODE, COLUMNS_AND_SIZE),
}
