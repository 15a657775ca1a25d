"""What `clean` does about a finding. A repair applies to the finding's `field`, `columns` and rows or episodes."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from poisonkit.text import format_count


@dataclass(frozen=True)
class Repair:
    description: ClassVar[str]  # completes "`clean` would ..."
    requires_field: ClassVar[bool] = False

    def describe_effect(self) -> str:
        return self.description

    def validate_columns(self, columns: np.ndarray) -> None:
        """Raise ValueError unless the parameters fit the finding's column indices."""


@dataclass(frozen=True)
class Keep(Repair):
    description = "change nothing"


@dataclass(frozen=True)
class Drop(Repair):
    description = "drop the rows"


@dataclass(frozen=True)
class Impute(Repair):
    """Estimates `field` from the rest of the transition."""

    description = "impute the values that the adjacent data determines, and drop the other rows"
    requires_field = True


@dataclass(frozen=True)
class Relink(Repair):
    """Resolves a broken link to one of the two copies of its state."""

    description = "keep the copy of each state that fits the dynamics"


@dataclass(frozen=True)
class InsertBoundary(Repair):
    """Marks each row as a timeout. A next observation that is the following row's observation becomes unknown."""

    description = "end the episode after each of the rows"


@dataclass(frozen=True)
class DiscardNextState(Repair):
    """For a row whose next observation is wrong, and whose other values are true. The row also ends its episode."""

    description = "discard the next state of the rows"


@dataclass(frozen=True)
class RemoveEndFlags(Repair):
    description = "remove the terminal and timeout flags of the rows"


@dataclass(frozen=True)
class ConvertToTimeouts(Repair):
    description = "turn the terminals into timeouts"


@dataclass(frozen=True)
class Transform(Repair):
    """The base of the repairs that recover the true values exactly."""

    requires_field = True


@dataclass(frozen=True)
class InvertAffine(Transform):
    """`logged[:, columns[i]] = factors[i] * true[:, columns[i]] + offsets[i]`."""

    factors: tuple[float, ...]
    offsets: tuple[float, ...]

    def describe_effect(self) -> str:
        steps = [
            f"{verb} {_format_values(values)}"
            for verb, values, identity in (("subtract", self.offsets, 0), ("divide by", self.factors, 1))
            if any(value != identity for value in values)
        ]
        return ", then ".join(steps) or Keep.description

    def validate_columns(self, columns: np.ndarray) -> None:
        if not np.shape(self.factors) == np.shape(self.offsets) == columns.shape:
            raise ValueError(f"repair={self}; expected one factor and one offset for each of {len(columns)} columns")
        if not np.isfinite([self.factors, self.offsets]).all() or not np.all(self.factors):
            raise ValueError(f"repair={self}; expected finite offsets, and finite factors other than 0")


@dataclass(frozen=True)
class PermuteColumns(Transform):
    """`true[:, columns[i]] = logged[:, source_columns[i]]`."""

    source_columns: tuple[int, ...]
    description = "restore the order of the columns"

    def validate_columns(self, columns: np.ndarray) -> None:
        if sorted(self.source_columns) != sorted(columns):
            raise ValueError(f"repair={self}; expected a permutation of the columns {columns.tolist()}")


@dataclass(frozen=True)
class ShiftField(Transform):
    """`logged[t] = true[t - lag]` within an episode, so a positive lag is late. Rows without a value are dropped."""

    lag: int

    def describe_effect(self) -> str:
        distance = f"{format_count(abs(self.lag), 'row')} {'earlier' if self.lag > 0 else 'later'}"
        return f"move the values {distance}, and drop the rows that are left without one"

    def validate_columns(self, columns: np.ndarray) -> None:
        if not isinstance(self.lag, int | np.integer) or not self.lag:
            raise ValueError(f"repair={self}; expected an integer lag other than 0")


def _format_values(values: tuple[float, ...]) -> str:
    texts = [f"{value:.4g}" for value in values]
    if len(set(texts)) == 1:
        return texts[0]
    return f"({', '.join(texts)})" if len(texts) <= 6 else "a value for each column"
