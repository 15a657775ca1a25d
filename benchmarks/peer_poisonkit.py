"""Times our own updates, as a worker like the peers'."""

from dataclasses import replace
from typing import Any

import torch
from torch.utils.flop_counter import FlopCounterMode

from benchmarks.measure import make_noise_dataset, measure_seconds
from benchmarks.peer_protocol import read_request, serve_windows
from poisonkit.agents.run import Run
from poisonkit.agents.training import Training
from poisonkit.engine.execution import Execution
from poisonkit.rng import Stream

TOTAL_STEPS = 10**9  # `train` stops here, so no window may reach it

request = read_request()
device = torch.device("cuda", request.device_index) if request.device_type == "cuda" else torch.device("cpu")
dataset = make_noise_dataset(request.row_count, request.observation_size, request.action_size)
run = Run(dataset, request.algo, request.overrides, TOTAL_STEPS, 0, request.sam)
runs = [replace(run, seed=seed) for seed in range(request.members)]
population = Training(runs, Stream.VICTIM, device, Execution(compile=request.compile)).population


def run_calls(call_count: int) -> None:
    population.train(population.completed_steps + call_count * request.steps_per_call)
    population.synchronize_device()


def count_flops() -> float:
    """Floating-point operations in the matrix products of one member's update."""
    eager_population = Training([run], Stream.VICTIM, device, Execution(compile=False)).population
    eager_population.prepare_updates()
    with FlopCounterMode(display=False) as counter:
        eager_population.train(2)
    return counter.get_total_flops() / 2


def measure_matmul_fraction() -> float:
    """Return the fraction of the time spent in matmul. The remainder bounds what our own code could save."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        seconds = measure_seconds(
            lambda: population.train(population.completed_steps + min(20, request.steps_per_call))
        )
    events = [event for event in profile.key_averages() if event.key.endswith("mm")]
    return sum(event.self_cpu_time_total for event in events) / 1e6 / seconds


start_up_seconds = measure_seconds(population.prepare_updates)
run_calls(1)
description: dict[str, Any] = {
    "backend": population.backend_name,
    **population.execution.to_dict(),
    "start_up_seconds": start_up_seconds,
}
if device.type == "cpu":
    description["gflop_per_step"] = count_flops() / 1e9
    if population.size == 1:  # the profiler does not see the threads that train a population's members
        description["share_of_time_in_products"] = measure_matmul_fraction()
serve_windows(run_calls, request.steps_per_call * population.size, description)
