"""A defence: it drops the transitions that a linear model of the dynamics predicts worst.

poisonkit clean SOURCE --plugin defence.py --defence trim-residuals --set fraction=0.02
"""

import numpy as np

from poisonkit.plugins import DEFENCES, Dataset, Defence, DefenceContext, DefenceResult, Fraction, Settings


class TrimResidualsConfig(Settings, frozen=True):
    fraction: Fraction = 0.05  # of the rows to drop


def trim_residuals(dataset: Dataset, context: DefenceContext) -> DefenceResult:
    rows = np.flatnonzero(dataset.has_next)
    inputs = np.column_stack([dataset.observations[rows], dataset.actions[rows], np.ones(len(rows))])
    targets = dataset.next_observations[rows]
    residuals = targets - inputs @ np.linalg.lstsq(inputs, targets)[0]
    scores = np.abs(residuals / (residuals.std(axis=0) + 1e-12)).max(axis=1)
    dropped_rows = rows[np.argsort(-scores, kind="stable")[: round(context.config.fraction * len(dataset))]]
    keep_mask = np.ones(len(dataset), bool)
    keep_mask[dropped_rows] = False
    return DefenceResult(dataset.select_rows(keep_mask), {"largest_score": float(scores.max())})


DEFENCES["trim-residuals"] = Defence(trim_residuals, config_type=TrimResidualsConfig)
