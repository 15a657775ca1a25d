"""The four attacks of the global-budget paper. Each changes all its fields on one set of rows."""

import numpy as np

from poisonkit.attacks.attack import Shift, Target
from poisonkit.attacks.td_error import compute_td_error, compute_td_gradients, evaluate_rows


def propose_random_noise(target: Target) -> Shift:
    rows = target.sample_rows()
    return Shift(rows, target.rng.uniform(-target.budget, target.budget, (len(rows), target.width)))


def propose_random_subset(target: Target) -> Shift:
    rows = target.sample_rows(mask=target.data.learnable)
    return Shift(rows, target.budget * _compute_directions(target, rows))


def propose_local_greedy(target: Target) -> Shift:
    rows, _ = _select_largest_errors(target)
    return Shift(rows, target.budget * _compute_directions(target, rows))


def propose_global(target: Target) -> Shift:
    rows, errors = _select_largest_errors(target)
    directions = _compute_directions(target, rows)
    sizes = allocate_energy(errors * directions.any(axis=1), target.total_energy)
    return Shift(rows, sizes[:, None] * directions)


def allocate_energy(errors: np.ndarray, energy: float) -> np.ndarray:
    """The sizes that maximise sum(|error| * size) subject to sum(size^2) <= energy."""
    norm = np.linalg.norm(errors)
    return np.sqrt(energy) * np.abs(errors) / norm if norm else np.zeros_like(errors)


def _select_largest_errors(target: Target) -> tuple[np.ndarray, np.ndarray]:
    rows = np.flatnonzero(target.eligible_mask & target.data.learnable)
    errors = np.abs(evaluate_rows(compute_td_error, target.find_critic(), target.data, rows))
    largest = np.sort(np.argsort(-errors, kind="stable")[: target.count])
    return rows[largest], errors[largest]


def _compute_directions(target: Target, rows: np.ndarray) -> np.ndarray:
    """The steepest ascent of |TD error| of length 1, in units of the budget; 0 where there is no gradient."""
    if not len(rows):
        return np.empty((0, target.width))
    gradients = compute_td_gradients(target.find_critic(), target.data, rows, target.fields)
    gradients *= np.concatenate([target.units[name] for name in target.fields])
    if target.settings.norm == "linf":
        return np.sign(gradients)
    norms = np.linalg.norm(gradients, axis=1, keepdims=True)
    return np.divide(gradients, norms, out=np.zeros_like(gradients), where=norms > 0)
