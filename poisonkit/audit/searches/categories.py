"""Finds changed discrete actions: another category explains the transition."""

import numpy as np
import torch
from torch import Tensor

from poisonkit.audit.columns import profile_columns
from poisonkit.audit.detector import Case
from poisonkit.audit.models.base import SCORING_CHUNK_SIZE, Residuals
from poisonkit.audit.models.transition import DynamicsModel
from poisonkit.audit.searches.base import SearchResult
from poisonkit.audit.searches.lost_commands import describe_lost_commands
from poisonkit.audit.thresholds.outlier_test import THRESHOLDS, find_outlier_threshold
from poisonkit.audit.thresholds.sign_test import MIN_RESIDUAL_NORM
from poisonkit.audit.transitions import Transitions, iterate_chunks


def search_categories(case: Case, model: DynamicsModel, residuals: Residuals, row_mask: np.ndarray) -> SearchResult:
    data, features = case.data, model.features
    if not features.category_count:
        return SearchResult(model, residuals, residuals.scores, np.zeros(len(data), bool), "")
    ratios, categories = np.where(data.complete, 1.0, np.nan), np.zeros(len(data), int)
    for rows in iterate_chunks(np.flatnonzero(residuals.norms > MIN_RESIDUAL_NORM), SCORING_CHUNK_SIZE):
        ratios[rows], categories[rows] = find_best_categories(data, model, rows)
    threshold = find_outlier_threshold(
        case, ratios, row_mask, lambda rows: features.build_table(data, rows, "observations")
    )
    flagged_mask, warning = row_mask & (ratios > threshold), ""
    if len(rows := np.flatnonzero(flagged_mask)):
        applied_actions = torch.eye(features.category_count)[categories[rows]]
        warning = describe_lost_commands(case, features, rows, applied_actions, row_mask & ~flagged_mask)
        if not warning and case.fitted(profile_columns)["observations"].is_integer.all():
            warning = "the states are discrete, and such a task often applies a random action"
    count = int(np.sum(row_mask & (ratios > THRESHOLDS[0])))
    remark = f"Another action lowers the squared error of {count:,} steps by a factor over {THRESHOLDS[0]}."
    evidence = {"min_error_ratio": threshold} if len(rows) else {}
    return SearchResult(model, residuals, ratios, flagged_mask, remark, evidence, warning)


def find_best_categories(data: Transitions, model: DynamicsModel, rows: np.ndarray) -> tuple[Tensor, Tensor]:
    """Return the factor by which the best category lowers each row's squared error, and that category."""
    batch, source_rows = model.features.build_batch(data, rows), data.source_rows[rows]
    logged_errors, ratios = model.compute_errors(batch, source_rows)[0], []
    for action in torch.eye(batch["actions"].shape[1]):
        errors, scales = model.compute_errors(batch | {"actions": action.expand(len(rows), -1)}, source_rows)
        # Both use this category's scales, so that a category with uncertain effects explains nothing.
        logged, remaining = ((each / scales).square().sum(dim=1) + errors.shape[1] for each in (logged_errors, errors))
        ratios.append(logged / remaining)
    best = torch.stack(ratios).max(dim=0)
    return best.values, best.indices
