"""The tasks that run on Dask workers."""

import dataclasses
import multiprocessing
import threading
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from poisonkit.agents.agent import Agent
from poisonkit.agents.registry import AGENTS
from poisonkit.agents.run import Run
from poisonkit.agents.training import measure_member_bytes
from poisonkit.code_hash import is_builtin
from poisonkit.engine.execution import Execution, find_device
from poisonkit.errors import PoisonkitError
from poisonkit.evaluate.base import Evaluator
from poisonkit.runs.evaluation import Evaluation
from poisonkit.runs.executor import Outcome, count_rollout_jobs, train_batch
from poisonkit.runs.jobs import Job, Machine, release_device_memory
from poisonkit.runs.task_queue import open_task_queue
from poisonkit.sim.workers import assigned_core_count, get_worker_count

_device_lock = threading.Lock()  # a worker with several threads still has one GPU


@dataclass(frozen=True)
class PortableRuns:
    """Runs with their data, so that Dask can start a task again when its worker dies."""

    runs: Sequence[Run]
    records: Sequence[dict[str, Any]]  # of `runs`, as the client sees them
    agent: Agent[Any]  # unpickling it loads a plug-in that only the client has registered

    @classmethod
    def from_jobs(cls, jobs: Sequence[Job]) -> "PortableRuns":
        runs = [job.make_run() for job in jobs]
        # Only saving needs the layout, which may refer to this machine's files.
        bare = {run.dataset: run.dataset.replace(layout=None) for run in runs}
        portable = [dataclasses.replace(run, dataset=bare[run.dataset]) for run in runs]
        return cls(portable, [_describe_run(run) for run in runs], runs[0].agent)

    def unpack_runs(self) -> Sequence[Run]:
        """On a worker, which must resolve each run to the same record as the client."""
        if not is_builtin(type(self.agent)):
            AGENTS[self.runs[0].algo] = type(self.agent)
        for run, expected in zip(self.runs, self.records, strict=True):
            actual = _describe_run(run)
            differing = sorted(key for key in actual | expected if actual.get(key) != expected.get(key))
            if differing:
                raise PoisonkitError(
                    f"A Dask worker differs from this machine in a run's {', '.join(differing)}. "
                    "Install the same versions of poisonkit and of the task's package on every worker."
                )
        return self.runs


def describe_machine(device_name: str) -> Machine:
    from distributed import get_worker

    return Machine.from_device(find_device(device_name), get_worker().memory_manager.memory_limit)


def measure_memory(portable: PortableRuns, device_name: str) -> int:
    with _device_lock:
        return measure_member_bytes(portable.unpack_runs()[0], find_device(device_name))


def train_population(
    portable: PortableRuns, device_name: str, execution: Execution, evaluators: Sequence[Evaluator], plan_path: Path
) -> list[Outcome]:
    with _device_lock:
        runs, device = portable.unpack_runs(), find_device(device_name)
        _configure_worker_threads()
        release_device_memory()
        shared_path = plan_path if plan_path.exists() else None  # the worker may not see the output directory
        evaluation = Evaluation.from_runs(evaluators, runs)
        with open_task_queue(device, count_rollout_jobs(evaluation, runs[0].steps, len(runs))) as queue:
            return train_batch(runs, device, execution, evaluation, queue, shared_path).result()


def _describe_run(run: Run) -> dict[str, Any]:
    return run.record | {"task": run.dataset.task is not None}


def _configure_worker_threads() -> None:
    """Dask's nanny limits libraries to one thread, and starts a daemon, which may have no rollout processes."""
    from distributed import get_worker

    multiprocessing.current_process().daemon = False  # rollout processes exit by themselves if this one is killed
    assigned_core_count.set(get_worker().state.nthreads)
    torch.set_num_threads(get_worker_count())
