"""Summarises the finished grid of `train`."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import combinations
from pathlib import Path

from msgspec.structs import replace

from poisonkit.agents.policy import Policy
from poisonkit.data.dataset import Dataset
from poisonkit.evaluate.held_out import HELD_OUT_ERROR
from poisonkit.evaluate.policy_distance import measure_policy_distance
from poisonkit.runs.aggregation import ALL_DIVERGED, ResultGrid, compute_dataset_metrics, select_metric
from poisonkit.runs.grid import Cell, Condition, Victim
from poisonkit.runs.holdout import HoldoutSummary
from poisonkit.runs.pairing import DatasetVariant, Pairing
from poisonkit.runs.train_summary import (
    ConditionSummary,
    SourceComparison,
    SourceSummary,
    TrainRun,
    TrainSummary,
    VictimComparison,
)
from poisonkit.runs.triggers import TriggerPlan

TrainGrid = ResultGrid[DatasetVariant]
Policies = Mapping[Cell[DatasetVariant], Policy | None]


def summarize_training(
    pairing: Pairing,
    grid: TrainGrid,
    policies: Policies,
    trigger_plan: TriggerPlan[DatasetVariant],
    holdout: HoldoutSummary | None,
    out: str | Path | None,
) -> TrainSummary:
    """Without `out`, the policies' files are temporary, so the summary omits their paths."""
    dataset, results = pairing.variants[0].dataset, grid.by_cell.values()
    metric = select_metric(dataset)
    victims = list(dict.fromkeys(condition.victim for condition in grid.by_condition))
    return TrainSummary(
        metric=metric,
        reference_scores=dataset.reference_scores if metric else None,
        sources=[_summarize_source(variant) for variant in pairing.variants],
        results=[
            _summarize_condition(grid, Condition(variant, victim), metric, trigger_plan)
            for victim in victims
            for variant in pairing.variants
        ],
        comparisons=[
            _compare_sources(
                grid, policies, Condition(reference, victim), Condition(other, victim), metric, pairing.trusted.dataset
            )
            for victim in victims
            for reference, other in pairing.pairs
        ],
        differences=list(_compare_victims(grid, victims, pairing.variants, metric)) if metric else [],
        failure=_describe_failure(pairing, grid),
        env=dataset.env,
        is_discrete=bool(dataset.categories),
        holdout=holdout,
        trigger_schedule=trigger_plan.schedule if trigger_plan.triggers else None,
        steps=max(victim.steps for victim in victims),
        steps_by_algo={victim.algo: victim.steps for victim in victims},
        seeds=len({cell.seed for cell in grid.by_cell}),
        steps_per_second=sum(each.steps for each in results) / sum(each.train_seconds for each in results),
        runs=[
            TrainRun(cell.condition.data.name, cell.condition.data.label, each if out else replace(each, policy=None))
            for cell, each in grid.by_cell.items()
        ],
        out=str(out) if out else None,
    )


def _summarize_source(variant: DatasetVariant) -> SourceSummary:
    dataset, metrics = variant.dataset, compute_dataset_metrics(variant.dataset)
    manifest = dataset.manifest
    return SourceSummary(
        name=variant.name,
        role=variant.label,
        note=dataset.note,
        content_hash=dataset.content_hash,
        same_as_its_source=bool(manifest and manifest["source"]["content_hash"] == dataset.content_hash),
        mean_return=metrics["return"],
        score=metrics["score"],
    )


def _summarize_condition(
    grid: TrainGrid, condition: Condition[DatasetVariant], metric: str | None, trigger_plan: TriggerPlan[DatasetVariant]
) -> ConditionSummary:
    variant = condition.data
    return ConditionSummary(
        algo=condition.victim.algo,
        sam=condition.victim.sam,
        source=variant.name,
        role=variant.label,
        # A low score on poisoned data is harm, and a repair's truncated episodes do not give its return.
        undertrained=variant.label not in ("poisoned", "repaired") and grid.is_undertrained(condition, variant.dataset),
        estimate=grid.estimate_mean(condition, metric) if metric else None,
        final_rise=grid.find_final_rise(condition, variant.dataset),
        held_out_error=grid.estimate_mean(condition, HELD_OUT_ERROR)
        if grid.has_metric(condition, HELD_OUT_ERROR)
        else None,
        triggered=trigger_plan.estimate_effect(grid, condition, metric) if metric else None,
    )


def _compare_sources(
    grid: TrainGrid,
    policies: Policies,
    reference: Condition[DatasetVariant],
    other: Condition[DatasetVariant],
    metric: str | None,
    trusted: Dataset,
) -> SourceComparison:
    first, second = ([policies[Cell(each, seed)] for seed in grid.by_condition[each]] for each in (reference, other))
    return SourceComparison(
        algo=reference.victim.algo,
        sam=reference.victim.sam,
        reference=reference.data.name,
        source=other.data.name,
        drop=grid.estimate_difference(reference, other, metric) if metric else None,
        distance=None if metric else measure_policy_distance(first, second, trusted),
        error_increase=grid.estimate_difference(other, reference, HELD_OUT_ERROR)
        if grid.has_metric(other, HELD_OUT_ERROR)
        else None,
    )


def _compare_victims(
    grid: TrainGrid, victims: Sequence[Victim], variants: Sequence[DatasetVariant], metric: str
) -> Iterator[VictimComparison]:
    """Each pair that differs in either `algo` or `sam`, but not in both."""
    for reference, victim in combinations(victims, 2):
        for variant in variants if reference.algo == victim.algo or reference.sam == victim.sam else ():
            yield VictimComparison(
                source=variant.name,
                victim=(victim.algo, victim.sam),
                reference=(reference.algo, reference.sam),
                gain=grid.estimate_difference(Condition(variant, victim), Condition(variant, reference), metric),
            )


def _describe_failure(pairing: Pairing, grid: TrainGrid) -> str | None:
    first = pairing.variants[0]
    if all(result.diverged for result in grid.by_cell.values()):
        return ALL_DIVERGED
    if not pairing.pairs and first.label == "poisoned":
        return f"The clean source of {first.name} was not found, so no harm was measured. Give --baseline (baseline=)."
    return None
