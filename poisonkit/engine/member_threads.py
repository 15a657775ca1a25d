"""Trains the members of a CPU population on separate cores.

Cores share one small matrix product badly, and a whole population's activations do not fit in their caches.
"""

import threading
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import torch

from poisonkit.engine.learner import Learner
from poisonkit.engine.updater import StepRunner, Updater

# Weights times batch size. For less, Python's overhead for each member outweighs the gain.
MIN_MEMBER_WORK = 10**7
STEPS_PER_TASK = 5  # round-robin interval, so that the member count need not be a multiple of the core count


def should_use_member_threads(learner: Learner, member_count: int) -> bool:
    weight_count = sum(spec.weight_count for spec in learner.networks().values())
    return member_count > 1 and weight_count * learner.batch_size >= MIN_MEMBER_WORK


class MemberThreads:
    def __init__(self, updater: Updater, build_runner: Callable[[Updater], StepRunner]) -> None:
        self._updater = updater
        self._members = [updater.select_member(index) for index in range(len(updater.rng_keys))]
        self._worker_count = min(len(self._members), torch.get_num_threads())
        self._threads_per_worker = torch.get_num_threads() // self._worker_count
        with _set_thread_count(self._threads_per_worker):  # compiled code holds the count
            self._runners = [build_runner(member) for member in self._members]

    def run_steps(self, start: int, stop: int) -> None:
        for member in self._members:
            _copy_counters(self._updater, member)
        tasks, cancelled = deque((runner, start) for runner in self._runners), threading.Event()

        def run_tasks() -> None:
            torch.set_num_threads(self._threads_per_worker)
            while not cancelled.is_set():
                try:
                    runner, first = tasks.popleft()
                except IndexError:
                    return
                runner(first, last := min(first + STEPS_PER_TASK, stop))
                if last < stop:
                    tasks.append((runner, last))

        with _set_thread_count(self._threads_per_worker), ThreadPoolExecutor(self._worker_count) as executor:
            try:
                for future in [executor.submit(run_tasks) for _ in range(self._worker_count)]:
                    future.result()
            finally:
                cancelled.set()
        _copy_counters(self._members[0], self._updater)


def _copy_counters(source: Updater, destination: Updater) -> None:
    for counter, value in zip(destination.get_counters(), source.get_counters(), strict=True):
        counter.copy_(value)


@contextmanager
def _set_thread_count(count: int) -> Iterator[None]:
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)
