"""Development systems: vehicles and machines."""

import numpy as np


def simulate_crane(rng):
    """A trolley with a swinging load and end stops. No noise; half of the operators damp the swing."""
    state, damping, jitter = np.array([rng.uniform(-2, 2), 0, rng.normal(0, 0.1), 0]), rng.choice([0, 1.5]), 0.0
    goal = rng.uniform(-2.5, 2.5)
    while True:
        position, velocity, angle, rate = state
        jitter = 0.8 * jitter + 0.25 * rng.normal()
        force = np.clip(0.6 * (goal - position) - 0.7 * velocity + damping * angle + jitter, -1, 1)
        yield np.append(state, goal), np.array([force]), -abs(goal - position) - 2 * angle**2 - 0.1 * force**2
        acceleration = 2 * force - 0.3 * velocity
        velocity += 0.1 * acceleration
        rate += 0.1 * (-4.9 * np.sin(angle) - 0.5 * acceleration * np.cos(angle) - 0.1 * rate)
        position += 0.1 * velocity
        state = np.array([np.clip(position, -3, 3), velocity * (abs(position) < 3), angle + 0.1 * rate, rate])


def simulate_boat(rng):
    """A boat with a wrapped heading in gusts. The episode terminates with a bonus at the origin."""
    position, heading = rng.uniform(20, 60) * np.exp(1j * rng.uniform(0, 2 * np.pi)), rng.uniform(-np.pi, np.pi)
    speed, turn_rate, jitter, skill = rng.uniform(0, 1), 0.0, np.zeros(2), rng.choice([0.1, 0.5, 1.0])
    while True:
        observation = np.array([position.real, position.imag, heading, speed, turn_rate])
        if abs(position) < 3:
            yield observation, None, None
            return
        jitter = 0.8 * jitter + 0.3 * rng.normal(size=2)
        bearing = np.angle(-position * np.exp(-1j * heading))
        action = np.clip(np.array([0.3, skill * bearing - 0.5 * turn_rate]) + jitter, -1, 1)
        speed += 0.25 * (1 + action[0]) - 0.15 * speed
        turn_rate += 0.15 * action[1] - 0.3 * turn_rate + 0.005 * rng.normal()
        heading = (heading + 0.5 * turn_rate + np.pi) % (2 * np.pi) - np.pi
        distance = abs(position)
        position += 0.25 * speed * np.exp(1j * heading) + 0.02 * (rng.normal() + 1j * rng.normal())
        yield observation, action, distance - abs(position) + 50.0 * (abs(position) < 3)


def simulate_lift(rng):
    """A cabin with three discrete motor commands, an integer floor counter and no rewards."""
    height, velocity, temperature, command = rng.uniform(0, 30), 0.0, rng.uniform(20, 40), 1
    goal = 3.0 * rng.integers(11)
    while True:
        if rng.random() < 0.02:
            goal = 3.0 * rng.integers(11)
        if rng.random() < 0.6:
            demand = goal - height - 2 * velocity
            command = int(rng.integers(3)) if rng.random() < 0.3 else 1 + int(np.sign(demand) * (abs(demand) > 0.5))
        yield np.array([height, velocity, temperature + 0.02 * rng.normal(), height // 3]), command, None
        velocity += 0.3 * (command - 1) - 0.1 * velocity
        height += 0.2 * velocity
        temperature += 0.5 * (command != 1) - 0.02 * (temperature - 20)


def simulate_drone(rng):
    """A quadrotor in gusts at 20 Hz, with a hidden motor lag, noisy sensors and a wrapped yaw. A crash terminates."""
    position, velocity = np.r_[rng.normal(0, 3, 2), rng.uniform(1.5, 6)], rng.normal(0, 0.5, 3)
    angles, rates = np.r_[rng.normal(0, 0.05, 2), rng.uniform(-np.pi, np.pi)], np.zeros(3)
    motors, jitter, wind, clumsiness = np.zeros(4), np.zeros(4), np.zeros(3), rng.choice([0.08, 0.15, 0.3])
    sensor_std = np.repeat([0.005, 0.01, 0.002, 0.01], 3)
    while True:
        observation = np.r_[position, velocity, angles, rates] + sensor_std * rng.normal(size=12)
        if position[2] < 0:
            yield observation, None, None
            return
        jitter = 0.85 * jitter + clumsiness * rng.normal(size=4)
        demand = (-0.05 * complex(*position[:2]) - 0.1 * complex(*velocity[:2])) * np.exp(-1j * angles[2])
        torques = 3 * (np.clip([-demand.imag, demand.real], -0.4, 0.4) - angles[:2]) - 0.6 * rates[:2]
        action = np.clip(np.r_[0.15 * (2.5 - position[2]) - 0.25 * velocity[2], torques, 0] + jitter, -1, 1)
        motors += 0.7 * (action - motors)
        wind = 0.95 * wind + 0.08 * rng.normal(size=3)
        rates = rates + 0.05 * ([12, 12, 5] * motors[1:] - 1.5 * rates)
        angles = (angles + 0.05 * rates + np.pi) % (2 * np.pi) - np.pi
        tilt = complex(np.sin(angles[1]), -np.sin(angles[0])) * np.exp(1j * angles[2])
        thrust = 9.81 * (1 + 0.6 * motors[0]) * np.array([tilt.real, tilt.imag, np.cos(angles[:2]).prod()])
        velocity = velocity + 0.05 * (thrust - [0, 0, 9.81] + 0.4 * (wind - velocity))
        position = position + 0.05 * velocity
        reward = 1 - 0.2 * np.linalg.norm(position - [0, 0, 2.5]) - 0.05 * action @ action
        yield observation, action, reward - 100 * (position[2] < 0)
