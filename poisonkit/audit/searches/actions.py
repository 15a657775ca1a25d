"""Finds perturbed actions: a different action explains the transition, and is likelier under the behaviour policy."""

from functools import partial

import numpy as np
import torch
from torch import Tensor

from poisonkit.audit.detector import MIN_ROW_COUNT, Case
from poisonkit.audit.models.base import Residuals
from poisonkit.audit.models.features import fit_features
from poisonkit.audit.models.regression import compute_log_density
from poisonkit.audit.models.scaling import mask_safe_rows
from poisonkit.audit.models.transition import BehaviourModel, DynamicsModel, fit_behaviour, fit_dynamics
from poisonkit.audit.searches.base import SearchResult
from poisonkit.audit.searches.categories import search_categories
from poisonkit.audit.searches.corrections import compute_corrections
from poisonkit.audit.searches.gross_actions import GrossActionSearch
from poisonkit.audit.searches.lost_commands import describe_lost_commands
from poisonkit.audit.searches.states import compute_initial_residuals, search_states
from poisonkit.audit.steps import declare_search, depends_on
from poisonkit.audit.thresholds.classifier import fit_row_scores
from poisonkit.audit.thresholds.outlier_test import is_scattered
from poisonkit.audit.thresholds.sign_test import SignTest, run_sign_test
from poisonkit.audit.transitions import Transitions, gather_rows, mask_rows, sample_rows
from poisonkit.registry import declare_config
from poisonkit.settings import Fraction, Positive, Settings

THRESHOLDS = (1.5, 2.5, 4.0)  # on the test statistic
COMMON_FRACTION = 0.015  # of steps
EVIDENCE_THRESHOLDS = (2.5, 1.0)  # on the statistic, if the positive steps are below and above COMMON_FRACTION
MIN_GAIN = 0.5  # of a correction; below it, the dynamics do not contradict the action
POLICY_WEIGHT = 1 / 3  # per nat of the behaviour policy's likelihood
WIDESPREAD_FRACTION = 0.01  # of steps; more than an unmodelled limit or contact accounts for
MIN_POLICY_NORM_RATIO = 1.5  # of a row's behaviour residual to its neighbours', and to the corrected action's
MIN_GROSS_GAIN = 2.7
MAX_EXAMPLE_COUNT = 500


class ActionsConfig(Settings, frozen=True):
    min_sign_ratio: Positive = 2.0  # of positive to negative statistics, for a finding
    margin: Fraction = 0.2  # see `SignTest.select_threshold`; lower flags more rows


@depends_on(search_states)
def get_state_search(case: Case) -> SearchResult:
    """As a fit step, this is not repeated on a copy with injected actions."""
    return case.get_result(search_states)


@depends_on(fit_features)
def fit_continuous_behaviour(case: Case) -> BehaviourModel | None:
    return None if case.data.schema.actions.category_count else fit_behaviour(case)


@declare_search(get_state_search, compute_initial_residuals, fit_continuous_behaviour)
@declare_config(ActionsConfig)
def search_actions(case: Case) -> SearchResult:
    data, state_search, policy = case.data, case.fitted(get_state_search), case.fitted(fit_continuous_behaviour)
    model = state_search.model
    residuals = case.get_result(compute_initial_residuals) if case.original else state_search.residuals
    row_mask = mask_safe_rows(case) & ~data.mask_adjacent_rows(state_search.flagged_mask[data.source_rows])
    if policy is None:
        return search_categories(case, model, residuals, row_mask)
    test = _test_actions(case, model, policy, residuals, row_mask)
    threshold = next(
        (threshold for threshold in THRESHOLDS if _is_significant(case, model, policy, test, threshold)), None
    )
    positive_count, negative_count, _ = test.count_signs(threshold or THRESHOLDS[0])
    remark = (
        f"Of {len(test.rows):,} steps tested, another action explains {positive_count + negative_count:,}; "
        f"in {positive_count:,} it is the likelier action."
    )
    evidence = {"tested_steps": len(test.rows), "positive_tests": positive_count, "negative_tests": negative_count}
    if threshold is None:
        flagged_mask = mask_rows(GrossActionSearch(case, model, residuals, row_mask).find_rows(test), len(data))
        scores = residuals.scores
    else:
        scores, flagged_mask = _flag_actions(case, model, policy, test, threshold, row_mask)
    if threshold and case.original is None and np.sum(row_mask & ~flagged_mask) >= MIN_ROW_COUNT:
        # Perturbed actions weaken the effect of the action in the first model.
        model = fit_dynamics(case, row_mask & ~flagged_mask)
        residuals = model.compute_residuals(data)
        test = _test_actions(case, model, policy, residuals, row_mask)
        scores, flagged_mask = _flag_actions(case, model, policy, test, threshold, row_mask)
    confirmed_mask = mask_rows(test.rows[test.statistics > threshold], len(data)) if threshold else flagged_mask
    rows, warning = sample_rows(confirmed_mask, MAX_EXAMPLE_COUNT, case.create_rng("examples")), ""
    if len(rows):
        batch = model.features.build_batch(data, rows)
        applied_actions = batch["actions"] - compute_corrections(model, batch, data.source_rows[rows]).perturbations
        warning = describe_lost_commands(case, model.features, rows, applied_actions, row_mask & ~flagged_mask)
    return SearchResult(model, residuals, scores, flagged_mask, remark, evidence, warning)


def compute_action_statistics(
    data: Transitions, model: DynamicsModel, policy: BehaviourModel, rows: np.ndarray
) -> np.ndarray:
    """Return the gain of the best correction of each row's action, plus the log-likelihood that it gains in `policy`.

    The sign is positive if the correction gives a likelier action than its negation does. A perturbation usually makes
    an action less likely, whereas an external force or actuator noise is independent of the policy.
    """
    batch, source_rows = model.features.build_batch(data, rows), data.source_rows[rows]
    perturbations, gains, *_ = compute_corrections(model, batch, source_rows)

    def compute_likelihoods(sign: int) -> Tensor:
        errors, scales = policy.compute_errors(
            batch | {"actions": batch["actions"] + sign * perturbations}, source_rows
        )
        return compute_log_density((errors / scales).square().mean(dim=1), 0, errors.shape[1])

    corrected, logged, control = map(compute_likelihoods, (-1, 0, 1))
    policy_gains = (torch.maximum(corrected, control) - logged).clamp(min=0)
    return ((corrected - control).sign() * (gains > MIN_GAIN) * (gains + POLICY_WEIGHT * policy_gains)).numpy()


def _test_actions(
    case: Case, model: DynamicsModel, policy: BehaviourModel, residuals: Residuals, row_mask: np.ndarray
) -> SignTest:
    statistic = partial(compute_action_statistics, case.data, model, policy)
    return run_sign_test(case, model, np.where(row_mask, residuals.norms, np.nan), statistic)


def _is_significant(case: Case, model: DynamicsModel, policy: BehaviourModel, test: SignTest, threshold: float) -> bool:
    data, ratio = case.data, case.config.min_sign_ratio
    positive_count, negative_count, fraction = test.count_signs(threshold)
    if positive_count <= ratio * negative_count + 3 * np.sqrt(positive_count + negative_count):
        return False
    positive_mask = mask_rows(test.rows[test.statistics > threshold], len(data))
    tested_mask = mask_rows(test.rows, len(data))
    is_gross, is_unlikely = _compare_with_model_error(case, model, policy, positive_mask)
    if is_unlikely and positive_count >= 2 * ratio * negative_count and fraction >= WIDESPREAD_FRACTION:
        return True  # adversarial perturbations depend on the state, so they need not be scattered
    return (is_gross or is_unlikely) and is_scattered(
        case, positive_mask, tested_mask, lambda rows: model.features.build_table(data, rows, "observations")
    )


def _compare_with_model_error(
    case: Case, model: DynamicsModel, policy: BehaviourModel, positive_mask: np.ndarray
) -> tuple[bool, bool]:
    """Return whether these actions contradict the dynamics grossly, and whether they are unlikely in a telling way.

    In a rare state the adjacent actions seem unlikely too, and an exploring action stays unlikely after its correction.
    """
    data, rows = case.data, sample_rows(positive_mask, MAX_EXAMPLE_COUNT, case.create_rng("examples"))
    batch, source_rows = model.features.build_batch(data, rows), data.source_rows[rows]
    perturbations, gains, *_ = compute_corrections(model, batch, source_rows)
    errors, scales = policy.compute_errors(batch | {"actions": batch["actions"] - perturbations}, source_rows)
    neighbours = np.stack([data.preceding[rows], data.following[rows]])
    norms = policy.compute_residuals(data, mask_rows(np.append(rows, neighbours), len(data)) & data.complete).norms
    adjacent_norms = np.nan_to_num(np.fmin(*gather_rows(norms, neighbours, np.nan)), nan=1)
    corrected_norms = (errors / scales).square().mean(dim=1).sqrt().numpy()
    ratios = [np.median(norms[rows] / each.clip(0.8)) for each in (adjacent_norms, corrected_norms)]
    return bool(gains.median() > MIN_GROSS_GAIN), bool(min(ratios) > MIN_POLICY_NORM_RATIO)


def _flag_actions(
    case: Case, model: DynamicsModel, policy: BehaviourModel, test: SignTest, threshold: float, row_mask: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    # Unmodelled limits give some clean rows a small positive statistic, which matters if few rows are perturbed.
    is_common = test.count_signs(threshold)[2] > COMMON_FRACTION
    evidence = np.sign(test.statistics) * (np.abs(test.statistics) > EVIDENCE_THRESHOLDS[is_common])
    is_confirmed = test.statistics > threshold
    scores, min_score = fit_row_scores(case, [model, policy], test, test.rows[None], is_confirmed, evidence)
    return scores, row_mask & (scores >= min_score)
