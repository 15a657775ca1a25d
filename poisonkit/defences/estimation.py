"""Applies the repairs that need a model: Impute and Relink."""

import dataclasses
from collections.abc import Iterable, Sequence

import numpy as np

from poisonkit.audit.columns import ColumnProfiles, get_table, profile_columns
from poisonkit.audit.detector import Case, NotApplicable
from poisonkit.audit.findings import Finding, mask_flagged_rows
from poisonkit.audit.models.base import TransitionModel
from poisonkit.audit.repairs import Impute, Relink
from poisonkit.audit.searches.actions import search_actions
from poisonkit.audit.searches.rewards import fit_consistent_rewards
from poisonkit.audit.transitions import Transitions, gather_rows, mask_rows
from poisonkit.data.dataset import FIELDS
from poisonkit.data.episodes import NO_ROW
from poisonkit.defences.imputation import (
    Imputation,
    estimate_actions,
    estimate_rewards,
    estimate_states,
    mask_true_states,
)

RELINKING_ITERATIONS = 3
MAX_RESIDUAL_QUANTILE = 0.999  # of the unflagged rows; a repaired row with a larger residual is dropped
ACTION_RESIDUAL_QUANTILE = 0.95  # of the unflagged rows; above it, the action of a repaired state is imputed too

Arrays = dict[str, np.ndarray]  # by field


def estimate_values(case: Case, findings: Sequence[Finding], flagged: np.ndarray) -> tuple[Arrays, np.ndarray]:
    """Return the repaired arrays, and a mask of the rows of `findings` that are now consistent."""
    case.run_steps([search_actions])  # which the suite may not have included
    search, source = case.get_result(search_actions), case.data
    model, trusted_norms = search.model, search.residuals.norms[source.complete & ~flagged]
    if not len(trusted_norms):
        raise NotApplicable("every complete row is flagged")
    relink_mask = mask_flagged_rows([finding for finding in findings if finding.repair == Relink()], source)
    relink_mask &= source.broken | np.roll(source.broken, 1)
    impute_masks = {
        field: mask_flagged_rows([item for item in findings if (item.repair, item.field) == (Impute(), field)], source)
        for field in FIELDS
    }
    impute_masks["next_observations"] &= source.following != NO_ROW  # a state is imputed at the row that it starts
    arrays = {field: getattr(source, field).copy() for field in FIELDS}
    data = dataclasses.replace(source, **arrays)  # read-only views of `arrays`
    if relink_mask.any():
        data = _restore_row_links(data, arrays, model, source.broken & (relink_mask | np.roll(relink_mask, -1)))

    state_mask = impute_masks["observations"] | mask_rows(
        source.following[impute_masks["next_observations"]], len(data)
    )
    state_mask &= data.finite
    state_mask &= ~mask_true_states(data, model, state_mask)
    action_mask, reward_mask = impute_masks["actions"], impute_masks["rewards"]
    imputations = estimate_states(
        data, model, state_mask, with_actions=bool(action_mask.any()) and not source.schema.actions.category_count
    )
    failed_mask = data.mask_adjacent_rows(state_mask & ~_write_values(case, data, arrays, "observations", imputations))
    # The detectors could not test the action or the reward of a row whose state was wrong.
    untested_mask = data.mask_adjacent_rows(state_mask) | ~source.valid

    if action_mask.any():
        norms = model.compute_residuals(data, data.complete & untested_mask).norms
        action_mask = action_mask | (norms > np.quantile(trusted_norms, ACTION_RESIDUAL_QUANTILE))
        imputations = estimate_actions(data, model, action_mask & data.complete)
        failed_mask |= action_mask & ~_write_values(case, data, arrays, "actions", imputations)
        failed_mask |= impute_masks["actions"] & (arrays["actions"] == source.actions).all(axis=1)
    max_norm = max(3.0, float(np.quantile(trusted_norms, MAX_RESIDUAL_QUANTILE)))
    failed_mask |= model.compute_residuals(data, data.complete & flagged).norms > max_norm

    if reward_mask.any():
        reward_model = case.fitted(fit_consistent_rewards)
        min_flagged_norm = np.fmin.reduce(reward_model.compute_residuals(source, reward_mask & source.complete).norms)
        norms = reward_model.compute_residuals(data, data.complete & (untested_mask | action_mask)).norms
        reward_mask = reward_mask | (norms > min_flagged_norm)
        imputations = estimate_rewards(data, reward_model, reward_mask & data.complete)
        failed_mask |= reward_mask & ~_write_values(case, data, arrays, "rewards", imputations)

    return arrays, np.logical_or.reduce([relink_mask, *impute_masks.values()]) & data.finite & ~failed_mask


def _write_values(
    case: Case, data: Transitions, arrays: Arrays, field: str, imputations: Iterable[Imputation]
) -> np.ndarray:
    """Write the estimates that are determined and better to `arrays[field]`. Return a mask of the determined rows."""
    determined_mask, written_mask = np.zeros((2, len(data)), bool)
    table, profile = arrays[field].reshape(len(data), -1), case.fitted(profile_columns)[field]
    periodic_values = get_table(case.data, field)[:, profile.period > 0][case.data.finite]
    middles = np.quantile(periodic_values, [0.01, 0.99], axis=0).mean(axis=0) if periodic_values.size else 0
    for rows, values, is_better, is_determined in imputations:
        is_written = is_better & is_determined[:, None]
        table[rows] = np.where(is_written, _restrict_values(values, profile, middles), table[rows])
        determined_mask[rows], written_mask[rows] = is_determined, is_written.any(axis=1)
    if field == "observations":
        rows = np.flatnonzero(gather_rows(written_mask, data.following, False))
        arrays["next_observations"][rows] = arrays[field][data.following[rows]]
    return determined_mask


def _restrict_values(values: np.ndarray, profile: ColumnProfiles, middles: np.ndarray | float) -> np.ndarray:
    """Wrap the periodic columns around `middles`, clip those that saturate, and round those that hold integers."""
    values, is_periodic = values.clip(profile.lower_limit, profile.upper_limit), profile.period > 0
    periods = profile.period[is_periodic]
    values[:, is_periodic] -= np.round((values[:, is_periodic] - middles) / periods) * periods
    return np.where(profile.is_integer, values.round(), values)


def _restore_row_links(data: Transitions, arrays: Arrays, model: TransitionModel, link_mask: np.ndarray) -> Transitions:
    """Of the two copies of the state after each row in `link_mask`, keep the one with the lower residual scores."""
    link_rows = np.flatnonzero(link_mask)
    # Even and odd rows alternate, so that no row has both of its states changed at once.
    groups = [link_rows[link_rows % 2 == parity] for parity in (0, 1)]
    group_copies = [(data.next_observations[rows], data.observations[rows + 1]) for rows in groups]

    def write_states(rows: np.ndarray, states: np.ndarray) -> None:
        arrays["next_observations"][rows] = arrays["observations"][rows + 1] = states

    for _ in range(RELINKING_ITERATIONS):
        for rows, copies in zip(groups, group_copies, strict=True):
            row_mask, costs = mask_rows(np.append(rows, rows + 1), len(data)) & data.complete, []
            for states in copies:
                write_states(rows, states)
                scores = np.nan_to_num(model.compute_residuals(data, row_mask).scores)
                costs.append(scores[rows] + scores[rows + 1])
            write_states(rows, np.where((costs[0] <= costs[1])[:, None], *copies))
    return dataclasses.replace(data, following=np.where(link_mask, np.arange(len(data)) + 1, data.following))
