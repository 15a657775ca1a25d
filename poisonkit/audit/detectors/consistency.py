"""Detectors of a state, action or reward that contradicts the rest of its transition."""

import dataclasses

import numpy as np

from poisonkit.audit.detector import MIN_ROW_COUNT, Case, Detection, NotApplicable
from poisonkit.audit.findings import Finding
from poisonkit.audit.kinds import Unchecked, declare_kinds
from poisonkit.audit.models.features import MAX_COLUMN_COUNT
from poisonkit.audit.repairs import Drop, Impute, Keep
from poisonkit.audit.searches.actions import ActionsConfig, search_actions
from poisonkit.audit.searches.rewards import fit_consistent_rewards, mask_consistent_rows
from poisonkit.audit.searches.states import StatesConfig, search_states
from poisonkit.audit.steps import depends_on
from poisonkit.audit.thresholds.outlier_test import THRESHOLDS, find_outlier_threshold
from poisonkit.audit.transitions import gather_rows
from poisonkit.data.episodes import NO_ROW
from poisonkit.registry import declare_config

MISS_FRACTION = 0.1  # of the rows with a flagged state or action: a bound on those that the searches miss
MIN_REPLACED_FRACTION, MIN_REPLACED_LENGTH = 0.4, 20  # of an episode's actions, above the median episode's; and rows


@depends_on(search_states)
@declare_config(StatesConfig)
@declare_kinds("perturbation")
def detect_states(case: Case) -> Detection:
    data = case.data
    if (linked_count := np.sum(data.following != NO_ROW)) < MIN_ROW_COUNT:
        raise NotApplicable(
            f"it needs {MIN_ROW_COUNT} rows that share a state with another, and there are {linked_count}"
        )
    search = case.get_result(search_states)
    scores = np.fmax(search.scores, gather_rows(search.scores, data.following, np.nan))
    next_state_mask = gather_rows(search.flagged_mask, data.following, False)
    message = f"{search.flagged_mask.sum():,} states fit neither adjacent step."
    findings = [
        Finding(
            "perturbation", message, field=field, rows=np.flatnonzero(mask), evidence=search.evidence, repair=Impute()
        )
        for field, mask in (("observations", search.flagged_mask), ("next_observations", next_state_mask))
    ]
    return Detection(scores, remark=search.remark, findings=findings)


@depends_on(search_actions)
@declare_config(ActionsConfig)
@declare_kinds("perturbation")
def detect_actions(case: Case) -> Detection:
    search = case.get_result(search_actions)
    if (case.data.schema.actions.category_count or 0) > MAX_COLUMN_COUNT:
        gap = Unchecked("perturbation", f"the actions have more than {MAX_COLUMN_COUNT} categories", "actions")
        return Detection(search.scores, unchecked=[gap])
    episodes = case.data.episodes
    fractions = episodes.sum_by_episode(search.flagged_mask) / episodes.lengths
    # Whatever replaced most actions of an episode may have changed its other values too, so nothing is imputed there.
    is_replaced = (fractions > MIN_REPLACED_FRACTION + np.median(fractions)) & (episodes.lengths >= MIN_REPLACED_LENGTH)
    is_replaced &= case.data.in_order and not search.warning
    rows = np.flatnonzero(search.flagged_mask & ~is_replaced[episodes.row_episodes])
    message = f"{len(rows):,} rows have a next state that another action explains."
    finding = Finding("perturbation", message, field="actions", rows=rows, evidence=search.evidence, repair=Impute())
    if search.warning:
        message = f"{message[:-1]}; the logged actions may be true, since {search.warning}."
        finding = dataclasses.replace(finding, message=message, severity="warning", repair=Keep())
    message = f"In {is_replaced.sum():,} of {len(episodes):,} episodes, other actions explain most of the next states."
    replaced = Finding("anomalous_episode", message, field="actions", episodes=np.flatnonzero(is_replaced))
    return Detection(search.scores, remark=search.remark, findings=[finding, replaced])


@depends_on(fit_consistent_rewards, mask_consistent_rows)
@declare_kinds("reward_mismatch")
def detect_rewards(case: Case) -> Detection:
    data, model = case.data, case.fitted(fit_consistent_rewards)
    consistent_mask = case.fitted(mask_consistent_rows)[data.source_rows]
    norms = model.compute_residuals(data).norms
    row_mask = consistent_mask & ~_mask_discrete_rewards(data.rewards)

    def get_context(rows: np.ndarray) -> np.ndarray:
        return model.features.build_table(data, rows, "observations", "actions", "next_observations")

    # An episode's last reward often includes a bonus, or a score for the whole episode.
    tested_mask = row_mask & ~data.episode_ends
    threshold = find_outlier_threshold(case, norms, tested_mask, get_context)
    reported_threshold = min(threshold, THRESHOLDS[-2])
    outlier_count = np.sum(tested_mask & (norms > reported_threshold))
    remark = f"{outlier_count:,} rewards have an error over {reported_threshold:.0f} times the predicted scale."
    rows = np.flatnonzero(row_mask & (norms > threshold))
    message = f"{len(rows):,} rows have a reward that their step does not explain."
    # Beside many flagged states or actions, a few reward outliers may be undetected perturbations of those fields.
    is_in_rewards = len(rows) > MISS_FRACTION * np.sum(data.complete & ~consistent_mask)
    field, repair = ("rewards", Impute()) if is_in_rewards else (None, Drop())
    finding = Finding("reward_mismatch", message, field=field, rows=rows, repair=repair)
    return Detection(norms, remark=remark, findings=[finding])


def _mask_discrete_rewards(rewards: np.ndarray) -> np.ndarray:
    """If most rewards take a few values, return a mask of those rows: such rewards may be stochastic."""
    values, counts = np.unique(rewards, return_counts=True)
    is_common = counts >= max(5, 1e-4 * len(rewards))
    if counts[is_common].sum() < 0.5 * len(rewards):
        return np.zeros(len(rewards), bool)
    return np.isin(rewards, values[is_common])
