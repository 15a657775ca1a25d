"""The statistics in an attack's summary."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from poisonkit.agents.policy import Policy
from poisonkit.attacks.attack import AttackSettings
from poisonkit.attacks.projection import compute_row_norms
from poisonkit.attacks.registry import ATTACKS
from poisonkit.attacks.td_error import compute_batch_q, compute_td_error, evaluate_rows
from poisonkit.data.dataset import Dataset
from poisonkit.data.ground_truth import GroundTruth

REPLACEMENT_NOTES = {
    "rewards": "nothing for rewards, which are replaced: it is a scale",
    "actions": "nothing for discrete actions, which are flipped",
}


@dataclass(frozen=True)
class AttackStage:
    """One application of an attack: a mixture has one for each field."""

    fields: tuple[str, ...]
    rows: np.ndarray
    proposed_energy: float | None  # None where values were replaced, which no budget bounds
    written: np.ndarray
    details: Mapping[str, Any] = field(default_factory=dict)

    @property
    def replaced_field(self) -> str:
        return "rewards" if "rewards" in self.fields else "actions"


def summarise_attack(
    source: Dataset,
    poisoned: Dataset,
    truth: GroundTruth,
    settings: AttackSettings,
    stages: Sequence[AttackStage],
    critic: Policy | None,
) -> dict[str, Any]:
    bounded = [stage for stage in stages if stage.proposed_energy is not None]
    replaced = {stage.replaced_field: stage.rows for stage in stages if stage.proposed_energy is None}
    has_budget = ATTACKS[settings.method].budget is not None
    sizes = np.concatenate([compute_row_norms(stage.written, settings.norm) for stage in stages])
    largest_reward_change = None
    if has_budget and (rows := replaced.get("rewards")) is not None:
        largest_reward_change = float(np.abs(poisoned.rewards[rows] - source.rewards[rows]).max(initial=0))
    quantiles = {"smallest": 0, "median": 0.5, "percentile_99": 0.99, "largest": 1}
    return {
        "source": source.name,
        "note": source.note,
        "rows": len(poisoned),
        "rows_chosen": int(truth.chosen.sum()),
        "rows_touched": int(truth.touched.sum()),
        "budget_bounds": _describe_budget(settings, bool(bounded), list(replaced)) if has_budget else None,
        "energy_asked": sum(stage.proposed_energy or 0 for stage in bounded) if bounded else None,
        "energy_written": sum(float(np.square(stage.written).sum()) for stage in bounded) if bounded else None,
        "sizes": {name: float(np.quantile(sizes, level)) for name, level in quantiles.items()} if len(sizes) else None,
        "largest_reward_change": largest_reward_change,
        "critic": _measure_effect_on_critic(critic, source, poisoned, np.flatnonzero(truth.chosen & source.learnable))
        if critic and len(source) == len(poisoned)
        else None,
    }


def _describe_budget(settings: AttackSettings, any_bounded: bool, replaced_fields: Sequence[str]) -> str:
    size = "the largest coordinate" if settings.norm == "linf" else "the length"
    bound = f"{size} of each row's change"
    if ATTACKS[settings.method].pooled:
        statistic = "sum of squares" if settings.budget is None else "root mean square"
        bound = f"the {statistic}, over the chosen rows, of {size} of the change; one row may get far more"
    return "; ".join([bound] * any_bounded + [REPLACEMENT_NOTES[name] for name in replaced_fields])


def _measure_effect_on_critic(
    critic: Policy, source: Dataset, poisoned: Dataset, rows: np.ndarray
) -> dict[str, float] | None:
    """Means over the chosen rows."""
    effect = {}
    for when, data in (("before", source), ("after", poisoned)) if len(rows) else ():
        effect[f"td_error_{when}"] = float(np.abs(evaluate_rows(compute_td_error, critic, data, rows)).mean())
        effect[f"q_{when}"] = float(evaluate_rows(compute_batch_q, critic, data, rows).mean())
    return effect or None
