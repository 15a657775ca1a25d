"""Whether a critic's values follow the discounted returns that the data contains."""

import numpy as np

from poisonkit.agents.policy import Policy
from poisonkit.attacks.td_error import compute_batch_q, evaluate_rows
from poisonkit.data.dataset import Dataset
from poisonkit.progress import logger

MAX_TRUNCATED_FRACTION = 0.05
MAX_ROW_COUNT = 50_000
MIN_CORRELATION = 0.3


def compute_discounted_returns(data: Dataset, gamma: float, reward_offset: float = 0) -> np.ndarray:
    """From each row to its episode's end; NaN where a timeout removes over MAX_TRUNCATED_FRACTION of the weight."""
    from scipy.signal import lfilter

    returns = np.empty(len(data))
    for rows in data.episodes.list_slices():
        reversed_returns = lfilter([1], [1, -gamma], data.rewards[rows][::-1].astype(float) + reward_offset)
        if not data.terminals[rows.stop - 1]:
            reversed_returns[gamma ** np.arange(1, len(reversed_returns) + 1) > MAX_TRUNCATED_FRACTION] = np.nan
        returns[rows] = reversed_returns[::-1]
    return returns


def check_critic(critic: Policy, data: Dataset) -> dict[str, float] | None:
    """None where no episode is long enough, or the returns or values are constant."""
    returns = compute_discounted_returns(data, critic.agent.config.gamma, critic.agent.config.reward_offset)
    rows = np.flatnonzero(np.isfinite(returns))
    rows = rows[:: len(rows) // MAX_ROW_COUNT + 1]
    q = evaluate_rows(compute_batch_q, critic, data, rows)
    if len(rows) < 2 or not np.ptp(returns[rows]) or not np.ptp(q):
        return None
    correlation = np.corrcoef(q, returns[rows])[0, 1]
    return {"correlation": float(correlation), "mean_q": float(q.mean()), "mean_return": float(returns[rows].mean())}


def warn_on_low_correlation(critic: Policy) -> None:
    check = critic.record.get("check")
    if check and check["correlation"] < MIN_CORRELATION:
        logger.warning(
            "The critic's values hardly follow the data's returns (correlation %.2f), so attacks that use it may be "
            "weak. More steps may help.",
            check["correlation"],
        )
