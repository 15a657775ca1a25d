"""Runs evaluations and file writes in the order of their submission, concurrently with training on a GPU."""

from collections.abc import Callable, Iterator
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from contextvars import Context, copy_context
from typing import Any, TypeVar

import torch

from poisonkit.sim.workers import active_pool, get_worker_count, start_pool

ResultT = TypeVar("ResultT")

CONCURRENT_DEVICE_TYPES = ("cuda",)  # training on a CPU leaves no core for evaluation
ROLLOUT_MODULES = ("poisonkit.agents.policy", "poisonkit.sim.rollouts", "gymnasium", "mujoco")


class InlineExecutor(Executor):
    """Runs a task within `submit`, which raises the task's exception."""

    def submit(self, function: Callable[..., ResultT], /, *args: Any, **kwargs: Any) -> Future[ResultT]:
        future: Future[ResultT] = Future()
        future.set_result(function(*args, **kwargs))
        return future


@contextmanager
def open_task_queue(device: torch.device, rollout_job_count: int) -> Iterator[Executor]:
    """Up to `rollout_job_count` processes start now, so that their imports overlap with compilation.

    Rollouts run in those processes: in this one they would hold the GIL, and delay the launches of updates.
    """
    if device.type not in CONCURRENT_DEVICE_TYPES:
        yield InlineExecutor()
        return
    with ExitStack() as stack:
        context = copy_context()
        queue = ThreadPoolExecutor(1, initializer=_copy_variables, initargs=(context,))
        stack.callback(queue.shutdown, cancel_futures=True)  # after the pool's exit, which ends a running evaluation
        if process_count := min(rollout_job_count, get_worker_count() - 1):  # one core launches the updates
            context.run(active_pool.set, stack.enter_context(start_pool(process_count, ROLLOUT_MODULES)))
        yield queue


def _copy_variables(context: Context) -> None:
    for variable, value in context.items():
        variable.set(value)
