"""The tables of a study, the same in the terminal, Markdown, LaTeX and HTML."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from msgspec.structs import asdict

from poisonkit.evaluate.statistics import Estimate
from poisonkit.report.formatting import (
    UNKNOWN_RETURN,
    describe_holdout,
    describe_score_scale,
    describe_trigger,
    format_error,
    format_estimate,
    format_number,
)
from poisonkit.report.tables import Table
from poisonkit.study.study_file import NONE
from poisonkit.study.summary import ConditionSummary, DatasetSummary, DetectionSummary, StudySummary
from poisonkit.text import format_count

DISTANCE_NOTES = {  # by whether the actions are discrete
    False: "The root-mean-square difference of actions, in standard deviations, in the dimension where it is largest.",
    True: "The fraction of states in which the actions differ.",
}


def build_dataset_tables(summary: StudySummary, dataset: DatasetSummary) -> list[Table]:
    name, metric, entries = dataset.name, dataset.metric, dataset.entries
    tables = [
        _build_victim_table(f"{name}: {metric}", entries, _format_score),
        _build_victim_table(
            f"{name}: drop in {metric} from no attack, paired by seed",
            entries,
            lambda entry: _format_difference(entry.drop),
        ),
        _build_victim_table(
            f"{name}: gain from each defence, paired by seed",
            entries,
            lambda entry: _format_difference(entry.over_undefended),
        ),
        _build_victim_table(
            f"{name}: differences between victims, paired by seed",
            entries,
            lambda entry: _format_difference(entry.over_reference_victim),
            get_column=lambda entry: f"{entry.victim} minus {entry.reference_victim}",
        ),
        _build_victim_table(
            f"{name}: triggered {metric}",
            entries,
            _format_trigger_effect,
            [describe_trigger(**summary.trigger_schedule.to_dict())] if summary.trigger_schedule else [],
        ),
        _build_victim_table(
            f"{name}: held-out action error",
            entries,
            _format_held_out_error,
            [describe_holdout(**asdict(dataset.holdout))] if dataset.holdout else [],
        ),
        _build_victim_table(
            f"{name}: distance from the clean data's policy",
            entries,
            _format_distance,
            [f"{DISTANCE_NOTES[dataset.is_discrete]} It is no measure of return."],
        ),
        _build_detection_table(f"{name}: detection", dataset.detection),
    ]
    tables = [table for table in tables if table.rows]
    if tables:
        tables[0] = replace(tables[0], notes=[*_list_notes(summary, dataset), *tables[0].notes])
    return tables


def _build_victim_table(
    title: str,
    entries: Sequence[ConditionSummary],
    format_cell: Callable[[ConditionSummary], str | None],
    notes: Sequence[str] = (),
    get_column: Callable[[ConditionSummary], str] = lambda entry: entry.victim,
) -> Table:
    rows: dict[tuple[str, ...], dict[str, str]] = {}
    label_count = 2 if any(entry.defence != NONE for entry in entries) else 1
    for entry in entries:
        if text := format_cell(entry):
            rows.setdefault((entry.attack, entry.defence)[:label_count], {})[get_column(entry)] = text
    columns = list(dict.fromkeys(name for row in rows.values() for name in row))
    body = [[*labels, *(row.get(name, "") for name in columns)] for labels, row in rows.items()]
    return Table(title, [*("attack", "defence")[:label_count], *columns], body, notes)


def _format_difference(difference: Estimate | None) -> str | None:
    return format_estimate(difference) if difference else None


def _format_trigger_effect(entry: ConditionSummary) -> str | None:
    if not (effect := entry.triggered):
        return None
    excess = f"; excess drop {format_estimate(effect.excess_drop)}" if effect.excess_drop else ""
    return format_estimate(effect.estimate) + excess


def _format_held_out_error(entry: ConditionSummary) -> str | None:
    increase = f"; increase {format_estimate(entry.error_increase, format_error)}" if entry.error_increase else ""
    return format_estimate(entry.held_out_error, format_error) + increase if entry.held_out_error else None


def _format_distance(entry: ConditionSummary) -> str | None:
    if not entry.distance:
        return None
    between_seeds = format_error(entry.distance["actions_between_seeds"]["mean"])
    return f"{format_estimate(entry.distance['actions'], format_error)}; between seeds {between_seeds}"


def _format_score(entry: ConditionSummary) -> str | None:
    published = "" if entry.published is None else f"; published {format_number(entry.published)}"
    return format_estimate(entry.estimate) + published if entry.estimate else None


def _list_notes(summary: StudySummary, dataset: DatasetSummary) -> Iterator[str]:
    entries, seeds = dataset.entries, summary.seeds
    steps = " or ".join(f"{count:,}" for count in sorted({entry.steps for entry in entries}))
    statistic = f"Mean [95% t interval] over {seeds} seeds" if seeds > 1 else "One seed, so no interval"
    rollouts = f"on {format_count(summary.episodes, 'episode')}" if dataset.metric else "with no simulator"
    yield f"{statistic}; final policies after {steps} steps, {rollouts}."
    value = UNKNOWN_RETURN if dataset.dataset_value is None else f"is {format_number(dataset.dataset_value)}"
    if dataset.metric:
        yield f"The dataset's mean {dataset.metric} {value}. {dataset.note or ''}".strip()
    if dataset.metric and dataset.reference_scores:
        yield describe_score_scale(dataset.reference_scores)
    if dataset.already_poisoned:
        yield "This dataset's manifest says that it was poisoned before the study: the row `none` is not clean."
    if names := dict.fromkeys(entry.attack for entry in entries if entry.changed_nothing):
        yield f"These changed nothing at this rate and budget, so they show nothing about harm: {', '.join(names)}."
    for each in dataset.refusals:
        label = "undefended" if each.defence == NONE else f"`{each.defence}`"
        yield f"No {label} run for {format_count(each.seed_count, 'seed')} of {each.attack}. {each.reason}"
    varied = {entry.attack for entry in entries if entry.attack_varied or entry.changed_nothing}
    if seeds > 1 and summary.attacks:
        deterministic = ", ".join(name for name in summary.attacks if name not in varied)
        yield "The seed applies to the victim and the attack." + (
            f" These attacks are deterministic, so only the victim varies: {deterministic}." if deterministic else ""
        )
    if any(attack["method"] == "random-noise" for attack in summary.attacks.values()):
        yield "random-noise bounds each coordinate, so its energy is not matched to the other attacks'."
    if victims := [entry.victim for entry in entries if entry.undertrained]:
        yield f"Undertrained (far below the dataset's mean return), so a small drop shows little: {', '.join(victims)}."
    if dataset.several_baselines:
        yield (
            f"Overrides give {', '.join(dataset.several_baselines)} other settings under some attacks. Each drop is "
            "from clean runs with the same settings; the row `none` shows those of the first attack."
        )


def _build_detection_table(title: str, detection: Sequence[DetectionSummary]) -> Table:
    rows = []
    for each in detection:
        found = f"{each.found_count} of {each.audit_count}"
        found += f", {each.inconclusive_count} inconclusive" if each.inconclusive_count else ""
        metrics = ("-" if value is None else f"{value:.3f}" for value in (each.auroc, each.control_auroc, each.recall))
        rows.append([each.attack, each.suite, found, *metrics, each.clean_verdict])
    headers = ["attack", "suite", "found", "AUROC", "control", "recall", "on the clean data"]
    return Table(title, headers, rows, ["The control is the AUROC of the same rows before they were changed."])
