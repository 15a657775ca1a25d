"""Finds the datasets that `train` compares, labels them, and pairs each with its references."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from poisonkit.data.dataset import Dataset
from poisonkit.data.sources.manifest import find_clean_source, find_unrepaired, get_source_record, is_poisoned
from poisonkit.data.task_fit import check_task_fit
from poisonkit.data.trigger import find_trigger
from poisonkit.errors import PoisonkitError
from poisonkit.evaluate.triggered import TriggerSchedule
from poisonkit.progress import logger
from poisonkit.runs.grid import Cell, Condition
from poisonkit.runs.triggers import TriggerPlan


@dataclass(frozen=True, eq=False)
class DatasetVariant:
    name: str
    label: str  # clean, baseline, poisoned, as received, repaired or as given
    dataset: Dataset


class Pairing(NamedTuple):
    variants: list[DatasetVariant]  # references first
    pairs: list[tuple[DatasetVariant, DatasetVariant]]  # (reference, other)

    @property
    def trusted(self) -> DatasetVariant:
        """The variant whose actions and units measure the policies."""
        return self.variants[_find_trusted_index([variant.dataset for variant in self.variants])]


def pair_datasets(
    sources: Sequence[Dataset], baseline: Dataset | None, format_settings: Mapping[str, Any] | None = None
) -> Pairing:
    known = {data.content_hash: data for data in ([baseline] if baseline else []) + list(sources)}

    def find_source(data: Dataset, action: str) -> Dataset | None:
        """The dataset to which `action` was applied: among the arguments, else at the manifest's path."""
        if (source_hash := _get_source_hash(data, action)) is None or (baseline and source_hash not in known):
            return None
        find_file = find_clean_source if action == "poisoned" else find_unrepaired
        found = known.get(source_hash) or find_file(data, format_settings)
        if found and source_hash not in known and not _is_trainable(found):
            return None
        return found and known.setdefault(source_hash, found)

    pairs = []
    for data in sources:
        origin, unrepaired = baseline or find_source(data, "poisoned"), find_source(data, "cleaned")
        if origin and unrepaired and _get_source_hash(unrepaired, "poisoned") == origin.content_hash:
            pairs.append((origin, unrepaired))  # the harm that the repair is meant to undo
        pairs += [(reference, data) for reference in (origin, unrepaired) if reference is not None]
    paired = {data for pair in pairs for data in pair}
    pairs += [(sources[0], data) for data in sources[1:] if not paired >= {sources[0], data}]
    # A copy that no attack or repair changed has the hash of its source, and is still a variant of its own.
    datasets = _assign_common_task(list(dict.fromkeys([reference for reference, _ in pairs] + list(sources))))
    variants: dict[Dataset, DatasetVariant] = {}
    for data, on_task in datasets.items():
        name = data.name
        if sum(other.name == name for other in datasets) > 1:
            name = f"{name} ({len(variants) + 1}{f', in {data.path.parent.name}' if data.path else ''})"
        variants[data] = DatasetVariant(name, _get_label(data, list(datasets), baseline), on_task)
    variant_pairs = [(variants[a], variants[b]) for a, b in dict.fromkeys(pairs) if a is not b]
    return Pairing(list(variants.values()), variant_pairs)


def plan_triggers(
    pairing: Pairing, cells: Sequence[Cell[DatasetVariant]], schedule: TriggerSchedule
) -> TriggerPlan[DatasetVariant]:
    """The control of a variant with a trigger is its first reference that has none. Rollouts need a simulator."""
    triggers = {
        each: trigger for each in pairing.variants if each.dataset.task and (trigger := find_trigger(each.dataset))
    }
    controls = {other: first for first, other in reversed(pairing.pairs) if other in triggers and first not in triggers}
    conditions = [cell.condition for cell in cells if cell.condition.data in controls]
    return TriggerPlan(
        {cell: triggers[cell.condition.data] for cell in cells if cell.condition.data in triggers},
        {each: Condition(controls[each.data], each.victim) for each in conditions},
        schedule,
    )


def _is_trainable(source: Dataset) -> bool:
    """Values that no victim can train on are a common reason for a repair."""
    try:
        source.require_finite()
    except PoisonkitError as error:
        logger.warning("Not training on the source for comparison: %s", error)
        return False
    return True


def _find_trusted_index(datasets: Sequence[Dataset]) -> int:
    """Of the first dataset, or of its repair: the defects that a repair removes would distort ranges and errors."""
    hashes = [_get_source_hash(data, "cleaned") for data in datasets]
    return hashes.index(datasets[0].content_hash) if datasets[0].content_hash in hashes else 0


def _get_source_hash(data: Dataset, action: str) -> str | None:
    return (get_source_record(data, action) or {}).get("content_hash")


def _get_label(data: Dataset, datasets: Sequence[Dataset], baseline: Dataset | None) -> str:
    def is_source(action: str) -> bool:
        return any(_get_source_hash(other, action) == data.content_hash for other in datasets if other is not data)

    if not is_poisoned(data) and (is_source("poisoned") or data.kind in ("builtin", "d4rl")):
        return "clean"
    if is_source("cleaned"):
        return "as received"
    if data.manifest:
        return "poisoned" if data.manifest["action"] == "poisoned" else "repaired"
    return "baseline" if data is baseline else "as given"


def _assign_common_task(datasets: Sequence[Dataset]) -> dict[Dataset, Dataset]:
    envs = {data.env for data in datasets if data.env}
    if len(envs) > 1:
        raise PoisonkitError(f"The data comes from {' and '.join(sorted(envs))}. Train them separately.")
    sizes = {data.schema.sizes: data.name for data in datasets}
    if len(sizes) > 1:
        found = "; ".join(f"{name} has {s} observations and {a} actions" for (s, a), name in sizes.items())
        raise PoisonkitError(f"These cannot be compared: {found}. Train them separately.")
    owner = _find_task_owner(datasets).with_categories(_merge_categories(datasets))
    on_task = {data: data.with_task_of(owner) for data in datasets}
    for data in [data for data in datasets if not is_poisoned(data)] or datasets[:1]:
        check_task_fit(on_task[data])
    # Bounds taken from each file's own range would let one outlying action rescale a whole policy.
    bounds = on_task[datasets[_find_trusted_index(datasets)]].action_bounds
    shared = owner.replace(declared_bounds=bounds, declared_scores=_choose_declared_scores(datasets))
    return {data: data.with_task_of(shared) for data in datasets}


def _merge_categories(datasets: Sequence[Dataset]) -> range | None:
    """One log may lack an action that another has."""
    ranges = [data.categories for data in datasets if data.categories]
    if 0 < len(ranges) < len(datasets):
        found = "; ".join(
            f"{data.name} has {'discrete' if data.categories else 'continuous'} actions" for data in datasets
        )
        raise PoisonkitError(f"These cannot be compared: {found}. Train them separately.")
    return range(min(each.start for each in ranges), max(each.stop for each in ranges)) if ranges else None


def _find_task_owner(datasets: Sequence[Dataset]) -> Dataset:
    """The dataset whose task all are evaluated on: the first that records settings, else an id, else the first."""
    configured = [data for data in datasets if data.env_config]
    configs = {
        data.task.describe_config() if data.task else data.env_config and data.env_config.to_json(): data.name
        for data in configured
    }
    if len(configs) > 1:
        found = "; ".join(f"{name} records {config or 'the registered settings'}" for config, name in configs.items())
        raise PoisonkitError(f"These come from different tasks: {found}. Train them separately.")
    owner = next(iter([*configured, *(data for data in datasets if data.env), *datasets]))
    if config := next(iter(configs), None):
        for data in datasets:
            if not data.env_config:
                logger.warning(
                    "%s records no task settings, so it takes those of %s: %s.", data.name, owner.name, config
                )
    return owner


def _choose_declared_scores(datasets: Sequence[Dataset]) -> tuple[float, float] | None:
    """Scores can be subtracted only on one scale."""
    owner = next((data for data in datasets if data.declared_scores), datasets[0])
    scores = owner.declared_scores
    if scores and any(data.reference_scores not in (None, scores) for data in datasets):
        logger.warning("The reference scores differ, so all scores use those of %s: %g and %g.", owner.name, *scores)
    return scores
