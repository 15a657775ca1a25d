"""Summarises the finished grid of a study: means, paired differences and detection rates."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from poisonkit.agents.policy import load_policy
from poisonkit.data.dataset import Dataset
from poisonkit.data.sources.manifest import is_poisoned
from poisonkit.evaluate.held_out import HELD_OUT_ERROR
from poisonkit.evaluate.policy_distance import measure_policy_distance
from poisonkit.evaluate.scores import normalise_return
from poisonkit.evaluate.statistics import Estimate, estimate_mean
from poisonkit.progress import logger
from poisonkit.runs.aggregation import ResultGrid, compute_dataset_metrics, select_metric
from poisonkit.runs.grid import Cell, Condition, Victim
from poisonkit.runs.triggers import TriggerPlan
from poisonkit.study.grid import Study, StudyCondition, VariantId, get_baseline, is_pattern_match
from poisonkit.study.prepared import PreparedStudy
from poisonkit.study.study_file import NONE
from poisonkit.study.summary import (
    ConditionSummary,
    DatasetSummary,
    DetectionSummary,
    Refusal,
    StudyRun,
    StudySummary,
    VariantAudit,
)

StudyGrid = ResultGrid[VariantId]


def summarize_study(study: Study, prepared: PreparedStudy, grid: StudyGrid, directory: Path) -> StudySummary:
    return StudySummary(
        title=study.title,
        out=str(directory),
        seeds=study.file.seeds,
        episodes=study.file.episodes,
        trigger_schedule=study.trigger_schedule if prepared.triggers else None,
        attacks={name: settings.to_dict() for name, settings in study.attacks.items()},
        defences={name: defence.to_dict() for name, defence in study.defences.items() if name != NONE},
        datasets=[_summarize_dataset(study, prepared, grid, name) for name in study.sources],
        runs=list(_list_runs(grid)),
        audits=prepared.audits,
    )


def _list_runs(grid: StudyGrid) -> Iterator[StudyRun]:
    indices = {cell: index for index, cell in enumerate(grid.by_cell)}
    for cell, result in grid.by_cell.items():
        data = cell.condition.data
        yield StudyRun(
            dataset=data.dataset,
            attack=data.attack,
            defence=data.defence,
            victim=cell.condition.victim.name,
            baseline=indices[Cell(get_baseline(cell.condition), cell.seed)],
            **{name: getattr(result, name) for name in StudyRun.__struct_fields__ if name in result.__struct_fields__},
        )


def _summarize_dataset(study: Study, prepared: PreparedStudy, grid: StudyGrid, name: str) -> DatasetSummary:
    dataset = prepared.datasets[name]
    metric = select_metric(dataset)
    if metric == "return" and any(each.scores and is_pattern_match(each.dataset, name) for each in study.published):
        logger.warning("%s has no normalised scores, so published `scores` are not shown. Give `returns`.", name)
    conditions = [each for each in grid.by_condition if each.data.dataset == name]
    baselines: dict[str, list[Victim]] = defaultdict(list)
    for condition in conditions:
        if condition.data.attack == NONE:
            baselines[condition.victim.name].append(condition.victim)
    # Overrides can give a victim several baselines. The first is shown, and each drop is from the matching one.
    shown = [Condition(VariantId(name), victims[0]) for victims in baselines.values()]
    shown += [each for each in conditions if each.data.attack != NONE]
    victims_by_data, trigger_plan = defaultdict(list), prepared.plan_triggers(study.trigger_schedule)
    for condition in shown:
        victims_by_data[condition.data].append(condition.victim)
    return DatasetSummary(
        name=name,
        note=dataset.note,
        already_poisoned=is_poisoned(dataset),
        content_hash=dataset.content_hash,
        metric=metric,
        is_discrete=bool(dataset.categories),
        holdout=holdout.summary if (holdout := prepared.holdouts[name]) else None,
        reference_scores=dataset.reference_scores,
        dataset_value=compute_dataset_metrics(dataset)[metric] if metric else None,
        several_baselines=[victim_name for victim_name, victims in baselines.items() if len(victims) > 1],
        entries=[
            _summarize_condition(study, grid, each, victims_by_data[each.data], dataset, trigger_plan) for each in shown
        ],
        refusals=_summarize_refusals(prepared.refusals, name),
        detection=list(_summarize_detection([audit for audit in prepared.audits if audit.dataset == name])),
    )


def _summarize_condition(
    study: Study,
    grid: StudyGrid,
    condition: StudyCondition,
    victims: Sequence[Victim],
    dataset: Dataset,
    trigger_plan: TriggerPlan[VariantId],
) -> ConditionSummary:
    data, victim, metric = condition.data, condition.victim, select_metric(dataset)
    is_attacked, is_defended = data.attack != NONE, data.defence != NONE
    baseline, undefended = get_baseline(condition), Condition(data._replace(defence=NONE), victim)
    hashes, clean_hashes = (
        {run.data_hash for run in grid.by_condition[each].values()} for each in (condition, baseline)
    )
    reference, has_error = _select_reference_victim(victim, victims), grid.has_metric(condition, HELD_OUT_ERROR)

    def estimate_difference(first: StudyCondition, second: StudyCondition) -> Estimate | None:
        is_comparable = first != second and first in grid.by_condition and second in grid.by_condition
        return grid.estimate_difference(first, second, metric) if metric and is_comparable else None

    return ConditionSummary(
        attack=data.attack,
        defence=data.defence,
        victim=victim.name,
        estimate=grid.estimate_mean(condition, metric) if metric else None,
        drop=estimate_difference(baseline, condition),
        reference_victim=reference.name if reference else None,
        over_reference_victim=estimate_difference(condition, Condition(data, reference or victim)),
        over_undefended=estimate_difference(condition, undefended),
        held_out_error=grid.estimate_mean(condition, HELD_OUT_ERROR) if has_error else None,
        error_increase=grid.estimate_difference(condition, baseline, HELD_OUT_ERROR)
        if has_error and is_attacked
        else None,
        distance=_measure_distance(grid, condition, dataset) if is_attacked and not metric else None,
        triggered=trigger_plan.estimate_effect(grid, condition, metric) if metric else None,
        attack_varied=len(hashes) > 1,
        changed_nothing=is_attacked and not is_defended and hashes == clean_hashes,
        published=None if is_defended else _find_published_value(study, condition, dataset),
        undertrained=not is_attacked and grid.is_undertrained(condition, dataset),
        steps=victim.steps,
    )


def _measure_distance(grid: StudyGrid, condition: StudyCondition, dataset: Dataset) -> dict[str, Estimate]:
    seeds = grid.by_condition[condition]
    clean, attacked = (
        [load_policy(path) if (path := grid.by_condition[each][seed].policy) else None for seed in seeds]
        for each in (get_baseline(condition), condition)
    )
    return measure_policy_distance(clean, attacked, dataset)


def _select_reference_victim(victim: Victim, victims: Sequence[Victim]) -> Victim | None:
    """The first of `victims` with the same algorithm, or if that is `victim`, the first of all."""
    first_of_algo = next(each for each in victims if each.algo == victim.algo)
    return next((each for each in (first_of_algo, victims[0]) if each != victim), None)


def _find_published_value(study: Study, condition: StudyCondition, dataset: Dataset) -> float | None:
    data = condition.data
    for each in reversed(study.published):
        if is_pattern_match(each.dataset, data.dataset) and is_pattern_match(each.victim, condition.victim.name):
            if data.attack in each.scores and dataset.reference_scores:
                return each.scores[data.attack]
            if (value := each.returns.get(data.attack)) is not None:
                return normalise_return(value, dataset.reference_scores) if dataset.reference_scores else value
    return None


def _summarize_refusals(reasons: Mapping[VariantId, Sequence[str]], dataset_name: str) -> list[Refusal]:
    return [
        Refusal(data.attack, data.defence, len(by_seed), by_seed[0])
        for data, by_seed in reasons.items()
        if data.dataset == dataset_name
    ]


def _summarize_detection(audits: Sequence[VariantAudit]) -> Iterator[DetectionSummary]:
    groups = defaultdict(list)
    # Seeds that gave the same data share one audit, which counts once.
    for audit in {(each.attack, each.suite, each.data_hash): each for each in audits}.values():
        groups[audit.attack, audit.suite].append(audit)
    for (attack, suite), group in groups.items():
        means = {
            key: estimate_mean([getattr(audit.grades["combined"], key) for audit in group])["mean"]
            for key in ("auroc", "control_auroc", "recall")
        }
        yield DetectionSummary(
            attack=attack,
            suite=suite,
            clean_verdict=group[0].clean_verdict,
            found_count=sum(audit.verdict == "found" for audit in group),
            audit_count=len(group),
            inconclusive_count=sum(audit.verdict == "inconclusive" for audit in group),
            **means,
        )
