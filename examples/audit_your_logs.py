"""Audit and repair a log: this script writes logs.csv, from a pendulum whose episodes mix radians with degrees."""

import numpy as np

import poisonkit

EPISODE_COUNT, STEP_COUNT = 30, 100

rng = np.random.default_rng(0)
torques = rng.uniform(-2, 2, (EPISODE_COUNT, STEP_COUNT))
states = np.empty((EPISODE_COUNT, STEP_COUNT + 1, 2))
states[:, 0] = rng.uniform(-1, 1, (EPISODE_COUNT, 2))
for step in range(STEP_COUNT):
    angle, speed = states[:, step].T
    speed = speed + 0.05 * (3 * torques[:, step] - 10 * np.sin(angle) - 0.3 * speed)
    states[:, step + 1] = np.column_stack([angle + 0.05 * speed, speed])

logged = states.copy()
logged[[7, 8, 21], :, 0] *= 180 / np.pi  # three episodes store the angle in degrees
logged[12, 40:70, 1] = logged[12, 40, 1]  # the speed sensor freezes for 30 steps
episode_ids = np.repeat(np.arange(EPISODE_COUNT), STEP_COUNT)
rewards = -np.square(states[:, :-1, 0]).ravel()
table = np.column_stack([episode_ids, logged[:, :-1].reshape(-1, 2), torques.ravel(), rewards])
np.savetxt("logs.csv", table, "%.8g", ",", header="episode_id,angle,speed,torque,reward", comments="")

logs = poisonkit.load("logs.csv", column_map={"observations": ["angle", "speed"], "actions": "torque"})
audit = poisonkit.audit(logs)
for finding in audit.summary["findings"]:
    print(f"{finding['kind']} in episodes {finding['episodes']}: {finding['message']} Repair: {finding['repair']}.")

cleaning = poisonkit.clean(logs, audit=audit)
error = np.abs(cleaning.dataset.observations - states[:, :-1].reshape(-1, 2)[cleaning.kept]).max()
counts = f"{cleaning.summary['rows_mended']} rows repaired and {cleaning.summary['rows_dropped']} dropped"
print(f"{counts}; the largest remaining error is {error:.4f}")

restored = poisonkit.restore(cleaning.dataset, changes=cleaning.changes)
print("The source can be restored:", restored.content_hash == logs.content_hash)
