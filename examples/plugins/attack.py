"""An attack: a constant bias on one sensor, in the steps with the highest rewards.

poisonkit generate SOURCE --plugin attack.py --method sensor-bias --set sensor=2
"""

import numpy as np

from poisonkit.plugins import ATTACKS, Attack, PoisonkitError, Settings, Shift, Target


class SensorBiasConfig(Settings, frozen=True):
    sensor: int = 0  # the index of an observation column


def propose_sensor_bias(target: Target) -> Shift:
    sensor = target.config.sensor
    if not 0 <= sensor < target.width:
        raise PoisonkitError(f"sensor={sensor} is out of range; the data has {target.width} observation columns.")
    rows = np.argsort(-target.data.rewards, kind="stable")[: target.count]
    steps = np.zeros((len(rows), target.width))
    steps[:, sensor] = target.budget
    return Shift(rows, steps)


ATTACKS["sensor-bias"] = Attack(
    propose_sensor_bias,
    rate=0.01,
    budget=3.0,
    fields=("observations",),
    possible_fields=("observations",),
    norms=("linf",),
    uses_critic=False,
    config_type=SensorBiasConfig,
)
