"""What a dataset holds: its fields, and the columns of its observations and actions."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from poisonkit.errors import PoisonkitError

FIELDS = ("observations", "actions", "rewards", "next_observations")
FLAG_FIELDS = ("terminals", "timeouts")

Bounds = tuple[np.ndarray, np.ndarray]  # low and high, each (size,) float64 and infinite where unbounded
ColumnNames = Mapping[str, tuple[str, ...]]  # by field: "observations" or "actions"


@dataclass(frozen=True, eq=False)
class Space:
    """A vector of continuous values, or one column of indices from 0 to `category_count` - 1."""

    column_names: tuple[str, ...]
    dtype: np.dtype
    bounds: Bounds | None = None  # as the source declares them
    category_count: int | None = None  # None if continuous

    @property
    def size(self) -> int:
        return len(self.column_names)


@dataclass(frozen=True, eq=False)
class Schema:
    observations: Space  # of `next_observations` too
    actions: Space
    fields: frozenset[str]  # those of FIELDS and FLAG_FIELDS that the source stores; the others are inferred

    @property
    def sizes(self) -> tuple[int, int]:
        """The observation size and the action size."""
        return self.observations.size, self.actions.size

    def get_column_names(self, field: str) -> tuple[str, ...]:
        """Return a label for each column of `field`: `actions[torque]`, or `actions[0]` if the source has no names.

        A name that has its own brackets, such as `observation.state[left_wrist]`, is its own label.
        """
        space = {"observations": self.observations, "next_observations": self.observations, "actions": self.actions}
        if field not in space:
            return (field,)
        prefix = "next " if field == "next_observations" else ""
        return tuple(prefix + name if name.endswith("]") else f"{field}[{name}]" for name in space[field].column_names)


def describe_space(
    values: np.ndarray,
    column_names: Sequence[str] | None,
    bounds: Bounds | None = None,
    categories: range | None = None,
) -> Space:
    """Without `column_names`, each column of `values` is named by its index."""
    names = tuple(column_names or map(str, range(values.shape[1])))
    return Space(names, values.dtype, bounds, len(categories) if categories else None)


def check_column_names(column_names: ColumnNames, sizes: Mapping[str, int], name: str) -> None:
    """Raise unless each entry of `column_names` has as many distinct printable names as `sizes` gives for its field."""
    for field, names in column_names.items():
        if field not in sizes:
            raise PoisonkitError(f"{name} has column names for {field!r}; expected {' or '.join(sizes)}.")
        is_text = all(isinstance(column_name, str) and column_name.isprintable() for column_name in names)
        if not is_text or not len(set(names)) == len(names) == sizes[field]:
            raise PoisonkitError(
                f"{name} has the column names {list(names)!r:.200} for {field}; expected {sizes[field]} distinct "
                "printable strings."
            )
