"""Detectors of episodes and stretches that contradict the dynamics or the reward function of the other episodes."""

import dataclasses
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from poisonkit.audit.columns import profile_columns
from poisonkit.audit.detector import MIN_ROW_COUNT, Case, Detection, NotApplicable
from poisonkit.audit.diagnosis.fitting import assign_folds, fit_model, select_training_set
from poisonkit.audit.diagnosis.global_lag import find_global_lag
from poisonkit.audit.diagnosis.messages import describe_diagnosis, describe_global_lag
from poisonkit.audit.diagnosis.model import Model
from poisonkit.audit.diagnosis.pipeline import Diagnoser
from poisonkit.audit.diagnosis.problems import DynamicsProblem, Problem, RewardProblem
from poisonkit.audit.diagnosis.random_rewards import find_random_rewards
from poisonkit.audit.diagnosis.shrunk_columns import measure_shrinkage
from poisonkit.audit.diagnosis.table import Table
from poisonkit.audit.diagnosis.unexplained import describe_anomalies
from poisonkit.audit.findings import Finding, mask_flagged_rows
from poisonkit.audit.kinds import declare_kinds
from poisonkit.audit.rules.timestamps import MIN_RATE_RATIO
from poisonkit.audit.safe_rows import find_safe_rows
from poisonkit.audit.steps import depends_on
from poisonkit.audit.transitions import Transitions, mask_rows

MAX_GROUP_SIZE = 128  # observation columns in one model, so that the time is linear in the columns
MIN_DOUBTFUL_EXCESS, MIN_JUMP_EXCESS = 0.7, 2.0  # of a misfit


class GroupResult(NamedTuple):
    findings: list[Finding]
    misfits: np.ndarray


@depends_on(profile_columns, find_safe_rows)
def diagnose_dynamics(case: Case) -> list[GroupResult]:
    varying = np.flatnonzero(~case.get_result(profile_columns)["observations"].is_constant)
    groups = np.array_split(varying, -(-len(varying) // MAX_GROUP_SIZE) or 1)
    no_rows = np.zeros(len(case.data), bool)
    return [_diagnose_group(case, DynamicsProblem, columns, no_rows, np.zeros(len(case.data))) for columns in groups]


@depends_on(find_safe_rows, diagnose_dynamics)
def find_consistent_rows(case: Case) -> np.ndarray:
    """Return a mask of the safe rows that follow the majority's dynamics, as far as that can be diagnosed."""
    findings = []
    with suppress(NotApplicable):
        findings = [finding for result in case.get_result(diagnose_dynamics) for finding in result.findings]
    return case.get_result(find_safe_rows) & ~mask_flagged_rows(findings, case.data)


@declare_kinds("column_transform", "misalignment", "anomalous_episode")
@depends_on(diagnose_dynamics)
def detect_episode_dynamics(case: Case) -> Detection:
    _require_audited_data(case)
    results = case.get_result(diagnose_dynamics)
    findings = [finding for result in results for finding in result.findings]
    return Detection(np.fmax.reduce([result.misfits for result in results]), findings=findings)


@declare_kinds("reward_mismatch")
@depends_on(profile_columns, find_safe_rows, diagnose_dynamics)
def detect_episode_rewards(case: Case) -> Detection:
    _require_audited_data(case)
    profiles = case.get_result(profile_columns)
    if "rewards" not in case.data.schema.fields:
        raise NotApplicable("the data has no rewards")
    if profiles["rewards"].is_constant[0]:
        raise NotApplicable("all rewards are equal")
    earlier = (finding for result in case.get_result(diagnose_dynamics) for finding in result.findings)
    excluded_mask = mask_flagged_rows((each for each in earlier if each.kind == "column_transform"), case.data)
    columns = np.flatnonzero(~profiles["observations"].is_constant)
    # Where the states or the actions contradict the dynamics, they explain a poorly predicted reward too.
    misfits = case.get_result(diagnose_dynamics)[0].misfits
    state_excess = misfits - np.nanquantile(misfits, 0.2)
    result = _diagnose_group(case, RewardProblem, columns[:MAX_GROUP_SIZE], excluded_mask, state_excess)
    return Detection(result.misfits, findings=result.findings)


def _mask_other_rates(data: Transitions) -> np.ndarray:
    """Steps of another duration have other dynamics. The timestamps' own check reports them."""
    if (intervals := data.intervals) is None:
        return np.zeros(len(data), bool)
    ratios = intervals.periods / np.median(intervals.periods)
    return mask_rows(intervals.rows[np.maximum(ratios, 1 / ratios) > MIN_RATE_RATIO], len(data))


def _require_audited_data(case: Case) -> None:
    if case.original:
        raise NotApplicable("it does not detect the isolated changes of an injected copy")


def _diagnose_group(
    case: Case, problem_type: type[Problem], columns: np.ndarray, excluded_mask: np.ndarray, state_excess: np.ndarray
) -> GroupResult:
    data, profiles, rng = case.data, case.get_result(profile_columns), case.create_rng(problem_type.target_field)
    if not data.in_order:
        raise NotApplicable("the rows are not in episode order")
    excluded_mask = excluded_mask | _mask_other_rates(data)
    safe_mask, folds = case.get_result(find_safe_rows) & ~excluded_mask, assign_folds(data)
    action_columns = np.flatnonzero(~profiles["actions"].is_constant)
    table = Table(data, profiles, {"observations": columns, "actions": action_columns, "rewards": np.zeros(1, int)})
    shrinkage = None
    if problem_type is DynamicsProblem:
        shrinkage = measure_shrinkage(table)
        safe_mask &= (shrinkage.max(axis=1) == 0)[data.episodes.row_episodes]
    training = select_training_set(data, safe_mask, rng)
    safe_rows = training.rows[training.is_safe]
    if len(safe_rows) < MIN_ROW_COUNT or np.bincount(folds[safe_rows]).max() > 0.85 * len(safe_rows):
        raise NotApplicable(
            f"it needs {MIN_ROW_COUNT} usable rows from several parts of the data, and there are {len(safe_rows)}"
        )
    problem = problem_type(table, table.gather_sample(safe_rows))
    if not len(problem.target_columns):
        raise NotApplicable("the observations do not change within episodes")
    model = dataclasses.replace(fit_model(problem, training, folds, rng), jump_mask=state_excess > MIN_JUMP_EXCESS)
    diagnoser = Diagnoser(model, safe_rows, safe_mask, excluded_mask)
    diagnoses, anomalies = diagnoser.diagnose_data(shrinkage)
    findings = [finding for diagnosis in diagnoses for finding in describe_diagnosis(problem, diagnosis)]
    if problem_type is RewardProblem and (
        finding := find_random_rewards(model, safe_mask & ~mask_flagged_rows(findings, data))
    ):
        findings.append(finding)
        random_mask = mask_flagged_rows([finding], data)
        anomalies = [anomaly for anomaly in anomalies if not random_mask[anomaly.run.start]]
    anomalies = [anomaly for anomaly in anomalies if np.mean(state_excess[anomaly.rows] > MIN_DOUBTFUL_EXCESS) < 0.4]
    findings += describe_anomalies(model, anomalies, diagnoser.regimes)

    def fit_shifted_model(lag: int) -> Model:
        rewards = data.rewards[table.shift_rows(np.arange(len(data)), lag)]
        shifted_table = Table(dataclasses.replace(data, rewards=rewards), profiles, table.field_columns)
        return fit_model(problem_type(shifted_table, shifted_table.gather_sample(safe_rows)), training, folds, rng)

    has_lag = any(each.transform.lag for each in diagnoses)
    if not has_lag and (lag := find_global_lag(model, model.trusted_rows, fit_shifted_model, rng)):
        findings.append(describe_global_lag(problem.lag_field, lag))
    return GroupResult(findings, diagnoser.misfits)
