"""Packs runs into populations that fit in memory."""

from __future__ import annotations

import dataclasses
import gc
import math
import sys
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from poisonkit.agents.agent import Agent
from poisonkit.agents.run import Run
from poisonkit.data.dataset import FIELDS
from poisonkit.engine.execution import Execution
from poisonkit.engine.replay_buffer import compute_capacity
from poisonkit.resources import get_available_memory
from poisonkit.sim.tasks import Task

# Above these, a larger population is no faster for each member, and a kill or a failure costs more.
MAX_MEMBERS = {"cpu": 8, "cuda": 256}
# Of a whole population. Above it, the activations exceed a CPU's caches.
MAX_CPU_RELATIVE_MEMORY = 45
IQL_ACTIVATION_BYTES = 8 * 2**20  # an upper bound
DEVICE_WEIGHT_COPIES = 7  # weights, gradients, moments, targets and spare copies
HOST_WEIGHT_COPIES = 12  # for a GPU: a checkpoint, its serialised form, and policies that await evaluation


@dataclass(frozen=True, eq=False)
class Job:
    """A run whose dataset is loaded only when it trains."""

    name: str  # of its directory
    population_key: str
    steps: int
    agent: Agent[Any]
    member_bytes: int
    data_hash: str
    data_bytes: int
    make_run: Callable[[], Run]
    task: Task | None = None

    @classmethod
    def from_run(cls, run: Run, execution: Execution, make_run: Callable[[], Run] | None = None) -> Job:
        agent, data = run.agent, run.dataset
        activations = agent.relative_memory * IQL_ACTIVATION_BYTES
        return cls(
            name=run.compute_name(execution),
            population_key=run.population_key,
            steps=run.steps,
            agent=agent,
            member_bytes=int(DEVICE_WEIGHT_COPIES * count_weight_bytes(agent) + activations),
            data_hash=data.content_hash,
            data_bytes=2 * sum(getattr(data, name).nbytes for name in FIELDS),  # as loaded, and in the replay buffer
            make_run=make_run or (lambda: run),
            task=data.task,
        )


@dataclass(frozen=True)
class Machine:
    """The resources of the process that trains a population, which may be a Dask worker."""

    device_type: str
    budget_bytes: int  # 50% of the device's free memory
    host_budget_bytes: int | None = None  # the same for the host of a GPU
    device_count: int = 1  # of such devices that train in parallel

    @classmethod
    def from_device(cls, device: torch.device, process_limit: int | None = None) -> Machine:
        host_budget_bytes = get_available_memory(process_limit) // 2
        if device.type == "cpu":
            return cls(device.type, host_budget_bytes)
        torch.cuda.empty_cache()
        return cls(device.type, torch.cuda.mem_get_info(device)[0] // 2, host_budget_bytes)

    def get_member_limit(self, job: Job, job_count: int) -> int:
        """For populations like `job`, where `job_count` jobs are to be trained in all."""
        if self.device_type == "cuda":
            return min(MAX_MEMBERS["cuda"], math.ceil(job_count / self.device_count))
        return min(MAX_MEMBERS["cpu"], max(1, int(MAX_CPU_RELATIVE_MEMORY / job.agent.relative_memory)))

    def can_fit(self, jobs: Sequence[Job], budget_factor: int = 1) -> bool:
        """A job that is too large for the memory still fits alone."""
        data_bytes = sum({job.data_hash: job.data_bytes for job in jobs}.values())
        agent = jobs[0].agent
        width = 2 * agent.observation_size + agent.action_size + 2
        # Only a GPU commits the replay buffer's padding.
        buffer_bytes = max(data_bytes, 4 * width * compute_capacity(1, width) if self.device_type == "cuda" else 0)
        fits_device = buffer_bytes + sum(job.member_bytes for job in jobs) <= budget_factor * self.budget_bytes
        host_bytes = data_bytes + HOST_WEIGHT_COPIES * count_weight_bytes(agent) * len(jobs)
        fits_host = self.host_budget_bytes is None or host_bytes <= budget_factor * self.host_budget_bytes
        return len(jobs) == 1 or (fits_device and fits_host)


def pack_jobs(jobs: Sequence[Job], machine: Machine) -> list[list[Job]]:
    """Batches of even size, so that they reuse compiled code."""
    batches = []
    for group in group_jobs(jobs).values():
        for count in range(math.ceil(len(group) / machine.get_member_limit(group[0], len(jobs))), len(group) + 1):
            size = math.ceil(len(group) / count)
            parts = [group[start : start + size] for start in range(0, len(group), size)]
            if all(map(machine.can_fit, parts)):
                batches += parts
                break
    return batches


def apply_measured_memory(jobs: Sequence[Job], unfinished: Sequence[Job], measure: Callable[[Job], int]) -> list[Job]:
    """Replace the estimate of `member_bytes`, with one measurement for each kind of population that is left."""
    measured = {}
    for key, group in group_jobs(unfinished).items():
        if len(group) > 1:
            try:
                measured[key] = measure(group[0])
            except torch.OutOfMemoryError:
                measured[key] = sys.maxsize
    return [dataclasses.replace(job, member_bytes=measured.get(job.population_key, job.member_bytes)) for job in jobs]


def group_jobs(jobs: Sequence[Job]) -> dict[str, list[Job]]:
    """By `population_key`."""
    groups = defaultdict(list)
    for job in jobs:
        groups[job.population_key].append(job)
    return groups


def count_weight_bytes(agent: Agent[Any]) -> int:
    return 4 * sum(spec.weight_count for spec in agent.networks().values())


def release_device_memory() -> None:
    """Free what earlier populations left in reference cycles and in PyTorch's allocator."""
    gc.collect()
    torch.cuda.empty_cache()
