"""From a grid's cells to their results: creates the jobs, trains the unfinished ones, and evaluates them all."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial

import torch
from msgspec.structs import replace

from poisonkit.agents.policy import load_policy
from poisonkit.agents.run import Run
from poisonkit.data.dataset import Dataset
from poisonkit.engine.execution import Execution
from poisonkit.evaluate.base import Evaluator, Metrics
from poisonkit.evaluate.rollout import RolloutEvaluator
from poisonkit.runs.aggregation import ResultGrid
from poisonkit.runs.cluster.client import Cluster, train_on_cluster
from poisonkit.runs.evaluation import Evaluation
from poisonkit.runs.grid import Cell, DataT
from poisonkit.runs.jobs import Job, group_jobs
from poisonkit.runs.local import train_locally
from poisonkit.runs.results import RunResult
from poisonkit.runs.store import Store

MAX_LOADED_POLICIES = 32


def create_evaluators(episodes: int) -> list[Evaluator]:
    """The evaluators of every run of `train` and `study`."""
    return [RolloutEvaluator(episodes)]


def create_jobs(
    cells: Iterable[Cell[DataT]], load_dataset: Callable[[DataT, int], Dataset], execution: Execution
) -> dict[Cell[DataT], Job]:
    """`load_dataset(data, seed)` is called again before a job trains, so that no job keeps its dataset in memory."""

    def create_run(cell: Cell[DataT]) -> Run:
        return cell.condition.victim.create_run(load_dataset(cell.condition.data, cell.seed), cell.seed)

    runs = {cell: create_run(cell) for cell in cells}  # referenced together, so that they can share their datasets
    return {cell: Job.from_run(run, execution, partial(create_run, cell)) for cell, run in runs.items()}


def run_grid(
    store: Store, jobs: Mapping[Cell[DataT], Job], target: torch.device | Cluster, execution: Execution, episodes: int
) -> ResultGrid[DataT]:
    """Train on `target` the jobs that `store` lacks, and return the results of all."""
    job_list, evaluators = list(jobs.values()), create_evaluators(episodes)
    if isinstance(target, Cluster):
        train_on_cluster(store, job_list, target, execution, evaluators)
    else:
        train_locally(store, job_list, target, execution, evaluators)
    results = load_results(store, job_list, evaluators)
    return ResultGrid({cell: results[job.name] for cell, job in jobs.items()})


def load_results(store: Store, jobs: Sequence[Job], evaluators: Sequence[Evaluator]) -> dict[str, RunResult]:
    """Of finished `jobs`, by name. A metric that is not stored yet is computed from the stored policy."""
    results = {}
    for group in group_jobs(list({job.name: job for job in jobs}.values())).values():
        stored = {job.name: store.load_result(job.name) for job in group}
        finite_jobs = [job for job in group if not stored[job.name].diverged]
        metrics: dict[str, Metrics] = {name: {} for name in stored}
        for evaluator in evaluators if finite_jobs else ():
            for name, values in _get_metrics(store, finite_jobs, stored, evaluator).items():
                metrics[name] |= values
        evaluation = Evaluation.from_jobs(evaluators, group)
        for job in group:
            result = evaluation.record_metrics(stored[job.name], metrics[job.name], job.task)
            # A stored run may lack the settings that are omitted from its name.
            results[job.name] = replace(result, settings=job.agent.config.to_dict())
    return results


def evaluate_runs(store: Store, jobs: Mapping[Cell[DataT], Job], evaluator: Evaluator) -> dict[Cell[DataT], Metrics]:
    """The metrics of finished `jobs` on one task, for an evaluator that depends on what they are compared with."""
    stored = {job.name: store.load_result(job.name) for job in jobs.values()}
    finite_jobs = list({job.name: job for job in jobs.values() if not stored[job.name].diverged}.values())
    measured = _get_metrics(store, finite_jobs, stored, evaluator) if finite_jobs else {}
    metrics = {cell: measured.get(job.name, dict.fromkeys(evaluator.metric_names)) for cell, job in jobs.items()}
    return {cell: values | evaluator.derive_metrics(values, jobs[cell].task) for cell, values in metrics.items()}


def _get_metrics(
    store: Store, jobs: Sequence[Job], stored: Mapping[str, RunResult], evaluator: Evaluator
) -> dict[str, Metrics]:
    parameters = evaluator.get_parameters(jobs[0].task)
    metrics = {}
    for job in jobs:
        details = stored[job.name].details
        if parameters.items() <= details.items() and details.keys() >= set(evaluator.metric_names):
            metrics[job.name] = {name: details[name] for name in evaluator.metric_names}
        elif (cached := store.load_metrics(job.name, parameters)) is not None:
            metrics[job.name] = cached
    missing_names = [job.name for job in jobs if job.name not in metrics]
    evaluation = Evaluation.from_jobs([evaluator], jobs)
    for start in range(0, len(missing_names), MAX_LOADED_POLICIES):
        names = missing_names[start : start + MAX_LOADED_POLICIES]
        policies = [load_policy(store.get_policy_path(name)) for name in names]
        for name, values in zip(names, evaluation.evaluate_final(policies), strict=True):
            store.save_metrics(name, parameters, values)
            metrics[name] = values
    return metrics
