"""Estimates a study's run time, from one second of training on this device."""

import time

import numpy as np
import torch

from poisonkit.agents.run import Run
from poisonkit.agents.training import Training
from poisonkit.data.dataset import Dataset
from poisonkit.engine.execution import Execution
from poisonkit.rng import Stream
from poisonkit.sim.workers import get_worker_count

SECONDS_PER_EPISODE = 0.3  # on one core: 1,000 MuJoCo steps, and its part of the interim evaluations
ASSUMED_ROW_COUNT = 1_000_000  # for data that would have to be simulated or downloaded to be counted
BENCHMARK_MEMBERS = {"cpu": 2, "cuda": 32}


def estimate_audit_cost(rows: int) -> float:
    """Of the default suite, in IQL updates. Fitting is capped at a few thousand rows; scoring is linear in `rows`."""
    return min(300 + rows / 3, 2_200) + rows / 600


def estimate_seconds(device: torch.device, execution: Execution, updates: float, episodes: int) -> float:
    return updates / _measure_iql_update_rate(device, execution) + episodes * SECONDS_PER_EPISODE / get_worker_count()


def _measure_iql_update_rate(device: torch.device, execution: Execution) -> float:
    states = np.random.default_rng(0).normal(size=(1000, 17))
    ends = np.ones(len(states), bool)
    data = Dataset(states, states[:, :6], states[:, 0], states, terminals=ends, timeouts=~ends, has_next=ends)
    runs = [Run(data, "iql", {}, 10**6, seed) for seed in range(BENCHMARK_MEMBERS[device.type])]
    population = Training(runs, Stream.VICTIM, device, Execution(execution.precision, compile=False)).population
    population.train(2)
    started, before = time.perf_counter(), population.completed_steps
    while time.perf_counter() - started < 1:
        population.train(population.completed_steps + 5)
        population.synchronize_device()
    return (population.completed_steps - before) * len(runs) / (time.perf_counter() - started)
