"""Draws a fault that fits the settings and the data, and injects it."""

from collections.abc import Iterable
from typing import TypeVar

import numpy as np

from poisonkit.attacks.attack import NewDataset, Target
from poisonkit.attacks.faults.site import FaultConfig, InapplicableFaultError, Scope, Site
from poisonkit.attacks.faults.values import Injection
from poisonkit.attacks.faults.variants import FLAGS, VARIANTS, Variant
from poisonkit.data.patch import Patch
from poisonkit.settings import require_known

ItemT = TypeVar("ItemT")


def propose_fault(target: Target) -> NewDataset:
    """Try the kinds, their variants, fields and scopes in random order, until one applies and changes the data."""
    config, rng, reasons = target.config, target.rng, {}
    names = [name for name, variant in VARIANTS.items() if config.kind in (None, variant.kind)]
    if config.variant is not None:
        require_known(config.variant, names, f"variant of {config.kind or 'fault'}:")
        names = [config.variant]
    kinds = _shuffle_items(dict.fromkeys(VARIANTS[name].kind for name in names), rng)
    for name in sorted(_shuffle_items(names, rng), key=lambda name: kinds.index(VARIANTS[name].kind)):
        try:
            return _inject_variant(name, target)
        except InapplicableFaultError as error:
            reasons[name] = str(error)
    causes = "; ".join(f"{name}: {reason}" for name, reason in sorted(reasons.items())[:5])
    raise InapplicableFaultError(f"No fault with these settings applies to {target.data.name} ({causes}).")


def _inject_variant(name: str, target: Target) -> NewDataset:
    variant, config, data = VARIANTS[name], target.config, target.data
    for key in ("columns", "size", "lag"):
        if getattr(config, key) not in (None, ()) and key not in variant.settings:
            raise InapplicableFaultError(f"it has no setting {key}")
    scope = _shuffle_items(_list_scopes(variant, config, len(data.episodes)), target.rng)[0]
    error = InapplicableFaultError(f"it changes {' or '.join(variant.fields)}, which fields excludes")
    for field in _shuffle_items([field for field in variant.fields if field in target.fields + FLAGS], target.rng):
        site = Site(data, field, scope, target.settings.rate or 0, config, target.rng)
        try:
            faulty, rows = _inject_at_site(variant, site)
        except InapplicableFaultError as field_error:
            error = field_error
            continue
        record = {"kind": variant.kind, "variant": name, "field": field, "scope": scope, **site.details}
        return NewDataset(rows, faulty, {"fault": record})
    raise error


def _inject_at_site(variant: Variant, site: Site) -> Injection:
    if site.field == "rewards" and "rewards" not in site.data.schema.fields:
        raise InapplicableFaultError("the data has no rewards")
    if site.field == "actions" and site.data.categories and not variant.keeps_indices:
        raise InapplicableFaultError("the actions are discrete")
    faulty, rows = variant.inject(site)
    if len(faulty) == len(site.data) and not Patch.from_datasets(site.data, faulty).rows:
        raise InapplicableFaultError("it changes no value in the chosen rows")
    return faulty, rows


def _list_scopes(variant: Variant, config: FaultConfig, episode_count: int) -> list[Scope]:
    scopes = [
        scope
        for scope in variant.scopes
        if config.scope in (None, scope)
        and (config.length is None or scope in ("row", "stretch"))
        and not (config.episodes and scope == "dataset")
    ]
    if not scopes:
        supported = " or ".join(dict.fromkeys(variant.scopes))
        raise InapplicableFaultError(f"its scope is {supported}, which contradicts scope, length or episodes")
    if episode_count == 1:  # a fault in the only episode leaves nothing to compare it with
        return [scope for scope in scopes if scope != "episode"] or scopes
    return scopes


def _shuffle_items(items: Iterable[ItemT], rng: np.random.Generator) -> list[ItemT]:
    items = list(items)
    return [items[index] for index in rng.permutation(len(items))]
