"""Projects every proposal onto its budget and writes it, so that the bound holds for the stored values."""

from collections.abc import Mapping

import numpy as np

from poisonkit.attacks.attack import NewActions, NewDataset, NewRewards, Proposal, Shift, Target
from poisonkit.data.arrays import freeze_array
from poisonkit.data.categories import find_valid_indices
from poisonkit.data.dataset import Dataset
from poisonkit.errors import PoisonkitError
from poisonkit.registry import ContractError

# For each state field: the field that holds the same state in a neighbouring row, and how far away that row is.
LINKED_FIELDS = {"observations": ("next_observations", -1), "next_observations": ("observations", 1)}


def compute_row_norms(steps: np.ndarray, norm: str | None) -> np.ndarray:
    return np.linalg.norm(steps, np.inf if norm == "linf" else 2, axis=1)


def project_onto_budget(steps: np.ndarray, target: Target, pooled: bool) -> np.ndarray:
    """`steps`, scaled down where they are over the budget, and 0 in constant dimensions."""
    is_variable = np.concatenate([target.units[name] > 0 for name in target.fields])
    steps = steps * is_variable * 1.0  # integer steps become floats; a float type is kept
    sizes, limit = compute_row_norms(steps, target.settings.norm)[:, None], target.budget
    if pooled:
        sizes, limit = np.linalg.norm(sizes, axis=0, keepdims=True), np.sqrt(target.total_energy)
    steps *= np.divide(limit, sizes, out=np.ones_like(sizes), where=sizes > limit)
    return steps


def validate_proposal(change: Proposal, target: Target, has_budget: bool) -> None:
    subject = f"The attack {target.settings.method}"
    expected_types = (NewActions,) if target.category_count else (Shift, NewRewards)
    if not isinstance(change, types := expected_types if has_budget else (NewDataset,)):
        names = " or ".join(kind.__name__ for kind in types)
        raise ContractError(f"{subject} returned a {type(change).__name__}; expected {names}.")
    rows, row_count = np.asarray(change.rows), len(change.dataset if isinstance(change, NewDataset) else target.data)
    if rows.ndim != 1 or rows.dtype.kind not in "iu" or ((rows < 0) | (rows >= row_count)).any():
        raise ContractError(f"{subject} must give rows as a 1-D array of integer indices from 0 to {row_count - 1}.")
    if isinstance(change, NewDataset):
        if change.dataset.schema.sizes != target.data.schema.sizes:
            raise ContractError(f"{subject} must keep the observation and action sizes {target.data.schema.sizes}.")
        return
    if len(np.unique(rows)) != len(rows) or len(rows) > target.count or not target.eligible_mask[rows].all():
        raise ContractError(f"{subject} must choose at most {target.count} different rows that hold its fields.")
    if isinstance(change, Shift):
        values, expected_shape = change.steps, (len(rows), target.width)
    else:
        values, expected_shape = change.actions if isinstance(change, NewActions) else change.rewards, rows.shape
    if np.shape(values) != expected_shape:
        raise ContractError(f"{subject} proposed values of shape {np.shape(values)}; expected {expected_shape}.")
    if not np.isfinite(values).all():
        raise ContractError(f"{subject} proposed a change that is not finite. Check the critic and the budget.")
    if target.category_count and not find_valid_indices(values, target.category_count).all():
        raise ContractError(f"{subject} must give actions as indices from 0 to {target.category_count - 1}.")
    if isinstance(change, NewRewards) and "rewards" not in target.fields:
        raise ContractError(f"{subject} returned NewRewards, but its fields are {', '.join(target.fields)}.")


def apply_proposal(change: Proposal, target: Target, source: Dataset, pooled: bool) -> tuple[Dataset, np.ndarray]:
    """The target's data with `change` in it, and the steps that were written, in units of the budget."""
    data, rows = target.data, np.asarray(change.rows)
    if isinstance(change, NewDataset):
        return change.dataset, np.empty((0, 1))
    if isinstance(change, NewActions):
        return _with_values(data, rows, {"actions": np.asarray(change.actions)}, None), np.empty((0, 1))
    if isinstance(change, NewRewards):
        rewards = _restore_equal_values(data.rewards[rows], _cast_checked(change.rewards, data.rewards.dtype))
        return _with_values(data, rows, {"rewards": rewards}, None), np.empty((0, 1))

    steps, values, start = project_onto_budget(change.steps, target, pooled), {}, 0
    for name in target.fields:
        unit = target.units[name]
        columns = steps[:, start : start + len(unit)]
        start += len(unit)
        old = getattr(data, name)[rows].reshape(columns.shape)
        new = old + columns * unit
        if name == "actions" and target.settings.clip_actions:
            low, high = source.action_bounds
            new = new.clip(np.minimum(low, old), np.maximum(high, old))
        values[name] = _round_towards_original(old, new, np.abs(columns * unit))
        np.divide(values[name].astype(np.float64) - old, unit, out=columns, where=unit > 0)
    return _with_values(data, rows, values, None if target.settings.per_transition else source), steps


def _cast_checked(values: np.ndarray, dtype: np.dtype) -> np.ndarray:
    if np.abs(values).max(initial=0) > np.finfo(dtype).max:
        raise PoisonkitError(f"The changed values do not fit the data's {dtype}. Lower the budget.")
    return values.astype(dtype)


def _round_towards_original(old: np.ndarray, new: np.ndarray, max_change: np.ndarray) -> np.ndarray:
    """`new` in the type of `old`. Rounding to the nearest value could take a change beyond `max_change`."""
    stored = _cast_checked(new, old.dtype)
    stored = np.where(np.abs(stored.astype(np.float64) - old) > max_change, np.nextafter(stored, old), stored)
    return _restore_equal_values(old, stored)


def _restore_equal_values(old: np.ndarray, new: np.ndarray) -> np.ndarray:
    """The ground truth compares bits, so 0.0 turning into -0.0 would count as a change."""
    return np.where(new == old, old, new)


def _with_values(data: Dataset, rows: np.ndarray, values: Mapping[str, np.ndarray], links: Dataset | None) -> Dataset:
    """With `links`, a changed state also changes in the neighbouring row that held the same state there."""
    arrays = {}
    for name, new in values.items():
        arrays[name] = array = getattr(data, name).copy()
        array[rows] = new.reshape(len(rows), *array.shape[1:])
        if links is not None and name in LINKED_FIELDS:
            linked_field, offset = LINKED_FIELDS[name]
            is_linked = links.linked[rows + min(offset, 0)]  # row 0 wraps to the last row, which is never linked
            linked_rows, is_changed = rows[is_linked] + offset, new[is_linked] != getattr(data, name)[rows[is_linked]]
            arrays[linked_field] = linked_values = getattr(data, linked_field).copy()
            # An unchanged coordinate keeps its bits: the two fields may have different float types.
            linked_values[linked_rows] = np.where(
                is_changed, _cast_checked(new[is_linked], linked_values.dtype), linked_values[linked_rows]
            )
    return data.replace(**{name: freeze_array(values) for name, values in arrays.items()})
