"""Episodes in which a column is far smaller than in all others, as after a change to a larger unit.

A model fits such a column easily, so it would learn these episodes as another regime. They are kept out of its fit.
"""

from collections.abc import Iterator

import numpy as np

from poisonkit.audit.columns import get_table
from poisonkit.audit.diagnosis.constants import simplify_transform
from poisonkit.audit.diagnosis.core import CORE_FRACTION
from poisonkit.audit.diagnosis.exact_transforms import Match
from poisonkit.audit.diagnosis.model import MAX_BATCH_ROWS, Model
from poisonkit.audit.diagnosis.newton import refine_transform
from poisonkit.audit.diagnosis.table import Table, Transform
from poisonkit.audit.statistics import select_evenly
from poisonkit.audit.transitions import iterate_chunks

MIN_SHRINKAGE, MIN_SIZE_GAP = 8, 3
MAX_GROUP_COUNT = 4
SAMPLE_SIZE = 512
MIN_MISFIT_DECREASE = 0.15
MAX_FACTOR_RATIO = 2  # of the fitted factor to the measured one


def measure_shrinkage(table: Table) -> np.ndarray:
    """Return as (episodes, columns) how many times too small each column is, or 0 if its size is ordinary."""
    episodes, parts = table.data.episodes, []
    for field, columns in table.field_columns.items():
        extremes = (each.reduceat(get_table(table.data, field), episodes.starts) for each in (np.fmin, np.fmax))
        parts.append(np.fmax(*(np.abs(each[:, columns], dtype=float) for each in extremes)))
    sizes = np.nan_to_num(np.hstack(parts), posinf=0)
    typical = np.median(sizes, axis=0)
    is_small = sizes < typical / MIN_SHRINKAGE
    has_gap = (sizes * is_small).max(axis=0) < np.where(is_small, np.inf, sizes).min(axis=0) / MIN_SIZE_GAP
    is_shrunk = is_small & has_gap & (sizes > 1e-12 * typical) & (table.column_fields != "rewards")
    is_shrunk &= episodes.lengths[:, None] >= np.median(episodes.lengths) / 2  # a fragment covers little of a range
    is_shrunk &= episodes.lengths[is_shrunk.any(axis=1)].sum() < (1 - CORE_FRACTION) * len(table.data)
    return np.divide(typical, sizes, out=np.zeros_like(sizes), where=is_shrunk)


def find_shrunk_columns(
    model: Model, shrinkage: np.ndarray, misfits: np.ndarray, open_mask: np.ndarray
) -> Iterator[Match]:
    """Yield the factors that make shrunk episodes fit. Enlarging the noise of an idle sensor makes them fit worse."""
    table = model.problem.table
    episodes = table.data.episodes
    shrinkage = shrinkage * np.isin(np.arange(table.column_count), model.problem.repairable_columns)
    is_open = episodes.sum_by_episode(table.data.complete & ~open_mask) == 0
    indices = np.flatnonzero(shrinkage.any(axis=1) & is_open & (episodes.sum_by_episode(open_mask) > 0))
    patterns, groups, counts = np.unique(shrinkage[indices] > 0, axis=0, return_inverse=True, return_counts=True)
    for group in np.argsort(-counts)[:MAX_GROUP_COUNT]:
        columns, members = np.flatnonzero(patterns[group]), indices[groups.ravel() == group]
        rows = np.flatnonzero(open_mask & np.isin(episodes.row_episodes, members))
        sample = model.gather_sample(pooled := select_evenly(rows, SAMPLE_SIZE))
        factors = np.median(shrinkage[np.ix_(members, columns)], axis=0)
        transform = Transform.create_identity(table.column_count).append_affine(columns, factors, 0)
        transform, is_precise = simplify_transform(model, pooled, refine_transform(model, sample, pooled, transform)[0])
        decreases = np.concatenate(
            [
                misfits[chunk] - model.compute_misfits(model.gather_repaired(chunk, transform), chunk)
                for chunk in iterate_chunks(rows, MAX_BATCH_ROWS)
            ]
        )
        means = np.bincount(episodes.row_episodes[rows], decreases)[members] / episodes.lengths[members]
        is_repaired = means > (0 if np.median(means) > MIN_MISFIT_DECREASE else 2 * MIN_MISFIT_DECREASE)
        ratios = transform.gains[columns] / factors
        if is_repaired.any() and ((ratios > 1 / MAX_FACTOR_RATIO) & (ratios < MAX_FACTOR_RATIO)).all():
            decrease = float(means[is_repaired].mean())
            yield Match(transform, members[is_repaired], decrease * len(model.whitening), np.exp(decrease), is_precise)
