"""An example detector. It flags rows whose next state equals their state, if the system is rarely at rest.

poisonkit audit logs.hdf5 --detector defenses/frozen_sensor.py:frozen_sensor
"""

import numpy as np

from poisonkit.audit.detector import Case, Detection, NotApplicable

MAX_RESTING_FRACTION = 0.2


def frozen_sensor(case: Case) -> Detection:
    data = case.data

    def compute_unchanged_fraction(rows: np.ndarray) -> np.ndarray:
        return (data.observations[rows] == data.next_observations[rows]).mean(axis=1)

    scores = data.scored(compute_unchanged_fraction, where=data.complete)  # in chunks, and NaN for the other rows
    frozen = scores == 1
    if frozen.mean() > MAX_RESTING_FRACTION:
        raise NotApplicable("this system is often at rest")
    return Detection(
        scores,
        flags={"next_observations": frozen},
        reason="repeats its state exactly",
        remark=f"{frozen.sum():,} rows repeat their state exactly.",
    )
