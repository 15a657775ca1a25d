"""What a detector reports about rows, episodes or columns, and what repair consumes."""

import dataclasses
from collections.abc import Iterable, Mapping
from dataclasses import KW_ONLY, dataclass
from numbers import Real
from typing import Literal, get_args

import numpy as np
from numpy.typing import ArrayLike

from poisonkit.audit.repairs import Drop, Repair
from poisonkit.audit.transitions import Transitions, mask_rows
from poisonkit.data.schema import FIELDS, FLAG_FIELDS

Severity = Literal["error", "warning"]


@dataclass(frozen=True, eq=False)
class Finding:
    """A defect in `rows` or in `episodes`; with neither, in every row. These two and `columns` hold indices."""

    kind: str  # a key of KINDS, or a plug-in's own
    message: str  # one sentence, with the figures
    _: KW_ONLY
    field: str | None = None  # one of FIELDS or FLAG_FIELDS, or None if the detector cannot tell
    columns: ArrayLike | None = None  # of `field`
    rows: ArrayLike | None = None
    episodes: ArrayLike | None = None
    severity: Severity = "error"  # a warning flags no row, and is never repaired
    evidence: Mapping[str, float] = dataclasses.field(default_factory=dict)
    repair: Repair = dataclasses.field(default_factory=Drop)
    row_reason: str = ""  # completes "This row ..."; by default, the phrase of `kind`

    def list_rows(self, data: Transitions) -> np.ndarray:
        """Return the sorted indices of the rows that this finding covers."""
        if self.rows is not None:
            return np.unique(_to_indices(self.rows))
        if self.episodes is None:
            return np.arange(len(data))
        episodes = np.unique(_to_indices(self.episodes))
        lengths = data.episodes.lengths[episodes]
        return np.arange(lengths.sum()) + np.repeat(data.episodes.stops[episodes] - lengths.cumsum(), lengths)

    def compute_row_mask(self, data: Transitions) -> np.ndarray:
        return mask_rows(self.list_rows(data), len(data))

    def list_columns(self, data: Transitions) -> np.ndarray:
        """Return the indices `columns`, or those of the whole field if it is None."""
        if self.columns is None and self.field:
            return np.arange(len(data.schema.get_column_names(self.field)))
        return _to_indices(self.columns)

    def validate_against(self, data: Transitions) -> None:
        """Raise ValueError unless the attributes are consistent with each other and with `data`."""
        for name in ("kind", "message", "row_reason"):
            if not isinstance(value := getattr(self, name), str):
                raise ValueError(f"{name}={value!r}; expected a string")
        if self.field not in (None, *FIELDS, *FLAG_FIELDS):
            raise ValueError(f"field={self.field!r}; expected None or one of: {', '.join(FIELDS + FLAG_FIELDS)}")
        if self.severity not in get_args(Severity):
            raise ValueError(f"severity={self.severity!r}; expected one of: {', '.join(get_args(Severity))}")
        if not isinstance(self.evidence, Mapping) or not all(
            isinstance(name, str) and isinstance(value, Real) for name, value in self.evidence.items()
        ):
            raise ValueError(f"evidence={self.evidence!r}; expected a mapping from names to numbers")
        if not isinstance(self.repair, Repair):
            raise ValueError(f"repair={self.repair!r}; expected an instance of a class in poisonkit.audit.repairs")
        if self.rows is not None and self.episodes is not None:
            raise ValueError("both rows and episodes; expected at most one of them")
        if self.field not in FIELDS and (self.columns is not None or self.repair.requires_field):
            raise ValueError(f"field={self.field!r}, but columns and repairs of values require one of {FIELDS}")
        column_count = len(data.schema.get_column_names(self.field)) if self.field else 0
        for name, count in ("rows", len(data)), ("episodes", len(data.episodes)), ("columns", column_count):
            if (value := getattr(self, name)) is not None and not _is_index_array(np.asarray(value), count):
                raise ValueError(f"invalid {name}; expected a 1-D array of integer indices from 0 to {count - 1}")
        self.repair.validate_columns(self.list_columns(data))

    @property
    def is_empty(self) -> bool:
        return any(value is not None and not np.size(value) for value in (self.rows, self.episodes, self.columns))


def mask_flagged_rows(findings: Iterable[Finding], data: Transitions) -> np.ndarray:
    """Return a mask of the rows that the errors among `findings` cover."""
    mask = np.zeros(len(data), bool)
    for finding in findings:
        if finding.severity == "error":
            mask[finding.list_rows(data)] = True
    return mask


def _to_indices(values: ArrayLike | None) -> np.ndarray:
    return np.asarray(() if values is None else values, np.intp)


def _is_index_array(values: np.ndarray, count: int) -> bool:
    if values.ndim != 1 or not len(values):
        return values.ndim == 1
    return values.dtype.kind in "iu" and values.min() >= 0 and values.max() < count
