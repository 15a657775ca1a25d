"""Measures a policy by its mean return while a backdoor's trigger appears in its observations."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated

import msgspec
import numpy as np

from poisonkit.agents.policy import Policy
from poisonkit.agents.run import hash_json
from poisonkit.data.trigger import Trigger
from poisonkit.evaluate.base import EvaluationContext, Evaluator, Metrics
from poisonkit.evaluate.scores import compute_mean_returns, normalise_return
from poisonkit.rng import Stream
from poisonkit.settings import Count, Settings
from poisonkit.sim.tasks import Task


class TriggerSchedule(Settings, frozen=True):
    """From step `start` of an episode, the trigger appears for `duration` steps in every `interval`."""

    interval: Count = 20
    duration: Count = 1
    start: Annotated[int, msgspec.Meta(ge=0)] = 0

    def is_active(self, step: int) -> bool:
        return step >= self.start and (step - self.start) % self.interval < self.duration


@dataclass(frozen=True)
class TriggeredEvaluator(Evaluator):
    """On the episodes of `RolloutEvaluator`. Only the policy's input changes, and not the simulator's state."""

    trigger: Trigger
    schedule: TriggerSchedule
    episodes: int
    metric_names = ("triggered_return",)

    def get_parameters(self, task: Task | None) -> dict[str, int | str]:
        return {"trigger": hash_json(msgspec.to_builtins([self.trigger, self.schedule, self.episodes]))}

    def evaluate(self, policies: Sequence[Policy], context: EvaluationContext) -> list[Metrics]:
        assert context.task is not None
        returns = compute_mean_returns(context.task, policies, self.episodes, self._apply_trigger)
        return [{"triggered_return": value} for value in returns]

    def derive_metrics(self, metrics: Metrics, task: Task | None) -> Metrics:
        reference_scores = task.reference_scores if task else None
        return {"triggered_score": normalise_return(metrics["triggered_return"], reference_scores)}

    def _apply_trigger(self, observations: np.ndarray, step: int) -> np.ndarray:
        if not self.schedule.is_active(step):
            return observations
        return self.trigger.apply(observations, Stream.ACTING.create_generator(0, step))
