"""Held-out systems: energy, water and traffic infrastructure. Do not develop or tune a detector on them."""

import numpy as np

from benchmarks.systems.simulation import quantise_values


def simulate_turbine(rng):
    """A 2 MW wind turbine at 1 Hz with pitch, torque and yaw commands. An overspeed terminates.

    The wind at the rotor is not observed: the nacelle anemometer and vane are noisy. The yaw wraps at 360 degrees.
    """
    mean_wind, turbulence = np.clip(10 * rng.weibull(2.5), 4.5, 17), rng.uniform(0.06, 0.15)
    wind, direction, veer = mean_wind, rng.normal(330, 50), 0.0
    yaw, speed, pitch = direction + rng.normal(0, 7), min(0.18 * wind, 1.8), 4.5 * max(wind - 11, 0) ** 0.8
    torque, integral, temperature = min(343 * speed**2, 1110), pitch, rng.normal(45 + 1.5 * wind, 4)
    gain, dither_std, filtered_vane, yaw_command = rng.uniform(15, 35), rng.choice([0, 1, 2]), 0.0, 0.0
    resolution = np.array([0.1, 0.1, 0.1, 0.01, 0.01, 1, 0.1])
    while True:
        misalignment = direction + veer - yaw
        sensors = np.array([wind, misalignment, yaw, speed * 30 / np.pi, pitch, 0.95 * torque * speed, temperature])
        observation = quantise_values(sensors + rng.normal(0, [0.35, 2.5, 0, 0.02, 0.01, 4, 0.05]), resolution)
        observation[2] %= 360
        if speed > 2.15:
            yield observation, None, None
            return
        measured_speed = observation[3] * np.pi / 30
        integral = np.clip(integral + 0.15 * gain * (measured_speed - 1.8), 0, 35)
        pitch_command = np.clip(integral + gain * (measured_speed - 1.8) + 0.3 * dither_std * rng.normal(), 0, 40)
        torque_command = np.clip(343 * measured_speed**2 + 15 * dither_std * rng.normal(), 0, 1110)
        filtered_vane += 0.08 * (observation[1] - filtered_vane)
        if abs(filtered_vane) > 7 or filtered_vane * yaw_command < 1:
            yaw_command = np.sign(filtered_vane) * (abs(filtered_vane) > 7) + 0.0
        pitch_step = np.clip(0.8 * (pitch_command - pitch), -4, 4)
        pitch, torque, yaw = pitch + pitch_step, torque + 0.9 * (torque_command - torque), yaw + 0.5 * yaw_command
        efficiency = np.exp(-(((5.5 * speed / wind - 1) / 0.75) ** 2) - pitch / 22 - (pitch / 28) ** 2)
        rotor_power = 2.0 * wind**3 * efficiency * np.cos(np.radians(misalignment)) ** 2
        speed += (rotor_power / speed - torque) / 6000
        temperature += 0.004 * (40 + 0.018 * torque * speed - temperature)
        wind = max(wind + 0.06 * (mean_wind - wind) + 0.3 * turbulence * mean_wind * rng.normal(), 2)
        veer, direction = 0.9 * veer + rng.normal(0, 1.5), direction + rng.normal(0, 0.4)
        reward = 0.95 * torque * speed / 2000 - 0.03 * abs(pitch_step) - 0.02 * abs(yaw_command) - 20 * (speed > 2.15)
        yield observation, np.array([pitch_command, torque_command, yaw_command]), reward


def simulate_aeration(rng):
    """An activated-sludge tank every 10 minutes, with blower and carbon dosing commands. Rain raises the inflow.

    An episode is under continuous oxygen control or intermittent aeration. The influent load is not observed.
    """
    hour, temperature, biomass = rng.integers(144) / 6, rng.uniform(11, 22), rng.uniform(0.85, 1.15)
    oxygen, ammonium, nitrate = rng.uniform([0.5, 1, 3], [2.5, 5, 9])
    is_intermittent, setpoint, blower, dose = rng.random() < 0.35, rng.uniform(1, 2.2), 50.0, 0.0
    probe, rain, rain_target, load_noise = oxygen, 0.0, 0.0, 0.0
    while True:
        daily_flow = 1 + 0.3 * np.sin(np.pi * (hour - 8) / 12) + 0.12 * np.sin(np.pi * (hour - 7) / 6)
        inflow = 800 * (daily_flow + rain) * rng.lognormal(0, 0.02)
        sensors = np.array([probe, ammonium, nitrate, inflow, temperature, 42 * blower])
        sensors = np.maximum(sensors + rng.normal(0, [0.03, 0.05, 0.08, 5, 0.02, 0.3 * blower]), 0)
        observation = np.append(quantise_values(sensors, np.array([0.01, 0.01, 0.01, 1, 0.1, 1])), hour)
        if is_intermittent:
            blower = 85.0 if observation[1] > 4 else 0.0 if observation[1] < 2 else 85.0 * (blower > 0)
        else:
            error = setpoint + 0.15 * (min(observation[1], 8) - 2) - observation[0]
            blower = np.clip(quantise_values(blower + 6 * error + rng.normal(0, 2), 0.5), 20, 100)
        if rng.random() < 0.08:
            dose = np.clip(quantise_values(5 * (observation[2] - 5) + rng.normal(0, 5), 2), 0, 40)
        cost = 0.01 * blower + 0.01 * dose + inflow / 800 * (0.2 * ammonium + 0.05 * nitrate)
        yield observation, np.array([blower, dose]), -cost - max(ammonium - 6, 0)
        dilution, activity = inflow / 64000, biomass * 1.05 ** (temperature - 16)
        influent = 30 * np.exp(load_noise) * (daily_flow + 0.3 * rain) / (daily_flow + rain)
        nitrification = 0.65 * activity * ammonium / (1 + ammonium) * oxygen / (0.5 + oxygen)
        denitrification = activity * (0.5 + 0.012 * dose) * nitrate / (2 + nitrate) * 0.9 / (0.9 + oxygen)
        uptake = (4.3 * nitrification + 0.9 * activity * oxygen / (0.3 + oxygen)) / max(oxygen, 1e-6)
        oxygen = (oxygen + 0.0055 * blower * 9.5) / (1 + 0.0055 * blower + uptake)  # implicit Euler step
        ammonium += dilution * (influent - ammonium) - nitrification
        nitrate += nitrification - denitrification - dilution * nitrate
        if rng.random() < (0.04 if rain_target else 0.003):
            rain_target = 0.0 if rain_target else rng.uniform(0.4, 1.3)
        probe, rain = probe + 0.8 * (oxygen - probe), rain + 0.15 * (rain_target - rain)
        temperature += 0.015 * (daily_flow - 1 - rain)
        load_noise, hour = 0.97 * load_noise + rng.normal(0, 0.03), round(6 * hour + 1) % 144 / 6


def simulate_intersection(rng):
    """A traffic signal that selects one of four phases every 5 s. Cameras count up to 25 vehicles in each of 8 lanes.

    Lanes 2k and 2k + 1 are green in phase k. An episode is under a fixed-time, actuated or longest-queue policy.
    """
    arrival_rates = np.repeat([0.55, 0.17, 0.4, 0.14], 2) * rng.uniform(0.6, 1.3) * rng.lognormal(0, 0.15, 8)
    queues, phase, green_count, platoon_offset = rng.poisson(8 * arrival_rates), int(rng.integers(4)), 1, rng.random()
    policy, step = rng.choice(["fixed_time", "actuated", "longest_queue"]), 0
    while True:
        counts = np.minimum(queues - (rng.random(8) < 0.015 * queues), 25)  # occlusion hides a vehicle
        demand = counts.reshape(4, 2).sum(1)
        if policy == "longest_queue":
            action = int(rng.integers(4) if rng.random() < 0.08 else np.argmax(demand + 7 * (np.arange(4) == phase)))
        elif policy == "actuated":
            action = (phase + (green_count >= 10 or (green_count >= 2 and demand[phase] <= 1))) % 4
        else:
            action = (phase + (green_count >= (7, 3, 5, 3)[phase])) % 4
        observation = np.r_[counts, np.eye(4)[phase], 5 * green_count]
        is_switch, rates = action != phase, arrival_rates.copy()
        rates[:2] *= 1 + 0.8 * np.sin(2 * np.pi * (step / 18 + platoon_offset))  # platoons from an upstream signal
        capacity = rng.binomial(3, 0.25 if is_switch else 0.85, 8) * (np.arange(8) // 2 == action)
        queues = np.clip(queues + rng.poisson(rates) - capacity, 0, 40)
        phase, green_count, step = action, 1 if is_switch else green_count + 1, step + 1
        yield observation, int(action), -0.1 * queues.sum() - 0.5 * is_switch
