"""Trains one population to its end, with learning curves, checkpoints and the final evaluation."""

import time
from collections.abc import Callable, Sequence
from concurrent.futures import Executor, Future
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from poisonkit.agents.policy import Policy
from poisonkit.agents.run import Run
from poisonkit.agents.training import Training
from poisonkit.engine.execution import Execution
from poisonkit.progress import logger, track_progress
from poisonkit.rng import Stream
from poisonkit.runs.checkpoints import Checkpoint, CurvePoint
from poisonkit.runs.evaluation import Evaluation
from poisonkit.runs.plans import get_checkpoint_path, record_execution
from poisonkit.runs.results import RunResult
from poisonkit.sim.tasks import Task

CURVE_POINTS = 50
POINTS_BETWEEN_EVALUATIONS = 10
MIN_STEPS_FOR_INTERIM_EVALUATION = 5_000
CHECKPOINT_SECONDS = 30.0
STEPS_BETWEEN_CLOCK_READS = {"cpu": 100, "cuda": 2_000}  # reading the clock does not synchronise the device
OUT_OF_MEMORY_ERRORS = (torch.OutOfMemoryError, MemoryError)


@dataclass(frozen=True)
class Outcome:
    policy: Policy | None  # None if the run diverged
    result: RunResult


def count_rollout_jobs(evaluation: Evaluation, steps: int, member_count: int) -> int:
    """How many rollout processes a population can use; 0 if it may finish before they have started."""
    return evaluation.count_parallel_jobs(member_count) if steps >= MIN_STEPS_FOR_INTERIM_EVALUATION else 0


def train_batch(
    runs: Sequence[Run],
    device: torch.device,
    execution: Execution,
    evaluation: Evaluation,
    queue: Executor,
    plan_path: Path | None,
) -> Future[list[Outcome]]:
    """Train, and submit the final evaluation to `queue`, which must run its tasks in order.

    Resumes from the checkpoint of `plan_path` if there is one, and ends as an uninterrupted run would.
    """
    training = Training(runs, Stream.VICTIM, device, execution)
    population = training.population
    population.prepare_updates()
    if plan_path and population.execution != execution:
        record_execution(plan_path, population.execution)
    loop = _TrainingLoop(training, evaluation, queue, plan_path and get_checkpoint_path(plan_path))
    with track_progress(
        f"Training {len(runs)} x {runs[0].algo}", population.steps, population.completed_steps
    ) as advance:
        loop.train(advance)
    return loop.submit_final_evaluation()


class _TrainingLoop:
    """Queued calls hold copies on the CPU and no reference to the population, whose memory the next one needs."""

    def __init__(
        self, training: Training, evaluation: Evaluation, queue: Executor, checkpoint_path: Path | None
    ) -> None:
        self._training, self._queue, self._checkpoint_path = training, queue, checkpoint_path
        self._evaluation = evaluation
        self._points: list[CurvePoint] = []
        self._seconds = 0.0
        self._futures: list[Future[None]] = []
        self._last_write: Future[None] | None = None
        self._saved_at = time.monotonic()
        if checkpoint_path and checkpoint_path.exists():
            checkpoint = Checkpoint.load(checkpoint_path)
            training.population.load_state(checkpoint.state)
            self._points, self._seconds = checkpoint.points, checkpoint.seconds
            logger.info("Resuming from the checkpoint at step %s.", f"{training.population.completed_steps:,}")

    def train(self, advance: Callable[[int], None]) -> None:
        population = self._training.population
        point_steps = np.unique(np.linspace(0, population.steps, CURVE_POINTS + 1).round().astype(int))[1:]
        for point_step in point_steps[len(self._points) :].tolist():
            while population.completed_steps < point_step:
                self._train_until(point_step, advance)
                if population.completed_steps == point_step:
                    self._add_point()
                if population.completed_steps == population.steps or self._is_checkpoint_due():
                    self._submit_checkpoint()
                while self._futures and self._futures[0].done():
                    self._futures.pop(0).result()  # raises its exception now, not after hours of training

    def submit_final_evaluation(self) -> Future[list[Outcome]]:
        training = self._training
        shared = {"execution": training.execution_record, "train_seconds": self._seconds / len(training.runs)}
        records = [run.record | shared for run in training.runs]
        tasks = [run.dataset.task for run in training.runs]
        evaluate = partial(_evaluate_final_policies, self._evaluation, training.build_policies())
        return self._queue.submit(evaluate, records, tasks, self._points, self._futures)

    def _train_until(self, step: int, advance: Callable[[int], None]) -> None:
        """Stops earlier if a checkpoint is due. Nothing else waits for the device."""
        population, started = self._training.population, time.monotonic()
        stride = STEPS_BETWEEN_CLOCK_READS[population.device.type]
        while True:
            population.train(min(step, (population.completed_steps // stride + 1) * stride), advance)
            if population.completed_steps == step or self._is_checkpoint_due():
                break
        population.synchronize_device()
        self._seconds += time.monotonic() - started

    def _add_point(self) -> None:
        population = self._training.population
        losses = {f"{name}_loss": values for name, values in population.pop_mean_losses().items()}
        self._points.append({"step": [population.completed_steps] * population.size, **losses})
        is_due = len(self._points) % POINTS_BETWEEN_EVALUATIONS == 0 and population.completed_steps < population.steps
        if is_due and population.steps >= MIN_STEPS_FOR_INTERIM_EVALUATION:
            policies = self._training.build_policies()
            self._futures.append(self._queue.submit(_evaluate_point, self._evaluation, policies, self._points[-1]))

    def _is_checkpoint_due(self) -> bool:
        is_writing = self._last_write is not None and not self._last_write.done()
        is_old = time.monotonic() - self._saved_at >= CHECKPOINT_SECONDS
        return self._checkpoint_path is not None and is_old and not is_writing

    def _submit_checkpoint(self) -> None:
        """The write follows the queued evaluations, so the points that it stores have their metrics by then."""
        if self._checkpoint_path:
            state = {
                name: tensor.to("cpu", copy=True) for name, tensor in self._training.population.get_state().items()
            }
            checkpoint = Checkpoint(state, list(self._points), self._seconds)
            self._last_write = self._queue.submit(
                _save_checkpoint, checkpoint, self._checkpoint_path, list(self._futures)
            )
            self._futures.append(self._last_write)
            self._saved_at = time.monotonic()


def _evaluate_point(evaluation: Evaluation, policies: Sequence[Policy | None], point: CurvePoint) -> None:
    metrics = evaluation.evaluate_interim(policies)
    for name in dict.fromkeys(name for each in metrics for name in each):
        point[name] = [each.get(name) for each in metrics]


def _save_checkpoint(checkpoint: Checkpoint, path: Path, earlier_futures: Sequence[Future[None]]) -> None:
    _require_success(earlier_futures)
    checkpoint.save(path)


def _require_success(futures: Sequence[Future[None]]) -> None:
    """A failed evaluation leaves its point without metrics, and such a curve must not be stored."""
    for future in futures:
        future.result()


def _evaluate_final_policies(
    evaluation: Evaluation,
    policies: Sequence[Policy | None],
    records: Sequence[dict[str, Any]],
    tasks: Sequence[Task | None],
    points: Sequence[CurvePoint],
    earlier_futures: Sequence[Future[None]],
) -> list[Outcome]:
    _require_success(earlier_futures)
    outcomes = []
    for member, (policy, metrics) in enumerate(zip(policies, evaluation.evaluate_final(policies), strict=True)):
        curve = [{key: values[member] for key, values in point.items()} for point in points]
        trained = RunResult.from_document(records[member] | {"diverged": policy is None, "curve": curve})
        result = evaluation.record_metrics(trained, metrics, tasks[member])
        outcomes.append(Outcome(None if result.diverged else policy, result))
    return outcomes
