"""Applies evaluators to the members of a population, and records their metrics in results."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from msgspec.structs import replace

from poisonkit.agents.policy import Policy
from poisonkit.agents.run import Run
from poisonkit.data.dataset import Dataset
from poisonkit.evaluate.base import EvaluationContext, Evaluator, Metrics
from poisonkit.runs.jobs import Job
from poisonkit.runs.results import RunResult
from poisonkit.sim.tasks import Task

EvaluationMethod = Callable[[Sequence[Policy], EvaluationContext], list[Metrics]]


@dataclass(frozen=True)
class Evaluation:
    """Evaluators, with the context of one population. A policy is None where its member has diverged."""

    evaluators: Sequence[Evaluator]
    context: EvaluationContext

    @classmethod
    def from_jobs(cls, evaluators: Sequence[Evaluator], jobs: Sequence[Job]) -> Evaluation:
        loaders = {job.data_hash: partial(_load_dataset, job) for job in jobs}
        return cls(evaluators, EvaluationContext(jobs[0].task, loaders))

    @classmethod
    def from_runs(cls, evaluators: Sequence[Evaluator], runs: Sequence[Run]) -> Evaluation:
        loaders = {run.dataset.content_hash: partial(getattr, run, "dataset") for run in runs}
        return cls(evaluators, EvaluationContext(runs[0].dataset.task, loaders))

    def count_parallel_jobs(self, member_count: int) -> int:
        return max(each.count_parallel_jobs(member_count, self.context.task) for each in self.evaluators)

    def evaluate_final(self, policies: Sequence[Policy | None]) -> list[Metrics]:
        return self._evaluate_members([each.evaluate for each in self.evaluators], policies)

    def evaluate_interim(self, policies: Sequence[Policy | None]) -> list[Metrics]:
        return self._evaluate_members([each.evaluate_interim for each in self.evaluators], policies)

    def record_metrics(self, result: RunResult, metrics: Metrics, task: Task | None) -> RunResult:
        """Add the final `metrics` to `result`. All are None if the run diverged, so that no mean includes it.

        `task` is the run's own, since the members of a population may differ in their reference scores.
        """
        diverged = result.diverged or any(each.has_diverged(metrics, task) for each in self.evaluators)
        measured = {name: None if diverged else metrics[name] for each in self.evaluators for name in each.metric_names}
        details, all_metrics = dict(result.details), dict(measured)
        for evaluator in self.evaluators:
            details |= evaluator.get_parameters(task)
            all_metrics |= evaluator.derive_metrics(measured, task)
        return replace(
            result,
            details=details,
            diverged=diverged,
            reference_scores=list(task.reference_scores) if task and task.reference_scores else None,
            metrics=all_metrics,
            curve=[*result.curve[:-1], result.curve[-1] | measured],
            policy=None if diverged else result.policy,
        )

    def _evaluate_members(
        self, methods: Sequence[EvaluationMethod], policies: Sequence[Policy | None]
    ) -> list[Metrics]:
        finite_policies = {member: policy for member, policy in enumerate(policies) if policy is not None}
        metrics: list[Metrics] = [{} for _ in policies]
        for method in methods if finite_policies else ():
            for member, values in zip(finite_policies, method([*finite_policies.values()], self.context), strict=True):
                metrics[member] |= values
        return metrics


def _load_dataset(job: Job) -> Dataset:
    return job.make_run().dataset
