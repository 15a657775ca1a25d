"""Development systems: a car in traffic and a teleoperated arm."""

import numpy as np

from benchmarks.systems.simulation import quantise_values


def simulate_car(rng):
    """Lane keeping in stop-and-go traffic at 5 Hz. The radar range is 50 m. A collision or lane exit terminates."""
    speed, heading, offset = rng.uniform(5, 22), rng.uniform(0, 360), rng.normal(0, 0.2)
    lead_speed, lead_target, gap, time_gap = speed, speed, 8 + speed * rng.uniform(1, 3), rng.uniform(0.8, 2)
    yaw_error = steering = acceleration = curvature = road_curvature = 0.0
    jitter, jitter_std, is_crash = np.zeros(2), rng.choice([0.3, 1, 2]), False
    sensor_std = np.array([0.02, 0.05, 0.02, 0.002, 5e-5, 0.1, 0, 0.1, 0.1])
    while True:
        sensors = np.array([speed, acceleration, offset, yaw_error, curvature, heading, steering, gap, lead_speed])
        observation = sensors + sensor_std * rng.normal(size=9)
        observation[0], observation[5] = abs(observation[0]) * (speed > 0), observation[5] % 360
        observation[7:] = (observation[7], observation[8] - speed) if observation[7] < 50 else (50, 0)
        if is_crash:
            yield observation, None, None
            return
        jitter = 0.85 * jitter + jitter_std * rng.normal(size=2) * [0.0008, 0.08]
        command = 2.7 * curvature - (1.5 * offset + 4 * speed * yaw_error) / (speed**2 + 25) + jitter[0]
        pedal = min(0.3 * (24 - speed), 0.15 * (gap - 4 - time_gap * speed) + 0.5 * (lead_speed - speed)) + jitter[1]
        action = np.clip([command, pedal], [-0.1, -3.5], [0.1, 2])
        steering += 0.7 * (action[0] - steering)
        acceleration = max(acceleration + 0.4 * (action[1] - 0.0006 * speed**2 - acceleration), -speed / 0.2)
        speed = max(quantise_values(speed + 0.2 * acceleration, 1e-9), 0)
        turn = 0.2 * speed * np.tan(steering) / (2.7 + 0.001 * speed**2)
        heading, yaw_error = heading + np.degrees(turn), yaw_error + turn - 0.2 * speed * curvature
        offset += 0.2 * speed * np.sin(yaw_error)
        if rng.random() < 0.001 * speed:
            road_curvature = rng.normal(0, 0.003)
        if rng.random() < 0.015:
            lead_target = max(rng.uniform(-8, 30), 0)
        curvature += 0.005 * speed * (road_curvature - curvature)
        lead_speed += 0.2 * np.clip(2 * (lead_target - lead_speed), -3.2, 1.5)
        gap += 0.2 * (lead_speed - speed)
        is_crash = gap < 0 or abs(offset) > 1.8
        yield observation, action, speed / 24 - 0.3 * offset**2 - 0.03 * acceleration**2 - 50 * is_crash


def simulate_arm(rng):
    """Teleoperated pick-and-place at 15 Hz: five joint targets in degrees, a binary gripper and no rewards.

    The operator pauses between motions and retries a missed grasp. The table and the object are not observed.
    """
    home = np.array([0, -60, 70, 40, 0]) + rng.normal(0, 3, 5)
    source, destination = rng.normal([[-30, 22, 5, 60, 0], [40, 15, 10, 55, 0]], [12, 6, 8, 8, 25])
    clearance, object_width, pace = np.array([0, -30, -5, 0, 0]), rng.uniform(15, 35), rng.uniform(1.5, 3.5)
    grasp = [(source + clearance, 0), (source, 0), (source, 1)]
    transfer = [(source + clearance, 1), (destination + clearance, 1), (destination, 1), (destination, 0), (home, 0)]
    attempt_count = rng.choice([1, 2], p=[0.75, 0.25])
    target, joints, velocity, tremor, opening = home, home, np.zeros(5), np.zeros(5), 60.0
    for index, (waypoint, is_closed) in enumerate(grasp * attempt_count + transfer):
        is_holding = is_closed and index >= 3 * attempt_count - 1
        start, displacement = target, waypoint + rng.normal(0, 1, 5) - target
        step_count, idle_count = 6 + int(np.abs(displacement).max() / pace), rng.geometric(0.25 if index else 0.1)
        for phase in np.r_[np.zeros(idle_count), np.linspace(0, 1, step_count)]:
            if phase > 0:
                tremor = 0.8 * tremor + 0.3 * rng.normal(size=5)
                target = start + displacement * phase**3 * (10 - 15 * phase + 6 * phase**2) + tremor
            observation = np.append(quantise_values(joints, 360 / 4096), quantise_values(opening, 0.1))
            yield observation, np.append(quantise_values(target, 360 / 4096), is_closed), None
            sag = np.array([0, 1.2, 0.7, 0.2, 0]) * (1 + is_holding) * np.cos(np.radians(joints[1]))
            error = target + sag - joints
            velocity = np.clip(0.25 * velocity + 0.4 * (error - np.clip(error, -0.2, 0.2)), -6, 6)
            joints = joints + velocity + 0.03 * rng.normal(size=5) * (np.abs(velocity) > 0.05)
            joints[1] = min(joints[1], 28 - 0.3 * joints[2])  # contact with the table
            opening = np.clip(opening + (-9 if is_closed else 12), object_width * is_holding, 60)
        tremor = np.zeros(5)
    yield np.append(quantise_values(joints, 360 / 4096), quantise_values(opening, 0.1)), None, None
