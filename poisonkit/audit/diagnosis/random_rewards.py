"""Episodes whose rewards are random draws at a wrong level, while the steps determine those of the others.

If such episodes have a region of their own, they predict each other's level, as in a real regime. But a real regime's
rewards follow its steps, or the previous reward.
"""

import numpy as np

from poisonkit.audit.diagnosis.messages import locate_finding
from poisonkit.audit.diagnosis.model import FOLD_COUNT, MAX_BATCH_ROWS, Model
from poisonkit.audit.diagnosis.ridge import fit_folds, predict_folds
from poisonkit.audit.findings import Finding
from poisonkit.audit.statistics import select_evenly
from poisonkit.audit.transitions import iterate_chunks

MIN_LENGTH, MIN_TOTAL_ROWS, MAX_FITTED_ROWS = 8, 200, 6000
MIN_NOISE_RATIO = 3  # of the rewards' standard deviation in an episode to the model's typical error
MIN_LEVEL_ERROR, MIN_LEVEL_RATIO = 0.5, 5  # of the linear fit: in reward scales, and to its typical error
MIN_ROW_FRACTION = 0.8  # of an episode: those with that error, and those whose reward differs from the previous one
MAX_AUTOCORRELATION, MAX_EXPLAINED_FRACTION = 0.1, 0.05


def find_random_rewards(model: Model, open_mask: np.ndarray) -> Finding | None:
    """Test the episodes that lie within `open_mask`: each one cheaply, and then the candidates together."""
    data, linear = model.problem.table.data, model.linear or model
    episodes, lengths = data.episodes, data.episodes.lengths
    rewards = np.where(data.finite, data.rewards, 0).astype(float) / model.problem.target_scale
    deviations = rewards - (episodes.sum_by_episode(rewards) / lengths)[episodes.row_episodes]
    previous = np.where(episodes.row_steps > 0, np.roll(deviations, 1), 0)
    squares, products = (episodes.sum_by_episode(deviations * each) for each in (deviations, previous))
    is_candidate = (lengths >= MIN_LENGTH) & (episodes.sum_by_episode(data.complete & ~open_mask) == 0)
    is_candidate &= episodes.sum_by_episode(deviations != previous) >= MIN_ROW_FRACTION * lengths
    is_candidate &= np.sqrt(squares / lengths) * model.whitening.item() >= MIN_NOISE_RATIO
    is_candidate &= np.abs(products) < (MAX_AUTOCORRELATION + 2.5 / np.sqrt(lengths)) * squares

    is_wrong = np.zeros(len(data), bool)
    min_error = max(MIN_LEVEL_ERROR, MIN_LEVEL_RATIO / linear.whitening.item())
    for rows in iterate_chunks(np.flatnonzero(open_mask & is_candidate[episodes.row_episodes]), MAX_BATCH_ROWS):
        is_wrong[rows] = np.abs(linear.compute_raw_errors(linear.gather_sample(rows), rows)[:, 0]) > min_error
    is_candidate &= episodes.sum_by_episode(is_wrong) >= MIN_ROW_FRACTION * lengths
    row_mask = is_candidate[episodes.row_episodes]
    if row_mask.sum() < MIN_TOTAL_ROWS:
        return None
    # Subtracting an episode's mean biases its autocorrelation by -1 / length.
    autocorrelation = np.average(
        (products / squares.clip(1e-30) + 1 / lengths)[is_candidate], weights=lengths[is_candidate]
    )
    if abs(autocorrelation) > MAX_AUTOCORRELATION:
        return None
    rows = select_evenly(np.flatnonzero(row_mask & open_mask), MAX_FITTED_ROWS)
    if _measure_explained_fraction(model, rows, deviations[rows, None]) > MAX_EXPLAINED_FRACTION:
        return None
    location, extent = locate_finding(data, np.flatnonzero(row_mask))
    message = (
        f"In {extent}, the rewards are far from their prediction and vary at random, whereas each step determines its "
        "reward in the other episodes."
    )
    return Finding("reward_mismatch", message, field="rewards", **location)


def _measure_explained_fraction(model: Model, rows: np.ndarray, targets: np.ndarray) -> float:
    """Return the held-out R^2 of the model's features, fitted on `rows` alone."""
    features = model.features.expand_inputs(model.problem.compute_inputs(model.gather_sample(rows)))
    folds, penalties = np.arange(len(rows)) % FOLD_COUNT, model.features.list_penalties(features.shape[1])
    coefficients = fit_folds(features, targets, np.ones(len(rows)), folds, FOLD_COUNT, penalties)
    return float(1 - np.square(targets - predict_folds(features, coefficients, folds)).sum() / np.square(targets).sum())
