"""Held-out systems: robots and a lander. Do not develop or tune a detector on them."""

import numpy as np

from benchmarks.systems.simulation import quantise_values

BEAM_ANGLES = np.radians(np.linspace(-110, 110, 12))


def simulate_rover(rng):
    """A differential-drive robot among pillars at 5 Hz, with 12 range beams of 4 m. The goal or a collision terminates.

    Positions are complex numbers, in a square room of 12 m. An episode is under a planner or a joystick operator.
    """
    position = rng.uniform(4, 5.2) * np.exp(1j * rng.uniform(-np.pi, np.pi))
    goal, pillars = -position * np.exp(0.5j * rng.normal()), rng.uniform(-5, 5, (12, 2)) @ [1, 1j]
    pillars = pillars[np.minimum(abs(pillars - position), abs(pillars - goal)) > 1.5]
    radii, heading = rng.uniform(0.2, 0.55, len(pillars)), rng.uniform(-np.pi, np.pi)
    is_joystick, max_speed, idle_count = rng.random() < 0.35, rng.choice([0.5, 0.7]), rng.integers(6)
    twist, jitter, is_done = np.zeros(2), np.zeros(2), False
    while True:
        beams = np.exp(1j * (heading + BEAM_ANGLES))
        centres = (pillars - position) / beams[:, None]
        chords = radii**2 - centres.imag**2
        hits = np.where((chords > 0) & (centres.real > 0), centres.real - np.sqrt(abs(chords)), np.inf)
        directions = np.array([beams.real, beams.imag])
        walls = (6 - np.sign(directions) * [[position.real], [position.imag]]) / abs(directions)
        ranges = np.minimum(np.minimum(hits.min(1, initial=np.inf), walls.min(0)) + rng.normal(0, 0.012, 12), 4).round(
            3
        )
        distance, bearing = abs(goal - position), np.angle((goal - position) * np.exp(-1j * heading))
        odometry = twist * (1 + rng.normal(0, 0.02, 2))
        observation = np.concatenate([ranges, [distance + rng.normal(0, 0.01), bearing], odometry])
        if is_done:
            yield observation, None, None
            return
        jitter = 0.8 * jitter + rng.normal(size=2) * ([0.05, 0.2] if is_joystick else [0.015, 0.06])
        repulsion = np.maximum(1 / ranges - 0.7, 0) @ (np.sign(BEAM_ANGLES) * np.cos(BEAM_ANGLES / 1.5))
        speed = max_speed * max(np.cos(bearing), 0.1) * min(ranges[4:8].min() / 1.2, 0.4 + distance, 1)
        action = np.clip(np.array([speed, 0.9 * bearing - 0.8 * repulsion]) + jitter, [0, -1.2], [max_speed, 1.2])
        idle_count = rng.integers(3, 12) if is_joystick and rng.random() < 0.01 else idle_count - 1
        action = (quantise_values(action, 0.05) if is_joystick else action) if idle_count <= 0 else np.zeros(2)
        twist = twist + np.clip(action - twist, [-0.2, -0.5], [0.1, 0.5])  # acceleration limits
        travel = 0.2 * twist * (1 + rng.normal(0, 0.03, 2))  # wheel slip
        position, heading = position + travel[0] * np.exp(1j * (heading + travel[1] / 2)), heading + travel[1]
        is_collision = (abs(pillars - position) < radii + 0.2).any() or max(
            abs(position.real), abs(position.imag)
        ) > 5.8
        is_success = abs(goal - position) < 0.3
        is_done = is_collision or is_success
        yield observation, action, 2 * (distance - abs(goal - position)) - 0.02 + 10 * is_success - 10 * is_collision


def simulate_insertion(rng):
    """Peg insertion at 10 Hz with end-effector deltas in [-1, 1], a wrist force sensor and no rewards.

    The pose is x, y, z in metres and yaw in radians. The hole is not observed. Full insertion terminates.
    """
    hole = rng.normal([0.55, 0, 0.1, 0], [0.02, 0.03, 0, 0.2])
    pose = rng.normal([0.45, 0, 0.26, 0], [0.03, 0.05, 0.03, 0.1])
    scale, tolerance = np.array([0.006, 0.006, 0.006, 0.03]), np.array([0.0015, 0.0015, 1, 0.03])
    estimate_error, force_bias = rng.normal(0, [0.003, 0.003, 0, 0.03]), rng.normal(0, 0.3, 3)
    target, velocity, force, jitter = pose, np.zeros(4), np.zeros(3), np.zeros(4)
    is_scripted, gain, idle_count = rng.random() < 0.4, rng.uniform(0.06, 0.14), rng.integers(8)
    while True:
        measured = pose + rng.normal(0, [2e-5, 2e-5, 2e-5, 2e-4])
        observation = np.r_[measured, velocity + scale * rng.normal(0, 0.1, 4), force + rng.normal(force_bias, 0.15)]
        if pose[2] < hole[2] - 0.025:
            yield observation, None, None
            return
        is_inside = pose[2] < hole[2]
        estimate_error *= 0.95 if force[2] > 1 else 1
        error = hole + estimate_error - target
        error[2] += min(1.5 * np.hypot(*error[:2]), 0.1) - 0.025 if not is_inside else -0.05
        jitter = 0.75 * jitter + rng.normal(0, 0.02 if is_scripted else 0.06, 4)
        action = np.clip(gain * error / scale + jitter + [0, 0, 0.02 * force[2], 0], -1, 1)
        if not is_scripted:
            idle_count = rng.integers(3, 10) if rng.random() < 0.015 else idle_count - 1
            action = quantise_values(action * (abs(action) > 0.04) * (idle_count <= 0), 1 / 350)  # input dead zone
        yield observation, action, None
        target = np.clip(target + scale * action, pose - 3 * scale, pose + 3 * scale)
        free_pose = pose + 0.5 * (target - pose) + 0.01 * velocity
        next_pose = free_pose.copy()
        if is_inside:
            next_pose = np.clip(free_pose, hole - tolerance, hole + tolerance)
            next_pose[2] = pose[2] + rng.uniform(0.25, 0.45) * (free_pose[2] - pose[2])  # friction in the hole
        elif free_pose[2] < hole[2] and (abs(free_pose - hole) > tolerance).any():
            next_pose = pose + 0.6 * (free_pose - pose)  # friction on the surface
            next_pose[2] = hole[2]
        force, velocity, pose = 3000 * (next_pose - free_pose)[:3], (next_pose - pose) / 0.1, next_pose


def simulate_lander(rng):
    """A planar lander at 10 Hz with four discrete commands, two leg contacts, limited fuel and no sensor noise.

    The commands are idle, left thruster, main engine and right thruster. Rest or a crash terminates.
    """
    state = np.r_[rng.normal(0, 5), rng.uniform(22, 30), rng.normal([0, -1, 0, 0], [1, 0.7, 0.1, 0.05])]
    fuel, exploration, descent_gain = rng.uniform(70, 100), rng.choice([0.02, 0.15, 0.45]), rng.uniform(0.15, 0.36)
    rest_count, is_crash = 0, False
    while True:
        x, y, x_speed, y_speed, angle, rate = state
        contacts = y + np.array([-1, 1]) * np.sin(angle) < 0.05
        observation = np.r_[state, fuel, contacts]
        if is_crash or rest_count == 8:
            yield observation, None, None
            return
        turn = np.clip(0.04 * x + 0.16 * x_speed, -0.4, 0.4) * min(y / 3, 1) - angle - 0.7 * rate
        needs_thrust = y_speed < -0.4 - descent_gain * y
        action = 2 if needs_thrust and abs(turn) < 0.2 else 0 if abs(turn) < 0.06 else 1 if turn > 0 else 3
        action = 0 if contacts.any() else int(rng.integers(4)) if rng.random() < exploration else action
        power = (fuel > 0) * rng.normal(1, 0.04) * 600 / (500 + fuel)
        thrust, side = 4.5 * power * (action == 2), power * ((action == 1) - (action == 3))
        x_speed += 0.1 * (-thrust * np.sin(angle) - 0.3 * side * np.cos(angle))
        y_speed += 0.1 * (thrust * np.cos(angle) - 0.3 * side * np.sin(angle) - 1.62)
        rate += 0.07 * side
        is_crash = (y + 0.1 * y_speed < 0 and (y_speed < -1.6 or abs(angle) > 0.4)) or abs(x) > 25
        if y + 0.1 * y_speed < 0:
            x_speed, y_speed, rate = 0.6 * x_speed, -y / 0.1, -4 * angle
        previous, fuel = state, max(fuel - (0, 0.1, 0.8, 0.1)[action], 0)
        state = np.array([x + 0.1 * x_speed, max(y + 0.1 * y_speed, 0), x_speed, y_speed, angle + 0.1 * rate, rate])
        rest_count = rest_count + 1 if contacts.all() else 0
        costs = [3 * np.hypot(*each[:2]) + 5 * np.hypot(*each[2:4]) + 30 * abs(each[4]) for each in (previous, state)]
        bonus = -100 if is_crash else 100 * (rest_count == 8)
        yield observation, action, costs[0] - costs[1] - (0, 0.03, 0.3, 0.03)[action] + bonus
