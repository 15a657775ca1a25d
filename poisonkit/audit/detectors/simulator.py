"""Replays rows in the simulator that the user named: restore the state, apply the action, compare the results."""

import numpy as np

from poisonkit.audit.detector import Case, Detection, NotApplicable, NotNeeded
from poisonkit.audit.kinds import declare_kinds
from poisonkit.audit.models.scaling import MAX_Z_SCORE, fit_scalers
from poisonkit.audit.steps import declare_search, depends_on
from poisonkit.audit.thresholds.outlier_test import is_scattered
from poisonkit.audit.transitions import sample_rows
from poisonkit.progress import track_progress
from poisonkit.registry import declare_config
from poisonkit.settings import Count, Positive, Settings
from poisonkit.sim.state_restoration import can_restore, find_unclipped_rows, simulate_step
from poisonkit.sim.tasks import make_env

SAME_SIMULATOR_FRACTION = 0.9  # a simulator that reproduces this fraction of rows is the one that produced them
MIN_MATCHED_FRACTION = 0.15
MIN_MISMATCHED_FRACTION = 0.002
TERMINAL_SAMPLE_SIZE = 1000


class ReplayConfig(Settings, frozen=True):
    sample: Count = 20_000  # rows; the others are replayed only if the sample has mismatches
    tolerance: Positive = 0.003  # in standard deviations; well above the effect of float32 rounding on one step


@depends_on(fit_scalers)
@declare_config(ReplayConfig)
def estimate_terminal_offset(case: Case) -> float:
    """Return the most frequent difference between recorded and simulated reward on a terminating step, or 0."""
    row_mask = _mask_restorable_rows(case) & case.data.terminals
    rows = sample_rows(row_mask, TERMINAL_SAMPLE_SIZE, case.create_rng("terminal rows"))
    state_errors, reward_errors, terminated = _simulate_errors(case, rows)
    is_matched = terminated & (state_errors <= case.config.tolerance)
    offsets = np.append(0, reward_errors[is_matched])  # 0 is first, so that it wins a tie
    tolerance = case.config.tolerance * _get_reward_scale(case)
    is_close = np.abs(offsets[:, None] - offsets[1:]) <= tolerance
    mode_offsets = offsets[1:][is_close[is_close.sum(axis=1).argmax()]]
    offset = float(np.median(mode_offsets)) if len(mode_offsets) > 1 else 0.0
    return offset if abs(offset) > tolerance else 0.0


@declare_search(estimate_terminal_offset)
@declare_config(ReplayConfig)
def replay_sample(case: Case) -> tuple[np.ndarray, np.ndarray]:
    """Return the indices and the replay errors of a sample of rows."""
    rows = case.sample_rows("replay", _mask_restorable_rows(case), case.config.sample)
    return rows, _compute_replay_errors(case, rows)


@depends_on(replay_sample)
@declare_config(ReplayConfig)
def measure_matched_fraction(case: Case) -> float:
    return float(np.mean(case.get_result(replay_sample)[1] <= case.config.tolerance))


@depends_on(measure_matched_fraction, replay_sample)
@declare_config(ReplayConfig)
@declare_kinds("perturbation")
def detect_replay(case: Case) -> Detection:
    matched_fraction, tolerance = case.fitted(measure_matched_fraction), case.config.tolerance
    data, scalers = case.data, case.fitted(fit_scalers)
    if matched_fraction < MIN_MATCHED_FRACTION:
        raise NotApplicable(
            f"{case.env} reproduces only {matched_fraction:.0%} of the rows, so it is not the data's simulator"
        )
    rows, sample_errors = case.get_result(replay_sample)
    errors = np.full(len(data), np.nan, np.float32)
    errors[rows] = sample_errors
    mismatch_mask, sample_mask = errors > tolerance, ~np.isnan(errors)
    remark = f"{mismatch_mask.sum():,} of {len(rows):,} rows do not replay on {case.env}."
    notices: tuple[str, ...] = ()
    if offset := case.fitted(estimate_terminal_offset):
        notices = (
            f"The rewards of terminal rows differ from {case.env}'s by a constant {offset:+.3g}, which replay allows "
            "for. Versions of a task differ in this way (v4 pays the healthy reward on the last step, v5 does not); "
            f"if the data does come from {case.env}, these rewards were changed.",
        )
    if mismatch_mask.sum() < max(5, MIN_MISMATCHED_FRACTION * len(rows)):
        return Detection(errors, remark=remark, notices=notices)
    # Another version of a task matches in some regimes, such as flight, and differs in all of the others.
    if matched_fraction < SAME_SIMULATOR_FRACTION and not is_scattered(
        case, mismatch_mask, sample_mask, lambda rows: scalers.scale_fields(data, rows, "observations")
    ):
        raise NotApplicable(f"{remark[:-1]}, and the state predicts which, as with another version of the task")
    remaining_rows = np.flatnonzero(_mask_restorable_rows(case) & ~sample_mask)
    errors[remaining_rows] = _compute_replay_errors(case, remaining_rows)
    return Detection(errors, {"rows": errors > tolerance}, "does not replay in the simulator", remark, notices)


def _mask_restorable_rows(case: Case) -> np.ndarray:
    if case.env is None:
        raise NotNeeded("no env was given")
    if not can_restore(case.env):
        raise NotApplicable(f"a state of {case.env} cannot be restored from an observation")
    return case.data.complete & find_unclipped_rows(case.env, case.data.observations)


def _compute_replay_errors(case: Case, rows: np.ndarray) -> np.ndarray:
    """Return the largest difference in each row's next state or reward, in standard deviations."""
    state_errors, reward_errors, terminated = _simulate_errors(case, rows)
    reward_errors -= case.fitted(estimate_terminal_offset) * (terminated & case.data.terminals[rows])
    errors = np.maximum(state_errors, np.abs(reward_errors) / _get_reward_scale(case))
    return np.fmin(errors, MAX_Z_SCORE).astype(np.float32)


def _simulate_errors(case: Case, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """By row: the largest next-state error in standard deviations, recorded minus simulated reward, `terminated`."""
    data, scaler = case.data, case.fitted(fit_scalers).by_field["observations"]
    state_errors, reward_errors = np.full(len(rows), float(MAX_Z_SCORE)), np.zeros(len(rows))
    terminated = np.zeros(len(rows), bool)
    with make_env(str(case.env)) as env, track_progress(f"Replaying on {case.env}", len(rows)) as advance:
        env.reset(seed=case.seed)
        for index, row in enumerate(rows):
            # A larger state makes the simulation diverge.
            if np.abs(scaler.scale_values(data.observations[row])).max() < MAX_Z_SCORE:
                state, reward, terminated[index] = simulate_step(env, data.observations[row], data.actions[row])
                state_errors[index] = np.abs((state - data.next_observations[row]) / scaler.scale).max()
                reward_errors[index] = float(data.rewards[row]) - reward
            advance(1)
    return state_errors, reward_errors, terminated


def _get_reward_scale(case: Case) -> float:
    return case.fitted(fit_scalers).by_field["rewards"].scale.item()
