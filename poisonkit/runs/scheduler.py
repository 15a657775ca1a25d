"""Decides which batches to train, in this process or on a cluster, and what follows from each one's outcomes."""

from collections.abc import Callable, Sequence

from poisonkit.engine.execution import Execution
from poisonkit.runs.executor import Outcome
from poisonkit.runs.jobs import Job, Machine, apply_measured_memory
from poisonkit.runs.plans import JobBatch, plan_batches, plan_float32_retry
from poisonkit.runs.store import Store


def schedule_batches(
    store: Store,
    jobs: Sequence[Job],
    execution: Execution,
    machine: Machine,
    measure_member_bytes: Callable[[Job], int] | None = None,
) -> list[JobBatch]:
    """Batches for the `jobs` that `store` lacks. `measure_member_bytes` is called only for a GPU."""
    unfinished = [job for job in jobs if not store.is_finished(job.name)]
    if measure_member_bytes and machine.device_type == "cuda":
        jobs = apply_measured_memory(jobs, unfinished, measure_member_bytes)
    return plan_batches(store.pending_directory, jobs, {job.name for job in unfinished}, execution, machine)


def finish_batch(store: Store, batch: JobBatch, outcomes: Sequence[Outcome]) -> list[JobBatch]:
    """Store the outcomes. Returns a batch for the members that must be trained again, if there are any."""
    overflowed = []
    for job, outcome in zip(batch.jobs, outcomes, strict=True):
        if store.is_finished(job.name):
            continue
        if outcome.result.diverged and outcome.result.execution["precision"] == "float16":
            overflowed.append(job)
        else:
            store.save_result(job.name, outcome.result, outcome.policy)
    retries = [plan_float32_retry(batch, overflowed)] if overflowed else []
    batch.delete_files()
    return retries
