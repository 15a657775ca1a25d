"""Development systems: hydraulic, thermal, electrochemical and inventory processes."""

import numpy as np

from benchmarks.systems.simulation import quantise_values


def simulate_tanks(rng):
    """Three coupled tanks with two pumps that saturate, and noisy level sensors with a resolution of 1 mm."""
    levels, setpoints, jitter = rng.uniform(0.1, 0.9, 3), rng.uniform(0.3, 0.8, 2), np.zeros(2)
    while True:
        measured = quantise_values(levels + rng.normal(0, 0.002, 3), 0.001)
        jitter = 0.85 * jitter + 0.12 * rng.normal(size=2)
        pumps = np.clip(0.4 + 1.5 * (setpoints - measured[[0, 2]]) + jitter, 0, 1)
        yield measured, pumps, -10 * (measured[1] - 0.5) ** 2 - 0.2 * pumps.sum()
        flows = 0.04 * np.sign(np.diff(levels)) * np.sqrt(np.abs(np.diff(levels)))
        inflows = np.array([0.06 * pumps[0] + flows[0], flows[1] - flows[0], 0.05 * pumps[1] - flows[1]])
        levels = np.clip(levels + inflows - 0.02 * np.sqrt(levels), 0, 1.2)


def simulate_building(rng):
    """Three rooms with hidden wall temperatures and thermometers with a resolution of 0.05 K, every 15 minutes.

    An episode is under a thermostat with hysteresis, or a proportional controller. The hour wraps at 24.
    """
    hour, weather, is_thermostat = rng.integers(96) / 4, rng.normal(6, 4), rng.random() < 0.4
    rooms, heaters, jitter = rng.normal(20, 1.5, 3), np.zeros(3), np.zeros(3)
    walls = rooms - 2
    while True:
        outside = weather + 4 * np.sin(2 * np.pi * (hour - 9) / 24)
        setpoint = 21 if 7 <= hour < 22 else 17
        measured = quantise_values(rooms + rng.normal(0, 0.02, 3), 0.05)
        jitter = 0.7 * jitter + 0.12 * rng.normal(size=3)
        if is_thermostat:
            heaters = np.where(np.abs(measured - setpoint) > 0.7, measured < setpoint, heaters)
        else:
            heaters = quantise_values(np.clip(0.4 + 0.2 * (setpoint - measured) + jitter, 0, 1), 0.01)
        reward = -0.3 * heaters @ [2, 1.5, 1] - np.maximum(np.abs(measured - setpoint) - 1, 0).sum()
        yield np.r_[measured, quantise_values(outside, 0.1), setpoint, hour], 100 * heaters, reward
        exchange = 0.05 * (rooms.mean() - rooms) + 0.12 * (walls - rooms) + 0.025 * (outside - rooms)
        walls = walls + 0.02 * (rooms - walls) + 0.003 * (outside - walls)
        rooms = rooms + exchange + heaters * [1.6, 1.3, 1.1] + rng.normal(0, 0.015, 3)
        hour, weather = (hour + 0.25) % 24, weather + 0.05 * rng.normal()


def simulate_battery(rng):
    """A cell on a test bench, in integer millivolts and without rewards. The set current is held for some steps."""
    charge, polarisation, temperature, current, demand = rng.uniform(0.2, 0.9), 0.0, rng.normal(25, 3), 0.0, 0.0
    resistance, hold_probability = rng.normal(0.03, 0.001), rng.choice([0.3, 0.8])
    while True:
        voltage = 3.3 + 0.8 * charge - 0.25 * np.exp(-12 * charge) + polarisation + resistance * current
        if rng.random() > hold_probability:
            demand = quantise_values(rng.normal(6 * (0.55 - charge), 2.5), 0.05) * (rng.random() > 0.1)
        sensors = [1000 * voltage + rng.normal(), 100 * charge, temperature + 0.03 * rng.normal(), current]
        yield quantise_values(sensors, np.array([1, 0.1, 0.1, 0.01])), np.array([demand]), None
        current = np.clip(demand, -40 * charge, 40 * (1 - charge)) + 0.01 * rng.normal()
        charge += current / 300
        polarisation += 0.2 * (0.02 * current - polarisation)
        temperature += 0.02 * current**2 - 0.03 * (temperature - 24)


def simulate_warehouse(rng):
    """Integer stock with Poisson demand, a lead time of two days and five discrete order sizes."""
    stock, pipeline, sales, weekday = rng.integers(10, 60), [10, 10], 10, rng.integers(7)
    order_up_to, exploration = rng.choice([55, 70, 90]), rng.choice([0.1, 0.4])
    while True:
        observation = np.array([stock, *pipeline, sales, weekday], float)
        order = int(np.clip(round((order_up_to - stock - sum(pipeline)) / 10), 0, 4))
        order = int(rng.integers(5)) if rng.random() < exploration else order
        available = min(stock + pipeline[0], 120)
        sales = min(available, rng.poisson(24 if weekday >= 5 else 12))
        stock, pipeline, weekday = available - sales, [pipeline[1], 10 * order], (weekday + 1) % 7
        yield observation, order, 3.0 * sales - 10 * order - 5 * (order > 0) - 0.1 * stock
