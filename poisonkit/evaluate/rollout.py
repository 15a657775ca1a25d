"""Measures a policy by its mean return in the simulator."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from poisonkit.agents.policy import Policy
from poisonkit.evaluate.base import EvaluationContext, Evaluator, Metrics
from poisonkit.evaluate.scores import compute_mean_returns, normalise_return
from poisonkit.sim.rollouts import MAX_ENV_COUNT
from poisonkit.sim.tasks import Task

INTERIM_EPISODES = 5


@dataclass(frozen=True)
class RolloutEvaluator(Evaluator):
    episodes: int
    metric_names = ("return",)

    def get_parameters(self, task: Task | None) -> dict[str, int | str]:
        return {"episodes": self.episodes if task else 0}

    def evaluate(self, policies: Sequence[Policy], context: EvaluationContext) -> list[Metrics]:
        returns = (
            compute_mean_returns(context.task, policies, self.episodes) if context.task else [None] * len(policies)
        )
        return [{"return": value} for value in returns]

    def evaluate_interim(self, policies: Sequence[Policy], context: EvaluationContext) -> list[Metrics]:
        evaluate = RolloutEvaluator(INTERIM_EPISODES).evaluate if context.task else super().evaluate_interim
        return evaluate(policies, context)

    def derive_metrics(self, metrics: Metrics, task: Task | None) -> Metrics:
        """The reference scores are not part of a run's name, so they may have changed since it was stored."""
        return {"score": normalise_return(metrics["return"], task.reference_scores if task else None)}

    def has_diverged(self, metrics: Metrics, task: Task | None) -> bool:
        return task is not None and metrics["return"] is None

    def count_parallel_jobs(self, policy_count: int, task: Task | None) -> int:
        return policy_count * math.ceil(self.episodes / MAX_ENV_COUNT) if task else 0
