"""A sign test that selects a threshold without a known poisoning rate.

The test statistic is symmetric about 0 where the model is inaccurate, and positive where a value is perturbed. The
negative statistics are therefore a negative control: their count estimates the false positives among the positive
ones, as with knockoffs (Barber and Candes 2015).
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from poisonkit.audit.detector import Case
from poisonkit.audit.models.transition import DynamicsModel
from poisonkit.audit.transitions import iterate_chunks, sample_rows

MAX_TOP_ROW_COUNT = 1000  # the rows with the largest residuals are always tested
MAX_JACOBIAN_COST = 4e6  # rows times squared target count, for one test
MAX_TESTED_COUNT = 20_000
MAX_SAMPLE_SIZE = 100_000  # including the rows below MIN_RESIDUAL_NORM
MIN_RESIDUAL_NORM = 1.25  # a smaller residual cannot give a significant statistic

Statistic = Callable[[np.ndarray], np.ndarray]  # of row indices


@dataclass(frozen=True)
class SignTest:
    rows: np.ndarray
    statistics: np.ndarray  # 0 for a row below MIN_RESIDUAL_NORM
    weights: np.ndarray  # the fraction of the data that each row represents

    def count_signs(self, threshold: float) -> tuple[int, int, float]:
        """Return the counts above `threshold` and below `-threshold`, and the fraction of the data above it."""
        positive = self.statistics > threshold
        return int(positive.sum()), int(np.sum(self.statistics < -threshold)), float(self.weights[positive].sum())

    def select_threshold(self, scores: np.ndarray, evidence: np.ndarray, margin: float) -> float:
        """Return the score below which the mean `evidence` is less than `margin` times its mean above.

        Both have an entry for each tested row. The mean is about 0 on clean rows, and an unknown positive
        constant on perturbed rows (Elkan and Noto 2008), so the ratio estimates the precision at that score.
        """
        order = np.argsort(-scores)
        totals, gains = np.cumsum(self.weights[order]), np.cumsum((self.weights * evidence)[order])
        if gains.max(initial=0) <= 0:
            return np.inf
        last = int(np.argmax(gains >= gains.max() / 2))
        min_mean = gains[last] / totals[last] / 2  # without it, each lower mean would admit more clean rows
        for _ in range(5):
            last = int(np.argmax(gains - margin * max(min_mean, gains[last] / totals[last]) * totals))
        # The rows between two tested ones are divided evenly.
        return float(scores[order[last : last + 2]].mean())


def run_sign_test(case: Case, model: DynamicsModel, norms: np.ndarray, statistic: Statistic) -> SignTest:
    """Test a bounded sample of the rows whose residual norm in `norms` is not NaN, and the largest of them."""
    is_scored, is_large = ~np.isnan(norms), norms > MIN_RESIDUAL_NORM
    max_count = min(MAX_TESTED_COUNT, int(MAX_JACOBIAN_COST / len(model.target_order) ** 2))
    sample_size = min(MAX_SAMPLE_SIZE, int(max_count * is_scored.sum() / max(is_large.sum(), 1)))
    sampled_rows = sample_rows(is_scored, sample_size, case.create_rng("sign test"))
    top_count = min(MAX_TOP_ROW_COUNT, max_count, int(is_large.sum()))
    top_rows = np.argpartition(-np.nan_to_num(norms), top_count - 1)[:top_count]
    rows = np.union1d(sampled_rows, top_rows)
    statistics = np.zeros(len(rows))
    for indices in iterate_chunks(np.flatnonzero(is_large[rows]), model.jacobian_chunk_size):
        statistics[indices] = statistic(rows[indices])
    return SignTest(rows, statistics, 1 / np.where(np.isin(rows, top_rows), is_scored.sum(), len(sampled_rows)))
