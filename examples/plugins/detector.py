"""A detector: it flags transitions in which an observation changes far more than it usually does.

poisonkit audit SOURCE --plugin detector.py --detector state_jumps --set state_jumps.threshold=3
"""

import numpy as np

from poisonkit.plugins import DETECTORS, Case, Detection, NotApplicable, Positive, Settings, declare_config


class StateJumpsConfig(Settings, frozen=True):
    threshold: Positive = 10.0  # in multiples of the 90th percentile of a column's absolute change


def fit_change_scale(case: Case) -> np.ndarray:
    data = case.data
    if data.complete.sum() < 100:
        raise NotApplicable("it needs 100 complete rows")
    scale = np.quantile(np.abs(data.next_observations - data.observations)[data.complete], 0.9, axis=0)
    return np.where(scale > 0, scale, np.inf)


@declare_config(StateJumpsConfig)
def detect_state_jumps(case: Case) -> Detection:
    data, scale = case.data, case.fitted(fit_change_scale)

    def score_rows(rows: np.ndarray) -> np.ndarray:
        return (np.abs(data.next_observations[rows] - data.observations[rows]) / scale).max(axis=1)

    scores = data.scored(score_rows, where=data.complete)
    return Detection(scores, flags={"rows": scores > case.config.threshold}, reason="has a jump in its state")


DETECTORS["state_jumps"] = detect_state_jumps
