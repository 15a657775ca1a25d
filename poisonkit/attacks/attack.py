"""What an attack is given, and what it returns."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

import msgspec
import numpy as np

from poisonkit.agents.policy import Policy
from poisonkit.data.dataset import FIELDS, Dataset
from poisonkit.settings import Count, Fraction, NonNegative, Positive, Settings


class PGDConfig(Settings, frozen=True):
    pgd_steps: Count = 10
    pgd_step_size: Positive = 0.25  # as a fraction of the budget


class AttackSettings(Settings, frozen=True):
    """The settings that all methods share, where None stands for the method's default, and the method's `config`."""

    method: str = "global"
    rate: Fraction | None = None
    budget: Annotated[float, msgspec.Meta(ge=0, le=1e12)] | None = None
    total_energy: NonNegative | None = None
    fields: tuple[str, ...] = ()
    units: Literal["sd", "raw"] = "sd"
    reward_units: Literal["sd", "raw"] | None = None  # None: as `units`
    per_transition: bool = False
    norm: Literal["l2", "linf"] | None = None
    clip_actions: bool = True
    critic_algo: str = "iql"
    critic_steps: Count | None = None
    critic_settings: dict[str, Any] = msgspec.field(default_factory=dict)
    config: Any = Settings()  # an instance of the method's `config_type`

    def to_dict(self) -> dict[str, Any]:
        """Flat, as users give the settings. Stored manifests and cache keys hold PGD's keys for every method."""
        common = super().to_dict()
        config = common.pop("config")
        return common | PGDConfig().to_dict() | config


COMMON_SETTINGS = tuple(key for key in AttackSettings.__struct_fields__ if key != "config")
CRITIC_SETTINGS = ("critic_algo", "critic_steps", "critic_settings")
BUDGET_SETTINGS = ("budget", "units", "reward_units", "per_transition", "norm", "clip_actions")


@dataclass(frozen=True)
class Target:
    """The data under attack, with the earlier changes of a mixture in it."""

    data: Dataset
    fields: tuple[str, ...]
    count: int  # of rows to choose
    budget: float
    total_energy: float
    units: Mapping[str, np.ndarray]  # by field, one unit of the budget in each dimension; 0 where it is constant
    settings: AttackSettings
    rng: np.random.Generator
    find_critic: Callable[..., Policy]  # find_critic(index=0); other indices are trained with other seeds

    @property
    def config(self) -> Any:
        return self.settings.config

    @property
    def eligible_mask(self) -> np.ndarray:
        """Mask of the rows in which every field under attack exists."""
        return self.data.has_next if "next_observations" in self.fields else np.ones(len(self.data), bool)

    @property
    def category_count(self) -> int | None:
        """The number of actions if the only field is discrete actions, else None."""
        return self.data.schema.actions.category_count if self.fields == ("actions",) else None

    @property
    def width(self) -> int:
        return sum(len(self.units[name]) for name in self.fields)

    def sample_rows(self, mask: np.ndarray | None = None) -> np.ndarray:
        rows = np.flatnonzero(self.eligible_mask if mask is None else self.eligible_mask & mask)
        return np.sort(self.rng.choice(rows, min(self.count, len(rows)), replace=False))


@dataclass(frozen=True)
class Shift:
    """Add `steps` to `rows`. Each has the target's fields side by side, in units of the budget."""

    rows: np.ndarray
    steps: np.ndarray


@dataclass(frozen=True)
class NewRewards:
    """Replace the rewards of `rows`. No budget bounds this."""

    rows: np.ndarray
    rewards: np.ndarray


@dataclass(frozen=True)
class NewActions:
    """Replace the discrete actions of `rows` by the indices `actions`. No budget bounds this."""

    rows: np.ndarray
    actions: np.ndarray


@dataclass(frozen=True)
class NewDataset:
    """Replace the data, for an attack whose `budget` is None. Values, flags and the row count may all change."""

    rows: np.ndarray  # those of `dataset` that the attack chose
    dataset: Dataset
    details: Mapping[str, Any] = field(default_factory=dict)  # in JSON types, for the manifest and the truth file


Proposal = Shift | NewRewards | NewActions | NewDataset


@dataclass(frozen=True)
class Attack:
    propose: Callable[[Target], Proposal]
    rate: float
    budget: float | None  # None: `propose` returns a NewDataset, and the budget's settings are refused
    fields: tuple[str, ...]
    norms: tuple[Literal["l2", "linf"], ...] = ()  # in which a row's change may be measured; the first is the default
    pooled: bool = False  # the budget bounds the sum of squared sizes, and no single row
    mixture: bool = False  # each field is attacked in turn, on its own rows
    possible_fields: tuple[str, ...] = field(default=FIELDS)
    uses_critic: bool = True  # False refuses the critic's settings, and keeps the critic out of cache keys
    config_type: type[Settings] = Settings  # the method's own settings, which `propose` reads as `target.config`
    flips_actions: bool = False  # `propose` returns NewActions where the only field is discrete actions

    def list_settings(self) -> list[str]:
        """The settings that have an effect on this attack."""
        unused = (*(() if self.uses_critic else CRITIC_SETTINGS), *(() if self.pooled else ("total_energy",)))
        unused += BUDGET_SETTINGS if self.budget is None else ()
        return [*(key for key in COMMON_SETTINGS if key not in unused), *self.config_type.__struct_fields__]
