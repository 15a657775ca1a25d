"""Least trimmed squares on blocks of rows: the majority that one linear model fits best."""

import numpy as np

CORE_FRACTION = 0.55  # of the blocks: a consistent defect in fewer than the rest is not learned
START_COUNT = 10
CONCENTRATION_STEPS = 3
MAX_ROW_COUNT = 4000
PENALTY = 1e-6


def select_core(
    inputs: np.ndarray, targets: np.ndarray, weights: np.ndarray, blocks: np.ndarray, min_errors: np.ndarray
) -> np.ndarray:
    """Return a mask of the core's rows. `blocks` has each row's block index, in ascending order.

    Faulty rows of high leverage attract a fit on all rows, so each start is a few adjacent episodes.
    """
    is_sampled = (np.arange(len(blocks)) - np.searchsorted(blocks, blocks)) % (1 + len(blocks) // MAX_ROW_COUNT) == 0
    x = np.column_stack([np.ones(is_sampled.sum()), inputs[is_sampled]])
    y, weights, sampled_blocks = targets[is_sampled].astype(float), weights[is_sampled], blocks[is_sampled]

    def run_concentration_step(mask: np.ndarray) -> tuple[float, np.ndarray]:
        """Fit the rows in `mask`. Return the cost of the blocks that fit best, and their mask."""
        weighted = x[mask].T * weights[mask] / weights[mask].sum()
        errors = y - x @ np.linalg.solve(weighted @ x[mask] + PENALTY * np.eye(x.shape[1]), weighted @ y[mask])
        scales = np.hypot(np.abs(errors[mask]).mean(axis=0), min_errors)
        costs = np.log1p(np.square(errors / scales) / 2).sum(axis=1) + np.log(scales).sum()
        block_costs = np.bincount(sampled_blocks, costs) / np.bincount(sampled_blocks)
        is_core = block_costs <= np.quantile(block_costs[sampled_blocks], CORE_FRACTION)
        return float(costs[is_core[sampled_blocks]].mean()), is_core

    results = []
    part_indices = np.arange(len(x)) * START_COUNT // len(x)
    for mask in (part_indices >= 0, *(part_indices == index for index in range(START_COUNT))):
        for _ in range(CONCENTRATION_STEPS):
            cost, is_core = run_concentration_step(mask)
            mask = is_core[sampled_blocks]
        results.append((cost, is_core))
    return min(results, key=lambda result: result[0])[1][blocks]
