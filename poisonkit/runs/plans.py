"""The unfinished populations in an output directory's pending/.

KEY.json          a population's members and execution mode, so that it resumes with the same bits
KEY.safetensors   its latest checkpoint
"""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path

from msgspec.structs import replace

from poisonkit.agents.run import hash_json
from poisonkit.engine.execution import Execution
from poisonkit.errors import PoisonkitError
from poisonkit.progress import logger
from poisonkit.runs.checkpoints import Checkpoint
from poisonkit.runs.jobs import Job, Machine, pack_jobs
from poisonkit.runs.json_files import read_json, write_json


@dataclass(frozen=True)
class JobBatch:
    jobs: Sequence[Job]
    execution: Execution
    device_type: str
    plan_path: Path

    def delete_files(self) -> None:
        get_checkpoint_path(self.plan_path).unlink(missing_ok=True)
        self.plan_path.unlink(missing_ok=True)


def get_checkpoint_path(plan_path: Path) -> Path:
    return plan_path.with_suffix(".safetensors")


def record_execution(plan_path: Path, execution: Execution) -> None:
    """Store the mode that runs after a fallback, so that a resumed run uses the same kernels."""
    write_json(plan_path, read_json(plan_path) | {"execution": execution.to_dict()})


def plan_batches(
    directory: Path, jobs: Sequence[Job], unfinished_names: Collection[str], execution: Execution, machine: Machine
) -> list[JobBatch]:
    """Batches for the unfinished jobs: first those that an earlier command planned, if they suit `machine`."""
    requested = {job.name: job for job in jobs}
    waiting = {name: job for name, job in requested.items() if name in unfinished_names}
    batches = []
    for path in sorted(directory.glob("[!.]*.json")):
        plan = read_json(path)
        names = plan["runs"]
        if not requested.keys() >= set(names):
            continue  # another command's
        members, device_type = [requested[name] for name in names], plan.get("device", machine.device_type)
        stored = JobBatch(members, Execution(**plan["execution"]), device_type, path)
        is_suitable = device_type == machine.device_type and machine.can_fit(members)
        if waiting.keys() & names and (is_suitable or get_checkpoint_path(path).exists()):
            batches += _split_to_fit(stored, machine)
            waiting = {name: job for name, job in waiting.items() if name not in names}
        else:
            stored.delete_files()
    for members in pack_jobs(list(waiting.values()), machine):
        resolved = members[0].agent.resolve_execution(execution, machine.device_type, members[0].steps, len(members))
        batches.append(_write_batch(directory, members, resolved, machine.device_type))
    return batches


def split_batch(parent: JobBatch) -> list[JobBatch]:
    """Replace a batch that does not fit in memory by its halves, each with its part of any checkpoint."""
    member_count, path = len(parent.jobs), get_checkpoint_path(parent.plan_path)
    if member_count == 1:
        raise PoisonkitError(
            f"The run {parent.jobs[0].name} is out of memory on {parent.device_type}, even alone. "
            "Free some memory, or lower batch_size or hidden."
        )
    logger.warning("A population of %d does not fit in memory, so it continues as two.", member_count)
    checkpoint, middle = Checkpoint.load(path) if path.exists() else None, math.ceil(member_count / 2)
    halves = []
    for members in (slice(middle), slice(middle, None)):
        halves.append(_write_batch(parent.plan_path.parent, parent.jobs[members], parent.execution, parent.device_type))
        if checkpoint:
            checkpoint.select_members(members, member_count).save(get_checkpoint_path(halves[-1].plan_path))
    parent.delete_files()
    return halves


def plan_float32_retry(parent: JobBatch, jobs: Sequence[Job]) -> JobBatch:
    """From step 0, for members that diverged with float16 operands, where an overflow may be the only cause."""
    names = ", ".join(job.name for job in jobs)
    logger.warning("Training again in float32, after divergence with float16 operands: %s.", names)
    return _write_batch(
        parent.plan_path.parent, jobs, replace(parent.execution, precision="float32"), parent.device_type
    )


def _split_to_fit(stored: JobBatch, machine: Machine) -> list[JobBatch]:
    """Splitting changes the rounding, so a stored batch may use all free memory where a new one uses half."""
    if machine.can_fit(stored.jobs, budget_factor=2):
        return [stored]
    return [part for half in split_batch(stored) for part in _split_to_fit(half, machine)]


def _write_batch(directory: Path, jobs: Sequence[Job], execution: Execution, device_type: str) -> JobBatch:
    plan = {"runs": [job.name for job in jobs], "execution": execution.to_dict(), "device": device_type}
    path = directory / f"{hash_json(plan)}.json"
    write_json(path, plan)
    return JobBatch(jobs, execution, device_type, path)
