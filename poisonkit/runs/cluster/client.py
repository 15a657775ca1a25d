"""Runs populations on Dask workers, one at a time on each."""

from __future__ import annotations

import dataclasses
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from poisonkit.engine.execution import Execution
from poisonkit.errors import PoisonkitError
from poisonkit.evaluate.base import Evaluator
from poisonkit.progress import logger, track_progress
from poisonkit.runs.cluster.worker import PortableRuns, describe_machine, measure_memory, train_population
from poisonkit.runs.executor import OUT_OF_MEMORY_ERRORS
from poisonkit.runs.jobs import Job, Machine
from poisonkit.runs.plans import JobBatch, split_batch
from poisonkit.runs.scheduler import finish_batch, schedule_batches
from poisonkit.runs.store import Store

if TYPE_CHECKING:
    from distributed import Client, Future

CONNECT_TIMEOUT_SECONDS = 10
WAIT_INTERVAL_SECONDS = 5.0
WORKER_TIMEOUT_SECONDS = 6 * 3600.0  # a batch system may queue a worker for hours


@dataclass(frozen=True)
class Cluster:
    client: Client
    device_name: str  # of each worker
    can_gain_workers: Callable[[], bool] = lambda: True

    def count_workers(self) -> int:
        return len(self.client.nthreads())

    def wait_for_worker(self) -> None:
        if self.count_workers():
            return
        logger.info("The cluster has no worker. Waiting up to %g hours for one.", WORKER_TIMEOUT_SECONDS / 3600)
        deadline = time.monotonic() + WORKER_TIMEOUT_SECONDS
        while not self.count_workers():
            if time.monotonic() >= deadline or not self.can_gain_workers():
                raise PoisonkitError("The cluster has no worker left. Start workers; the same command then resumes.")
            time.sleep(WAIT_INTERVAL_SECONDS)

    def wait_for_tasks(self, futures: Sequence[Future]) -> set[Future]:
        """Those that have finished within `WAIT_INTERVAL_SECONDS`."""
        from distributed import wait

        self.wait_for_worker()
        try:
            with self.client.as_current():
                return wait(futures, timeout=WAIT_INTERVAL_SECONDS, return_when="FIRST_COMPLETED").done
        except TimeoutError:
            return set()

    def run_task(self, function: Callable[..., Any], *arguments: Any) -> Any:
        future = self.client.submit(function, *arguments, pure=False)
        while not self.wait_for_tasks([future]):
            pass
        return future.result()

    def submit_batch(self, batch: JobBatch, evaluators: Sequence[Evaluator]) -> Future:
        arguments = PortableRuns.from_jobs(batch.jobs), self.device_name, batch.execution, evaluators
        return self.client.submit(train_population, *arguments, batch.plan_path.absolute(), pure=False)

    def measure_member_bytes(self, job: Job) -> int:
        return self.run_task(measure_memory, PortableRuns.from_jobs([job]), self.device_name)


@contextmanager
def open_cluster(address: str, device_name: str) -> Iterator[Cluster]:
    """Checks the cluster at once, so that a faulty one is reported before any poisoning or audit."""
    try:
        from distributed import Client
    except ImportError:
        raise PoisonkitError("--scheduler needs Dask. Install poisonkit with its `cluster` extra.") from None
    try:
        client = Client(address, timeout=CONNECT_TIMEOUT_SECONDS, set_as_default=False)
    except (OSError, ValueError) as error:
        raise PoisonkitError(f"No Dask scheduler answers at {address} ({error}). Check the address.") from None
    with client:
        cluster = Cluster(client, device_name)
        try:
            client.run_on_scheduler(_import_poisonkit)
            if cluster.count_workers():  # else a batch system may start them while the data is prepared
                cluster.run_task(describe_machine, device_name)
        except ImportError as error:
            raise PoisonkitError(
                f"The Dask cluster at {address} cannot import poisonkit ({error}). "
                "Install the same version on the scheduler and on every worker."
            ) from None
        yield cluster


def train_on_cluster(
    store: Store, jobs: Sequence[Job], cluster: Cluster, execution: Execution, evaluators: Sequence[Evaluator]
) -> None:
    if all(store.is_finished(job.name) for job in jobs):
        return
    machine: Machine = cluster.run_task(describe_machine, cluster.device_name)
    machine = dataclasses.replace(machine, device_count=max(cluster.count_workers(), 1))
    waiting = deque(schedule_batches(store, jobs, execution, machine, cluster.measure_member_bytes))
    running: dict[Future, JobBatch] = {}
    with track_progress("Runs", sum(len(each.jobs) for each in waiting)) as advance:
        while waiting or running:
            while waiting and len(running) < max(cluster.count_workers(), 1):
                batch = waiting.popleft()
                running[cluster.submit_batch(batch, evaluators)] = batch
            for future in cluster.wait_for_tasks(list(running)):
                finished = running.pop(future)
                following = _collect_batch(store, finished, future)
                waiting.extendleft(reversed(following))
                advance(len(finished.jobs) - sum(len(each.jobs) for each in following))


def _collect_batch(store: Store, finished: JobBatch, future: Future) -> list[JobBatch]:
    """Returns the batches that replace `finished`."""
    from distributed import KilledWorker

    try:
        outcomes = future.result()
    except OUT_OF_MEMORY_ERRORS:
        return split_batch(finished)
    except KilledWorker:
        raise PoisonkitError(
            "Several workers died while training one population. Raise their memory or their time limit (walltime); "
            "the same command then resumes."
        ) from None
    return finish_batch(store, finished, outcomes)


def _import_poisonkit() -> None:
    """Deserialising this function imports its module, as the scheduler must for every task."""
