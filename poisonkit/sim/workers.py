"""Distributes simulation jobs over the usable cores."""

import importlib
import multiprocessing
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Executor
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from typing import TypeVar

from poisonkit.errors import PoisonkitError
from poisonkit.resources import get_core_limit, get_total_memory

ResultT = TypeVar("ResultT")

# Starting workers takes about as long as simulating this many steps.
MIN_PARALLEL_STEPS = 20_000
WORKER_BYTES = 2**30  # a worker that has imported PyTorch takes about half of this
IDLE_TIMEOUT_SECONDS = 300  # so that workers exit after their parent is killed
SINGLE_THREAD_ENVIRONMENT = dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"), "1")

# `run_jobs` sends every job to this pool where one is set.
active_pool: ContextVar[Executor | None] = ContextVar("active_pool", default=None)
# The cores of a process that shares its machine, such as a Dask worker.
assigned_core_count: ContextVar[int | None] = ContextVar("assigned_core_count", default=None)


def get_worker_count() -> int:
    """Return the number of cores that this process may use, capped by POISONKIT_WORKERS and by the memory."""
    import joblib

    if multiprocessing.current_process().daemon:  # which may have no children
        return 1
    cap = os.environ.get("POISONKIT_WORKERS")
    if cap and (not cap.isdecimal() or int(cap) < 1):
        raise PoisonkitError(f"POISONKIT_WORKERS cannot be {cap!r}: set it to an integer of 1 or more.")
    limits = int(cap or 0), get_core_limit(), assigned_core_count.get(), max(1, get_total_memory() // WORKER_BYTES)
    return min(joblib.cpu_count(), *filter(None, limits))


def run_jobs(jobs: Sequence[Callable[[], ResultT]], steps: int) -> Iterator[ResultT]:
    """Yield each job's result, in order. `steps` is about how many simulator steps they take together."""
    import joblib

    if pool := active_pool.get():
        return pool.map(_run_single_threaded, jobs)
    workers = min(get_worker_count(), len(jobs)) if steps > MIN_PARALLEL_STEPS else 1
    parallel = joblib.Parallel(workers, backend="loky", return_as="generator", batch_size=1, max_nbytes=None)
    return parallel(joblib.delayed(_run_single_threaded)(job) for job in jobs)


@contextmanager
def start_pool(process_count: int, modules: Sequence[str]) -> Iterator[Executor]:
    """Start processes that import `modules` at once, and kill them on exit, which fails any unfinished job."""
    from joblib.externals.loky import ProcessPoolExecutor

    pool = ProcessPoolExecutor(
        process_count,
        timeout=IDLE_TIMEOUT_SECONDS,
        initializer=_import_modules,
        initargs=(modules,),
        env=SINGLE_THREAD_ENVIRONMENT,
    )
    try:
        pool.submit(int)  # the first job starts all processes
        yield pool
    finally:
        pool.shutdown(kill_workers=True)


def _import_modules(modules: Sequence[str]) -> None:
    for name in modules:
        importlib.import_module(name)


def _run_single_threaded(job: Callable[[], ResultT]) -> ResultT:
    """A threaded matrix product may round differently, and a rollout amplifies the last bit."""
    from threadpoolctl import threadpool_limits

    with ExitStack() as stack:
        stack.enter_context(threadpool_limits(1, user_api="blas"))
        if torch := sys.modules.get("torch"):  # its BLAS is linked statically, where threadpoolctl cannot see it
            stack.callback(torch.set_num_threads, torch.get_num_threads())
            torch.set_num_threads(1)
        return job()
