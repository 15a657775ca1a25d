"""Trains an output directory's unfinished runs in this process, one population at a time."""

from collections import deque
from collections.abc import Sequence
from concurrent.futures import Executor, Future

import torch

from poisonkit.agents.training import measure_member_bytes
from poisonkit.engine.execution import Execution
from poisonkit.evaluate.base import Evaluator
from poisonkit.progress import logger
from poisonkit.runs.evaluation import Evaluation
from poisonkit.runs.executor import OUT_OF_MEMORY_ERRORS, count_rollout_jobs, train_batch
from poisonkit.runs.jobs import Job, Machine, release_device_memory
from poisonkit.runs.plans import JobBatch, split_batch
from poisonkit.runs.scheduler import finish_batch, schedule_batches
from poisonkit.runs.store import Store
from poisonkit.runs.task_queue import open_task_queue

MAX_UNSAVED_BATCHES = 2  # each holds its policies in memory while it awaits evaluation


def train_locally(
    store: Store, jobs: Sequence[Job], device: torch.device, execution: Execution, evaluators: Sequence[Evaluator]
) -> None:
    """On a GPU, a population trains while the one before it is evaluated and saved."""
    machine = Machine.from_device(device)
    waiting = deque(
        schedule_batches(store, jobs, execution, machine, lambda job: measure_member_bytes(job.make_run(), device))
    )
    unsaved: deque[Future[list[JobBatch]]] = deque()
    job_counts = [
        count_rollout_jobs(Evaluation.from_jobs(evaluators, each.jobs), each.jobs[0].steps, len(each.jobs))
        for each in waiting
    ]
    started_count = 0
    try:
        with open_task_queue(device, max(job_counts, default=0)) as queue:
            while waiting or unsaved:
                if unsaved and (unsaved[0].done() or not waiting or len(unsaved) >= MAX_UNSAVED_BATCHES):
                    waiting.extendleft(reversed(unsaved.popleft().result()))
                    continue
                if device.type == "cuda":
                    release_device_memory()
                current, started_count = waiting.popleft(), started_count + 1
                first = current.jobs[0]
                description = f"{len(current.jobs)} x {first.agent.name}, {first.steps:,} steps on {device}"
                logger.info("Population %d of %d: %s.", started_count, started_count + len(waiting), description)
                unsaved.append(_submit_batch(store, current, device, evaluators, queue))
    except KeyboardInterrupt:
        logger.info("Interrupted. The same command resumes from the last checkpoint.")
        raise


def _submit_batch(
    store: Store, batch: JobBatch, device: torch.device, evaluators: Sequence[Evaluator], queue: Executor
) -> Future[list[JobBatch]]:
    """Train `batch`, and queue its evaluation and storage. The future's result is the batches that replace it."""
    runs, evaluation = [job.make_run() for job in batch.jobs], Evaluation.from_jobs(evaluators, batch.jobs)
    try:
        outcomes = train_batch(runs, device, batch.execution, evaluation, queue, batch.plan_path)
    except OUT_OF_MEMORY_ERRORS:
        return queue.submit(split_batch, batch)  # after any checkpoint write that is still queued
    return queue.submit(lambda: finish_batch(store, batch, outcomes.result()))
