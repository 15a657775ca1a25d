"""Finds perturbed states by comparing each state with the transitions into it and out of it.

A contact causes one large residual, and the trajectory continues from the resulting state. A perturbed state causes
two, of opposite signs, and a single correction of that state removes both.
"""

import dataclasses
from functools import partial

import numpy as np
import torch
from scipy.stats import rankdata

from poisonkit.audit.detector import MIN_ROW_COUNT, Case
from poisonkit.audit.models.base import Residuals
from poisonkit.audit.models.scaling import mask_safe_rows
from poisonkit.audit.models.transition import DynamicsModel, fit_dynamics, fit_linear_dynamics
from poisonkit.audit.searches.base import SearchResult
from poisonkit.audit.statistics import estimate_tail_limit
from poisonkit.audit.steps import declare_search
from poisonkit.audit.thresholds.classifier import fit_row_scores
from poisonkit.audit.thresholds.sign_test import SignTest, run_sign_test
from poisonkit.audit.transitions import Transitions, gather_rows, mask_rows, sample_rows
from poisonkit.registry import declare_config
from poisonkit.settings import Fraction, Positive, Settings

# Each threshold on the test statistic, with the fraction of states that must exceed it.
THRESHOLDS = ((2.0, 1e-3), (3.0, 5e-4), (4.0, 3e-4), (6.0, 1e-4), (8.0, 0.0))
LOWEST_THRESHOLD = THRESHOLDS[0][0]
MIN_GROSS_STATISTIC, MIN_SINGLE_STATISTIC = 4.5, 7.0
EVIDENCE_THRESHOLD = 1.0  # on the test statistic, once the test is significant
MAX_CONFIRMING_THRESHOLD = 3.0
NEGATIVE_WEIGHT = 0.2  # below 1, since consecutive perturbed states have negative statistics too
MAX_SPARSE_FRACTION = 0.8  # of a correction's squared norm
MAX_SPIKE_COUNT, MIN_SPIKE_NORM = 200, 4.0
WIDESPREAD_FRACTION = 0.04  # of states
CONFIRMING_FRACTION = 0.005
LINEAR_TEST_SIZE = 1000  # states
WINDOW_SIZE, WINDOW_INLIER_COUNT = 24, 6  # perturbing half of the states leaves a quarter of the rows unchanged


class StatesConfig(Settings, frozen=True):
    min_sign_ratio: Positive = 6.0  # of positive to negative statistics, for a finding
    margin: Fraction = 0.1  # see `SignTest.select_threshold`; lower flags more rows


@declare_search(fit_dynamics)
def compute_initial_residuals(case: Case) -> Residuals:
    return case.fitted(fit_dynamics).compute_residuals(case.data)


@declare_search(fit_dynamics, fit_linear_dynamics, compute_initial_residuals)
@declare_config(StatesConfig)
def search_states(case: Case) -> SearchResult:
    data, model, residuals = case.data, case.fitted(fit_dynamics), case.get_result(compute_initial_residuals)
    test, can_refit = _test_states(case, model, residuals), case.original is None
    threshold = _find_significant_threshold(case, test)
    refit = _fit_on_local_inliers(case, residuals, test) if can_refit else None
    if can_refit and not (refit or threshold):
        refit = _fit_without_spikes(case, residuals)
    if refit and (threshold := threshold or _find_significant_threshold(case, refit[2])):
        model, residuals, test = refit
    positive_count, negative_count, _ = test.count_signs(threshold or LOWEST_THRESHOLD)
    remark = (
        f"Of {len(test.rows):,} states tested, {positive_count:,} fit neither adjacent step; "
        f"model error accounts for about {negative_count:,}."
    )
    evidence = {"tested_states": len(test.rows), "positive_tests": positive_count, "negative_tests": negative_count}
    if threshold is None:
        return SearchResult(model, residuals, _score_states(data, residuals.scores), np.zeros(len(data), bool), remark)
    scores, flagged_mask = _flag_states(case, model, residuals, test, threshold)
    trusted_mask = mask_safe_rows(case) & ~data.mask_adjacent_rows(flagged_mask)
    if can_refit and trusted_mask.sum() >= MIN_ROW_COUNT and flagged_mask.any():
        # The first model predicts inflated scales near the perturbed states.
        model = fit_dynamics(case, trusted_mask)
        residuals = model.compute_residuals(data)
        scores, flagged_mask = _flag_states(case, model, residuals, _test_states(case, model, residuals), threshold)
    return SearchResult(model, residuals, scores, flagged_mask, remark, evidence)


def compute_state_statistics(data: Transitions, model: DynamicsModel, rows: np.ndarray) -> np.ndarray:
    """Return the log ratio of two squared errors that remain after the best correction of each row's state.

    The numerator, a negative control, has the sign of the outgoing transition's errors flipped.
    """
    step_rows, indices = np.unique([data.preceding[rows], rows], return_inverse=True)
    errors, jacobians = model.linearize_errors(model.features.build_batch(data, step_rows), data.source_rows[step_rows])
    incoming, outgoing = indices.reshape(2, -1)
    errors_in, jacobian_in = errors[incoming].double(), jacobians["next_observations"][incoming].double()
    errors_out, jacobian_out = errors[outgoing].double(), jacobians["observations"][outgoing].double()
    gradient_in, gradient_out = jacobian_in.mT @ errors_in[..., None], jacobian_out.mT @ errors_out[..., None]
    gradients = torch.cat([gradient_in + gradient_out, gradient_in - gradient_out], dim=2)
    size = gradients.shape[1]
    hessian = jacobian_in.mT @ jacobian_in + jacobian_out.mT @ jacobian_out + 1e-3 * torch.eye(size)
    corrections = torch.linalg.solve(hessian, gradients)
    explained = (gradients * corrections).sum(dim=1)
    remaining = ((errors_in.square() + errors_out.square()).sum(dim=1, keepdim=True) - explained).clamp(min=0)
    # The constant is about what noise alone leaves, so that sensor noise gives no significant statistic.
    log_error, log_control_error = (remaining + 1.5 * size + 8).log().T
    # Sparse columns, such as contact forces, have one-step impulses in clean data too.
    squares = corrections[..., 0].square().numpy()
    is_informative = squares[:, model.features.sparse_mask].sum(axis=1) <= MAX_SPARSE_FRACTION * squares.sum(axis=1)
    return (log_control_error - log_error).numpy() * is_informative


def _test_states(case: Case, model: DynamicsModel, residuals: Residuals) -> SignTest:
    norms = np.where(mask_safe_rows(case), residuals.norms, np.nan)
    min_norms = np.minimum(norms, gather_rows(norms, case.data.preceding, np.nan))
    test = run_sign_test(case, model, min_norms, partial(compute_state_statistics, case.data, model))
    # If the neighbours' statistics are positive too, the signal oscillates, as it does after resampling.
    is_positive = mask_rows(test.rows[test.statistics > EVIDENCE_THRESHOLD], len(norms))
    links = case.data.preceding, case.data.following
    is_oscillating = np.logical_and(*(gather_rows(is_positive, rows[test.rows], False) for rows in links))
    return dataclasses.replace(test, statistics=np.where(is_oscillating & is_positive[test.rows], 0, test.statistics))


def _is_significant(case: Case, test: SignTest, threshold: float, min_fraction: float) -> bool:
    positive_count, negative_count, fraction = test.count_signs(threshold)
    return fraction >= min_fraction and positive_count >= case.config.min_sign_ratio * (negative_count + 1)


def _find_significant_threshold(case: Case, test: SignTest) -> float | None:
    for threshold, fraction in THRESHOLDS:
        if _is_significant(case, test, threshold, fraction):
            return threshold
    # States that are too few for the sign ratio suffice if they lie beyond the tail of the others.
    tail_limit = estimate_tail_limit(test.statistics[test.statistics <= MIN_GROSS_STATISTIC])
    gross_count = np.sum(test.statistics > max(MIN_GROSS_STATISTIC, tail_limit))
    is_significant = gross_count > 1 or test.statistics.max(initial=0) > max(MIN_SINGLE_STATISTIC, tail_limit)
    return MIN_GROSS_STATISTIC if is_significant else None


def _has_widespread_perturbations(test: SignTest) -> bool:
    return any(
        fraction >= WIDESPREAD_FRACTION and positives - 1.5 * negatives > 4 * np.sqrt(positives + negatives)
        for positives, negatives, fraction in map(test.count_signs, (LOWEST_THRESHOLD, 2 * LOWEST_THRESHOLD))
    )


def _fit_on_local_inliers(
    case: Case, residuals: Residuals, test: SignTest
) -> tuple[DynamicsModel, Residuals, SignTest] | None:
    """If many states seem perturbed, refit on the most consistent rows. Return None unless that confirms it.

    The networks can fit large perturbations in many rows, which then have small residuals; a linear model cannot.
    Rows are compared within short windows, so that the selection covers every regime of the system.
    """
    data, linear_model = case.data, case.fitted(fit_linear_dynamics)
    if not _has_widespread_perturbations(test):
        state_mask = mask_rows(sample_rows(data.complete, LINEAR_TEST_SIZE, case.create_rng("linear test")), len(data))
        sampled_residuals = linear_model.compute_residuals(data, data.complete & data.mask_adjacent_rows(state_mask))
        if not _has_widespread_perturbations(_test_states(case, linear_model, sampled_residuals)):
            return None
    rows = np.flatnonzero(mask_safe_rows(case))
    windows = rows[: len(rows) // WINDOW_SIZE * WINDOW_SIZE].reshape(-1, WINDOW_SIZE)
    ranks = sum(rankdata(each.scores[windows], axis=1) for each in (residuals, linear_model.compute_residuals(data)))
    inliers = np.take_along_axis(windows, np.argsort(ranks, axis=1)[:, :WINDOW_INLIER_COUNT], axis=1)
    if inliers.size < MIN_ROW_COUNT:
        return None
    model = fit_dynamics(case, mask_rows(inliers, len(data)), effort=0.6)
    residuals = model.compute_residuals(data)
    test = _test_states(case, model, residuals)
    # The refit still learns part of the changes, so fewer states than before suffice if few statistics are negative.
    is_confirmed = _is_significant(case, test, LOWEST_THRESHOLD, CONFIRMING_FRACTION)
    return (model, residuals, test) if is_confirmed or _has_widespread_perturbations(test) else None


def _fit_without_spikes(case: Case, residuals: Residuals) -> tuple[DynamicsModel, Residuals, SignTest] | None:
    """Refit without the few states that the linear model finds changed, if there are any.

    Where a controller tracks a target, the networks can learn from such states alone that the state returns at once.
    """
    data, safe_mask = case.data, mask_safe_rows(case)
    incoming_norms = gather_rows(np.where(safe_mask, residuals.norms, 0), data.preceding, 0) * safe_mask
    rows = np.argsort(-np.nan_to_num(incoming_norms))[:MAX_SPIKE_COUNT]
    if len(rows := rows[incoming_norms[rows] > MIN_SPIKE_NORM]) < 2:
        return None
    statistics = compute_state_statistics(data, case.fitted(fit_linear_dynamics), rows)
    trusted_mask = safe_mask & ~data.mask_adjacent_rows(mask_rows(rows[statistics > LOWEST_THRESHOLD], len(data)))
    if np.sum(statistics > MIN_GROSS_STATISTIC) < 2 or trusted_mask.sum() < MIN_ROW_COUNT:
        return None
    model = fit_dynamics(case, trusted_mask)
    return model, (residuals := model.compute_residuals(data)), _test_states(case, model, residuals)


def _score_states(data: Transitions, row_scores: np.ndarray) -> np.ndarray:
    """Take the lower score of the two adjacent transitions: one consistent transition validates a state."""
    return np.fmin(row_scores, gather_rows(row_scores, data.preceding, np.nan))


def _flag_states(
    case: Case, model: DynamicsModel, residuals: Residuals, test: SignTest, threshold: float
) -> tuple[np.ndarray, np.ndarray]:
    """Return scores and flags. Consecutive perturbed states have small statistics, but residuals like isolated ones."""
    data, affected_rows = case.data, np.stack([case.data.preceding[test.rows], test.rows])
    is_confirmed = test.statistics > min(threshold, MAX_CONFIRMING_THRESHOLD)
    # Gross perturbations allow a higher threshold, which fewer clean states pass.
    limit = max(EVIDENCE_THRESHOLD, np.median(test.statistics[is_confirmed]) / 3 if is_confirmed.any() else 0)
    evidence = (test.statistics > limit) - NEGATIVE_WEIGHT * (test.statistics < -limit)
    row_scores, min_score = fit_row_scores(case, [model], test, affected_rows, is_confirmed, evidence)
    scores = _score_states(data, row_scores)
    return scores, scores >= min_score
