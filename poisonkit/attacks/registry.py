"""The attacks by name, and the checks of their settings that need no data."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import msgspec

from poisonkit.attacks import budget_allocation, corruption
from poisonkit.attacks.advantage import AdvantageConfig, propose_advantage
from poisonkit.attacks.attack import COMMON_SETTINGS, Attack, AttackSettings, PGDConfig
from poisonkit.attacks.baffle import BaffleConfig, propose_baffle
from poisonkit.attacks.critics import validate_critic_settings
from poisonkit.attacks.faults.injection import propose_fault
from poisonkit.attacks.faults.site import FaultConfig
from poisonkit.attacks.relabel import RelabelConfig, propose_relabel
from poisonkit.data.dataset import FIELDS, Dataset
from poisonkit.errors import PoisonkitError
from poisonkit.registry import Registry
from poisonkit.settings import parse_settings, parse_value, require_known

ATTACK_REVISION = 2  # incremented when a built-in attack's output changes for equal settings; part of cache keys
ROW_FIELDS = ("observations", "actions", "rewards")


def _validate_attack(name: str, attack: Attack) -> None:
    if not isinstance(attack, Attack):
        raise PoisonkitError(f"The attack {name!r} is a {type(attack).__name__}; expected Attack(propose, ...).")
    if (not attack.norms and attack.budget is not None) or not set(attack.norms) <= {"l2", "linf"}:
        raise PoisonkitError(f"The attack {name!r} has norms={attack.norms!r}; expected a tuple of 'l2' and 'linf'.")
    if not attack.fields or not set(attack.fields) <= set(attack.possible_fields) <= set(FIELDS):
        raise PoisonkitError(
            f"The attack {name!r} has fields={attack.fields!r} and possible_fields={attack.possible_fields!r}; "
            f"expected tuples of {', '.join(FIELDS)}, with fields among possible_fields."
        )
    for key in getattr(attack.config_type, "__struct_fields__", ()):
        if key in (*COMMON_SETTINGS, "name", "vary"):  # the last two are keys of a study file's entry
            raise PoisonkitError(f"The config of {name!r} has the field {key}, which is reserved. Rename it.")


_riql_attack = partial(Attack, rate=0.3, budget=1.0, fields=("observations",), norms=("linf",), mixture=True)
_budget_attack = partial(Attack, rate=0.01, budget=0.5, fields=("observations", "actions"), norms=("l2", "linf"))

ATTACKS: Registry[Attack] = Registry(
    "method",
    {
        "random": _riql_attack(corruption.propose_random, uses_critic=False, flips_actions=True),
        "pgd": _riql_attack(corruption.propose_pgd, config_type=PGDConfig, flips_actions=True),
        "random-noise": _budget_attack(budget_allocation.propose_random_noise, norms=("linf",), uses_critic=False),
        "random-subset": _budget_attack(budget_allocation.propose_random_subset),
        "local-greedy": _budget_attack(budget_allocation.propose_local_greedy),
        "global": _budget_attack(budget_allocation.propose_global, pooled=True),
        "relabel": _riql_attack(
            propose_relabel,
            rate=0.1,
            fields=("rewards",),
            possible_fields=("rewards",),
            uses_critic=False,
            config_type=RelabelConfig,
        ),
        "advantage": _budget_attack(
            propose_advantage,
            fields=("actions",),
            possible_fields=("actions",),
            norms=("l2",),
            pooled=True,
            config_type=AdvantageConfig,
            flips_actions=True,
        ),
        "baffle": Attack(propose_baffle, 0.1, None, ROW_FIELDS, possible_fields=ROW_FIELDS, config_type=BaffleConfig),
        "fault": Attack(
            propose_fault, 0.1, None, ROW_FIELDS, possible_fields=ROW_FIELDS, uses_critic=False, config_type=FaultConfig
        ),
    },
    _validate_attack,
)


def parse_attack_settings(given: Mapping[str, Any]) -> AttackSettings:
    """Check `given`, which mixes the common settings and the method's own, and fill in the method's defaults."""
    settings = parse_settings(AttackSettings, {key: given[key] for key in COMMON_SETTINGS if key in given}, "attack")
    method = settings.method
    attack = ATTACKS.get_entry(method)
    validate_critic_settings(settings.critic_algo, settings.critic_settings)
    for key in given.keys() - set(attack.list_settings()):
        _require_default_value(method, key, given[key])
    config = ATTACKS.parse_config(
        method, {key: given[key] for key in attack.config_type.__struct_fields__ if key in given}
    )
    if settings.total_energy is not None and settings.budget is not None:
        raise PoisonkitError("The budget and the total energy set the same thing. Give one of them.")
    if isinstance(config, FaultConfig) and config.episodes and settings.rate not in (None, attack.rate):
        raise PoisonkitError("The rate and episodes both choose the faulty episodes. Give one of them.")
    if settings.norm not in (None, *attack.norms):
        raise PoisonkitError(f"{method} has no {settings.norm} form. Leave out norm.")
    for name in settings.fields:
        require_known(name, attack.possible_fields, f"field for {method}:")
    fields = tuple(name for name in FIELDS if name in (settings.fields or attack.fields))
    if {"observations", "next_observations"} <= set(fields) and not settings.per_transition:
        raise PoisonkitError(
            "Along a trajectory, observations and next_observations are the same states. "
            "Choose one of them, or add --per-transition (in a study or Python, per_transition)."
        )
    needs_budget = settings.budget is None and settings.total_energy is None
    return msgspec.structs.replace(
        settings,
        rate=attack.rate if settings.rate is None else settings.rate,
        budget=attack.budget if needs_budget else settings.budget,
        fields=fields,
        reward_units=settings.reward_units or (None if attack.budget is None else settings.units),
        norm=settings.norm or next(iter(attack.norms), None),
        config=config,
    )


def require_applicable(settings: AttackSettings, dataset: Dataset) -> None:
    """Refuse a method that the schema of `dataset` rules out, before any critic is trained."""
    method, attack = settings.method, ATTACKS[settings.method]
    changes_rewards = "rewards" in settings.fields and attack.budget is not None
    if "rewards" not in dataset.schema.fields and (attack.uses_critic or changes_rewards):
        cause = "learns its critic from rewards" if attack.uses_critic else "changes rewards"
        raise PoisonkitError(
            f"{method} {cause}, and {dataset.name} has none. Use random or random-noise on observations or "
            "actions, or fault."
        )
    shifts_only_actions = settings.fields == ("actions",) or (attack.mixture and "actions" in settings.fields)
    if dataset.categories and shifts_only_actions and attack.budget is not None and not attack.flips_actions:
        methods = ", ".join(name for name, other in ATTACKS.items() if other.flips_actions)
        raise PoisonkitError(
            f"{method} shifts continuous values, and the actions of {dataset.name} are discrete. Choose other fields, "
            f"or a method that flips actions: {methods}."
        )


def _require_default_value(method: str, key: str, value: Any) -> None:
    """`method` does not read `key`. Its default is accepted, since a manifest lists it for every method."""
    defaults = AttackSettings().to_dict()
    types = {field.name: field.type for kind in (AttackSettings, PGDConfig) for field in msgspec.structs.fields(kind)}
    if key in defaults and parse_value(value, types[key], key) == defaults[key]:
        return
    if methods := [name for name, attack in ATTACKS.items() if key in attack.list_settings()]:
        raise PoisonkitError(f"{key} has no effect on {method}. It is a setting of: {', '.join(methods)}.")
    require_known(key, ATTACKS[method].list_settings(), "attack setting")
