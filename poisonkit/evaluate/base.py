"""The interface between the pipeline and each way to measure a trained policy."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar

from poisonkit.agents.policy import Policy
from poisonkit.data.dataset import Dataset
from poisonkit.sim.tasks import Task

Metrics = dict[str, float | None]  # of one policy, by name; None where a metric has no value


@dataclass(frozen=True)
class EvaluationContext:
    task: Task | None  # None without a simulator
    dataset_loaders: Mapping[str, Callable[[], Dataset]]  # by content hash

    def load_dataset(self, policy: Policy) -> Dataset:
        """The data that `policy` was trained on. It may have to be read from disk."""
        return self.dataset_loaders[policy.record["data_hash"]]()


class Evaluator(ABC):
    """Its metrics are stored with each run, and computed from the stored policy if the run lacks them.

    An instance must pickle, for Dask workers, and may be called on a background thread.
    """

    metric_names: ClassVar[tuple[str, ...]]  # the keys that `evaluate` returns

    @abstractmethod
    def get_parameters(self, task: Task | None) -> dict[str, int | str]:
        """The cache key of the metrics, which also names a file. No two evaluators may share a parameter name."""

    @abstractmethod
    def evaluate(self, policies: Sequence[Policy], context: EvaluationContext) -> list[Metrics]:
        """The metrics of each of the final `policies`."""

    def evaluate_interim(self, policies: Sequence[Policy], context: EvaluationContext) -> list[Metrics]:
        """Cheaper metrics for a point on the learning curve."""
        return [{} for _ in policies]

    def derive_metrics(self, metrics: Metrics, task: Task | None) -> Metrics:
        """Further metrics, which are computed again whenever stored `metrics` are read."""
        return {}

    def has_diverged(self, metrics: Metrics, task: Task | None) -> bool:
        """Whether `metrics` show that the policy's outputs are not finite."""
        return False

    def count_parallel_jobs(self, policy_count: int, task: Task | None) -> int:
        """How many rollout processes `evaluate` can use."""
        return 0
