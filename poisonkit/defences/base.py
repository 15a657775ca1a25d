"""What a defence receives and returns."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from poisonkit.audit.results import Audit
from poisonkit.data.dataset import Dataset
from poisonkit.errors import PoisonkitError
from poisonkit.settings import Settings


@dataclass(frozen=True)
class DefenceContext:
    """It holds neither the clean data nor the ground truth, which a defender would not have."""

    config: Any  # an instance of the defence's `config_type`
    seed: int
    device: torch.device
    audit: Callable[[Dataset], Audit]  # runs only when called
    whole_episodes: bool = False  # the output format cannot drop single rows or move a boundary


@dataclass(frozen=True)
class DefenceResult:
    dataset: Dataset
    summary: Mapping[str, Any] = field(default_factory=dict)  # JSON-compatible values


class DefenceRefusedError(PoisonkitError):
    """The defence cannot be applied to this dataset. A study reports that cell as refused, and continues."""


@dataclass(frozen=True)
class Defence:
    apply: Callable[[Dataset, DefenceContext], DefenceResult]
    config_type: type[Settings] = Settings
