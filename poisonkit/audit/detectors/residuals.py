"""Detectors that score each row by one model's residual, without the adjacent rows."""

from functools import partial

import numpy as np

from poisonkit.audit.detector import Case, Detection, NotNeeded
from poisonkit.audit.kinds import declare_kinds
from poisonkit.audit.models.critic import fit_critic, mask_td_rows
from poisonkit.audit.models.features import fit_features
from poisonkit.audit.models.scaling import mask_safe_rows
from poisonkit.audit.models.transition import fit_behaviour
from poisonkit.audit.searches.states import compute_initial_residuals
from poisonkit.audit.steps import depends_on
from poisonkit.audit.thresholds.outlier_test import find_outlier_threshold, flag_scattered_outliers
from poisonkit.data.episodes import NO_ROW

DYNAMICS_REASON = "has a next state that the dynamics model does not predict"


@depends_on(fit_features, fit_behaviour)
@declare_kinds("perturbation")
def detect_action_likelihood(case: Case) -> Detection:
    """An exploring policy also takes unlikely actions."""
    norms = case.fitted(fit_behaviour).compute_residuals(case.data).norms
    return flag_scattered_outliers(case, norms, "has an action that is unlikely in its state")


@depends_on(fit_features, compute_initial_residuals)
@declare_kinds("perturbation")
def detect_dynamics_residual(case: Case) -> Detection:
    """The residual does not distinguish perturbations from contacts."""
    return flag_scattered_outliers(case, case.get_result(compute_initial_residuals).norms, DYNAMICS_REASON)


@depends_on(fit_features, fit_critic)
@declare_kinds("perturbation")
def detect_td_residual(case: Case) -> Detection:
    data, critic = case.data, case.fitted(fit_critic)
    scores = data.scored(partial(critic.compute_td_errors, data), mask_td_rows(data))
    return flag_scattered_outliers(case, scores, "has a large TD error")


@depends_on(fit_features, compute_initial_residuals)
@declare_kinds("perturbation")
def detect_lone_transitions(case: Case) -> Detection:
    """For shuffled rows without an adjacent row, where a perturbed state affects only one residual."""
    data = case.data
    if data.in_order:
        raise NotNeeded("the rows are in order, so each state is checked against its neighbours")
    unlinked_mask = data.complete & ((data.preceding == NO_ROW) | (data.following == NO_ROW))
    residuals, features = case.get_result(compute_initial_residuals), case.fitted(fit_features)
    norms = residuals.norms
    # A context that includes the perturbed state predicts the outlier, so each of the two states is tried alone.
    threshold = find_outlier_threshold(
        case,
        norms,
        unlinked_mask & ~data.terminals & mask_safe_rows(case),
        lambda rows: features.build_table(data, rows, "observations", "actions"),
        lambda rows: features.build_table(data, rows, "next_observations", "actions"),
    )
    scores, flags = np.where(unlinked_mask, residuals.scores, np.nan), {"rows": unlinked_mask & (norms > threshold)}
    return Detection(scores, flags, DYNAMICS_REASON, f"{unlinked_mask.sum():,} rows lack a neighbour.")
