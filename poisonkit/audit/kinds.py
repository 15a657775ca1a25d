"""The built-in kinds of defect, and which of them a detector checks."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from poisonkit.audit.steps import FunctionT

# From the most specific cause to the least. Each phrase completes "This row ...".
KINDS = {
    "copied_column": "has a column that is a copy of another",
    "column_transform": "has a column with another unit, sign, offset or order",
    "misalignment": "has a value that belongs to another row",
    "stuck_value": "has a value that does not change",
    "out_of_range": "has a value outside the range of the other data",
    "duplicate_episode": "is in a copy of another episode",
    "false_boundary": "has an end flag that is wrong",
    "discontinuity": "has a jump in its state",
    "reward_mismatch": "has a reward that contradicts the other rewards",
    "anomalous_episode": "is in an episode with other dynamics",
    "perturbation": "has a value that contradicts the adjacent steps",
}


@dataclass(frozen=True)
class Unchecked:
    """A kind that a detector could not check: in `field`, or in any field if that is None."""

    kind: str
    reason: str  # completes "Not checked, because ..."
    field: str | None = None


def declare_kinds(*kinds: str) -> Callable[[FunctionT], FunctionT]:
    """Decorator for a detector: `kinds` count as checked if it runs, and as unchecked if it is skipped."""

    def set_kinds(detector: Any) -> Any:
        detector.kinds = kinds
        return detector

    return set_kinds


def get_kinds(detector: object) -> tuple[str, ...]:
    return getattr(detector, "kinds", ())
