"""The input that the rules share, and the wording of their messages."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from poisonkit.audit.columns import Profiles
from poisonkit.audit.findings import Finding
from poisonkit.audit.kinds import Unchecked
from poisonkit.audit.rules.runs import group_rows
from poisonkit.audit.rules.step_model import StepModel
from poisonkit.audit.transitions import Transitions
from poisonkit.data.episodes import EpisodeIndex
from poisonkit.text import MAX_LISTED_COUNT, format_list

NO_MODEL_REASON = "too few rows have a continuous state that moves"
NO_ORDER_REASON = "the rows are not in episode order"

Outcome = Finding | Unchecked  # what a rule yields


@dataclass(frozen=True, eq=False)
class RuleContext:
    data: Transitions
    profiles: Profiles
    model: StepModel | None

    @cached_property
    def groups(self) -> EpisodeIndex:
        return group_rows(self.data)

    @cached_property
    def residuals(self) -> np.ndarray:
        """Of `model` for each row. Without a model it has no columns."""
        return self.model.compute_row_residuals(self.data) if self.model else np.zeros((len(self.data), 0))

    @cached_property
    def distances(self) -> np.ndarray:
        return self.model.compute_distances(self.residuals) if self.model else np.zeros(len(self.data))

    def compute_errors(self, field: str, column: int, rows: np.ndarray) -> tuple[np.ndarray, float]:
        """Return how much the dynamics contradict `column` in each of `rows`, and the sensitivity of that measure."""
        if self.model is None:
            return np.zeros(len(rows)), 0.0
        projection, sensitivity = self.model.compute_projection(field, column)
        return np.linalg.norm(self.residuals[rows] @ projection, axis=1), sensitivity


def format_columns(data: Transitions, field: str, columns: Iterable[int]) -> str:
    names = data.schema.get_column_names(field)
    return format_list([names[column] for column in columns])


def group_by_overlap(row_sets: dict[int, np.ndarray]) -> list[tuple[list[int], np.ndarray]]:
    """Group the columns whose sorted rows mostly lie in those of a larger set. Return each group's columns and rows."""
    groups: list[list[int]] = []
    for column in sorted(row_sets, key=lambda column: -len(row_sets[column])):
        for group in groups[:MAX_LISTED_COUNT]:
            if np.isin(row_sets[column], row_sets[group[0]], kind="table").mean() > 0.5:
                group.append(column)
                break
        else:
            groups.append([column])
    return [(sorted(group), np.unique(np.concatenate([row_sets[column] for column in group]))) for group in groups]
