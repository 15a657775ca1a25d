"""The runs of an experiment: data x victims x seeds."""

from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

from poisonkit.agents.run import Run
from poisonkit.data.dataset import Dataset

DataT = TypeVar("DataT", bound=Hashable)  # identifies the training data; each command has its own type


@dataclass(frozen=True)
class Victim:
    name: str  # in reports
    algo: str
    settings: Mapping[str, Any] = field(hash=False)
    steps: int
    sam: float
    sam_on: tuple[str, ...]

    def create_run(self, dataset: Dataset, seed: int) -> Run:
        return Run(dataset, self.algo, self.settings, self.steps, seed, self.sam, self.sam_on)


@dataclass(frozen=True)
class Condition(Generic[DataT]):
    """The runs that differ only in their seed."""

    data: DataT
    victim: Victim


@dataclass(frozen=True)
class Cell(Generic[DataT]):
    """One run."""

    condition: Condition[DataT]
    seed: int


def build_grid(comparisons: Iterable[tuple[Victim, Sequence[DataT]]], seed_count: int) -> list[Cell[DataT]]:
    """Each of `comparisons` is a victim and the data that it is compared on. A cell that they share occurs once."""
    cells = (
        Cell(Condition(data, victim), seed)
        for victim, compared_data in comparisons
        for seed in range(seed_count)
        for data in compared_data
    )
    return list(dict.fromkeys(cells))
