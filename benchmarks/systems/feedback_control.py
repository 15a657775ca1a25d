"""Development systems: feedback control of chemical, network and physiological processes."""

import numpy as np

from benchmarks.systems.simulation import quantise_values


def simulate_reactor(rng):
    """An exothermic stirred tank under PI or manual control. The analyser samples the concentration every 5 steps."""
    temperature, concentration, setpoint = rng.normal(75, 3), rng.uniform(0.35, 0.55), 75.0
    jacket, inlet, feed, valve, integral = temperature - 18, rng.normal(50, 2), 1.0, 50.0, 50.0
    activity, gain, is_manual, step = rng.uniform(0.85, 1.1), rng.uniform(3, 8), rng.random() < 0.25, 0
    while True:
        if step % 5 == 0:
            analysis = concentration + rng.normal(0, 0.003)
        if rng.random() < 0.015:
            setpoint = float(rng.integers(68, 84))
        sensors = np.array([temperature, jacket, inlet, valve]) + rng.normal(0, [0.05, 0.08, 0.05, 0.1])
        observation = quantise_values([*sensors, analysis, setpoint], np.array([0.1, 0.1, 0.1, 0.5, 0.001, 1]))
        error = observation[0] - setpoint
        integral = np.clip(integral + 0.04 * gain * error, 0, 100)
        if not is_manual or step == 0 or rng.random() < 0.2:
            demand = integral + gain * error + rng.normal(0, 4 if is_manual else 1)
            cooling = np.clip(quantise_values(demand, 5 if is_manual else 0.1), 0, 100)
        if rng.random() < 0.04:
            feed = quantise_values(rng.uniform(0.7, 1.3), 0.05)
        yield observation, np.array([cooling, feed]), 5 * feed * (1 - concentration) - 0.05 * error**2 - 0.01 * cooling
        valve += 0.6 * (cooling - valve) * (abs(cooling - valve) > 1)  # stiction
        reaction = 0.06 * activity * concentration * np.exp(5000 * (1 / 348 - 1 / (273 + temperature)))
        transfer = 0.1 * (temperature - jacket)
        concentration += 0.05 * feed * (1 - concentration) - reaction
        temperature += 0.05 * feed * (inlet - temperature) + 110 * reaction - transfer + rng.normal(0, 0.03)
        jacket += 1.5 * transfer + 0.0015 * valve * (20 - jacket)
        inlet, step = inlet + 0.02 * (50 - inlet) + rng.normal(0, 0.15), step + 1


def simulate_streaming(rng):
    """A video player that selects one of six bitrates for each 4 s chunk. The end of the video terminates."""
    bitrates, mean_log_bandwidth = np.array([0.3, 0.75, 1.2, 1.85, 2.85, 4.3]), rng.normal(0.7, 0.5)
    log_bandwidth, is_buffer_based, exploration = mean_log_bandwidth, rng.random() < 0.5, rng.choice([0.03, 0.2])
    buffer, level, throughput, download_time = 4.0, 0, np.exp(log_bandwidth), 1.2 / np.exp(log_bandwidth)
    for remaining_count in range(rng.integers(50, 200), -1, -1):
        complexity = rng.lognormal(0, 0.12)
        observation = np.array([buffer, throughput, download_time, bitrates[level], complexity, remaining_count])
        if remaining_count == 0:
            yield observation, None, None
            return
        limit = 0.2 * (buffer - 4) if is_buffer_based else 0.9 * throughput
        action = int(rng.integers(6)) if rng.random() < exploration else int((bitrates[1:] <= limit).sum())
        log_bandwidth += 0.1 * (mean_log_bandwidth - log_bandwidth) + 0.1 * rng.standard_t(5)
        chunk_size = 4 * bitrates[action] * complexity
        download_time = quantise_values(0.08 + chunk_size / np.exp(log_bandwidth), 0.001)
        stall_time, throughput = max(download_time - buffer, 0), chunk_size / download_time
        yield observation, action, bitrates[action] - 4.3 * stall_time - abs(bitrates[action] - bitrates[level])
        buffer, level = min(max(buffer - download_time, 0) + 4, 30), action


def simulate_insulin(rng):
    """An insulin pump and a glucose monitor in integer mg/dL, every 5 minutes. Meals are announced with an error."""
    glucose, minute, sensitivity = rng.uniform(90, 190), 5 * rng.integers(288), rng.lognormal(np.log(40), 0.2)
    basal_need, carb_ratio = rng.uniform(0.7, 1.2), sensitivity / 3.5 * rng.lognormal(0.1, 0.15)
    insulin, carbs, sensor_error, on_board, is_closed_loop = np.zeros(2), np.zeros(2), 0.0, 0.0, rng.random() < 0.6
    while True:
        sensor_error = 0.7 * sensor_error + rng.normal(0, 1.5)
        reading = np.clip(round(glucose + sensor_error), 40, 400)
        is_meal = minute // 60 in (7, 12, 19) and carbs[0] < 10 and rng.random() < 0.2
        meal = rng.uniform(25, 80) if is_meal else 15 * (reading < 70 and carbs[0] < 5)
        announced = quantise_values(meal * rng.lognormal(0, 0.2), 5) * (rng.random() > 0.1)
        factor = np.clip(1 + (reading - 120) / 70 - 0.1 * on_board + rng.normal(0, 0.15), 0, 3) if is_closed_loop else 1
        correction = max((reading - 130) / sensitivity - on_board, 0) * (rng.random() < 0.05)
        action = quantise_values([basal_need * factor, is_meal * announced / carb_ratio + correction], 0.05)
        risk = 22.77 * (np.log(reading) ** 1.084 - 5.381) ** 2  # blood glucose risk index
        yield np.array([reading, quantise_values(on_board, 0.01), announced, minute]), action, -risk
        insulin += [(action[0] - basal_need) / 12 + action[1], 0.09 * insulin[0]] - 0.09 * insulin
        carbs += [meal, 0.13 * carbs[0]] - 0.13 * carbs
        glucose += 0.455 * carbs[1] - 0.09 * sensitivity * insulin[1] + 0.015 * (125 - glucose) + rng.normal(0, 0.5)
        on_board, minute = 0.96 * on_board + action[1], (minute + 5) % 1440
