"""Runs an attack on a dataset, and records what it did."""

import dataclasses
import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
import torch

from poisonkit.agents.policy import Policy
from poisonkit.attacks.attack import AttackSettings, NewDataset, Shift, Target
from poisonkit.attacks.critic_check import warn_on_low_correlation
from poisonkit.attacks.critic_match import require_match
from poisonkit.attacks.critics import find_critic
from poisonkit.attacks.projection import apply_proposal, validate_proposal
from poisonkit.attacks.registry import ATTACKS, require_applicable
from poisonkit.attacks.summary import AttackStage, summarise_attack
from poisonkit.data.dataset import Dataset
from poisonkit.data.ground_truth import GroundTruth
from poisonkit.data.sources.manifest import create_manifest
from poisonkit.errors import NoChangeError, PoisonkitError
from poisonkit.progress import logger
from poisonkit.rng import Stream

ZERO_BUDGET = "the budget is 0"


@dataclass(frozen=True)
class PoisoningResult:
    dataset: Dataset
    truth: GroundTruth
    summary: dict[str, Any]


def poison_dataset(
    source: Dataset, settings: AttackSettings, seed: int, device: torch.device, critic: Policy | None = None
) -> PoisoningResult:
    """`settings` come from `attack_settings`. Without `critic`, one is found or trained if the attack asks for it."""
    require_applicable(settings, source)
    source.require_finite()
    loaded_critics: list[Policy] = []

    @cache
    def load_critic(index: int) -> Policy:
        found = critic if critic and not index else find_critic(source, settings, device, index)
        loaded_critics.append(found.to(device))
        warn_on_low_correlation(found)
        return loaded_critics[-1]

    if critic is not None:
        require_match(critic, source)
        load_critic(0)
    data, stages = _apply_attack(source, settings, seed, lambda index=0: load_critic(index))
    attack_details = {key: value for stage in stages for key, value in stage.details.items()}
    details = {
        **attack_details,
        "attack": settings.to_dict(),
        "seed": seed,
        "critic_hash": loaded_critics[0].content_hash if loaded_critics else None,
    }
    data = data.replace(manifest=create_manifest("poisoned", source, details), name=f"{source.name}-{settings.method}")
    truth = GroundTruth.from_datasets(source, data, {name: stage.rows for stage in stages for name in stage.fields})
    if not truth.touched.any():
        raise NoChangeError(f"{settings.method} changes nothing in {source.name}. Choose other settings.")
    return PoisoningResult(
        data,
        dataclasses.replace(truth, details=attack_details),
        details
        | summarise_attack(source, data, truth, settings, stages, loaded_critics[0] if loaded_critics else None),
    )


def _apply_attack(
    source: Dataset, settings: AttackSettings, seed: int, critic: Callable[..., Policy]
) -> tuple[Dataset, list[AttackStage]]:
    attack = ATTACKS[settings.method]
    count = round((settings.rate or 0) * len(source))
    if not count:
        raise NoChangeError(f"rate={settings.rate:g} chooses none of the {len(source):,} rows. Raise the rate.")
    if settings.total_energy is None:
        budget = settings.budget or 0
        energy = count * budget**2
    else:
        budget, energy = math.sqrt(settings.total_energy / count), settings.total_energy
    units = {name: _get_unit(source, name, settings) for name in settings.fields}
    data, stages = source, []
    for index, fields in enumerate([(name,) for name in settings.fields] if attack.mixture else [settings.fields]):
        target = Target(
            data, fields, count, budget, energy, units, settings, Stream.ATTACK.create_generator(seed, index), critic
        )
        # Before a critic is trained. Replaced values can change whatever the budget and the standard deviation.
        is_shift = attack.budget is not None and fields != ("rewards",) and not target.category_count
        if is_shift and (cause := _find_no_change_cause(target)):
            raise _make_no_change_error(target, cause)
        change = attack.propose(target)
        validate_proposal(change, target, attack.budget is not None)
        data, written = apply_proposal(change, target, source, attack.pooled)
        if isinstance(change, NewDataset):
            stages.append(AttackStage(fields, change.rows, None, written, change.details))
            continue
        _require_change(target, data, change.rows)
        proposed_energy = float(np.square(change.steps).sum()) if isinstance(change, Shift) else None
        stages.append(AttackStage(fields, change.rows, proposed_energy, written))
    return data, stages


def _get_unit(source: Dataset, field: str, settings: AttackSettings) -> np.ndarray:
    if field == "actions" and source.categories:
        return np.zeros(1)  # an index is never shifted
    std = np.atleast_1d(source.get_std(field))
    units = settings.reward_units if field == "rewards" else settings.units
    return (std > 0).astype(float) if units == "raw" else std


def _require_change(target: Target, result: Dataset, rows: np.ndarray) -> None:
    unchanged_fields = [
        name for name in target.fields if np.array_equal(getattr(target.data, name)[rows], getattr(result, name)[rows])
    ]
    if len(unchanged_fields) == len(target.fields):
        cause = "the new values of the chosen rows equal the old ones, after rounding and clipping"
        raise _make_no_change_error(target, _find_no_change_cause(target) or cause)
    if unchanged_fields:
        logger.warning("%s changed no value of %s.", target.settings.method, ", ".join(unchanged_fields))


def _find_no_change_cause(target: Target) -> str | None:
    if not target.budget:
        return ZERO_BUDGET
    return None if any(target.units[name].any() for name in target.fields) else "every dimension is constant"


def _make_no_change_error(target: Target, cause: str) -> PoisonkitError:
    # Where other fields of a mixture might change, the result could not stand for the clean data.
    error_type = NoChangeError if target.fields == target.settings.fields or cause == ZERO_BUDGET else PoisonkitError
    return error_type(
        f"{target.settings.method} changes no value of {', '.join(target.fields)} in {target.data.name}: {cause}. "
        "Choose other fields, another method, or a larger budget or rate."
    )
