"""The result type of the state search and the action search."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from poisonkit.audit.models.base import Residuals
from poisonkit.audit.models.transition import DynamicsModel
from poisonkit.data.arrays import freeze_array


@dataclass(frozen=True, eq=False)
class SearchResult:
    model: DynamicsModel  # the dynamics, refitted without the flagged rows if there are any
    residuals: Residuals  # of `model`
    scores: np.ndarray
    flagged_mask: np.ndarray
    remark: str
    evidence: Mapping[str, float] = field(default_factory=dict)
    warning: str = ""  # why the flagged values may be true; if set, they are neither errors nor repaired

    def __post_init__(self) -> None:
        freeze_array(self.scores)
        freeze_array(self.flagged_mask)
