"""What `train` prints: the estimates, and a warning for each condition that limits them."""

from collections.abc import Iterator, Mapping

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
    format_victim,
)
from poisonkit.report.terminal import print_line, print_table
from poisonkit.runs.learning_trend import FinalRise
from poisonkit.runs.results import RunResult
from poisonkit.runs.train_summary import ConditionSummary, SourceComparison, TrainSummary
from poisonkit.text import format_count

PAPER_STEPS = 1_000_000


def print_comparison(summary: TrainSummary) -> None:
    task = summary.env if summary.metric else "no simulator"
    print_line(f"{_describe_steps(summary)}, {format_count(summary.seeds, 'seed')}, {task}", "bold")
    if summary.reference_scores:
        print_line(describe_score_scale(summary.reference_scores), "dim")
    for note in dict.fromkeys(source.note for source in summary.sources if source.note):
        print_line(note, "dim")
    metric_header = f"{summary.metric} [95% interval]"
    if summary.metric:
        rows = [
            (_get_victim_name(each), each.role, each.source, format_estimate(each.estimate))
            for each in summary.results
            if each.estimate
        ]
        print_table(("victim", "data", "", metric_header), rows)
    if summary.holdout:
        rows = [
            (_get_victim_name(each), each.role, each.source, format_estimate(each.held_out_error, format_error))
            for each in summary.results
            if each.held_out_error
        ]
        print_table(("victim", "data", "", "held-out action error [95% interval]"), rows)
        print_line(describe_holdout(**asdict(summary.holdout)), "dim")
    for comparison in summary.comparisons:
        _print_source_comparison(summary, comparison)
    _print_trigger_effects(summary)
    if summary.differences:
        print_line()
        rows = [
            (
                f"{format_victim(*each.victim)} minus {format_victim(*each.reference)}",
                "on",
                each.source,
                format_estimate(each.gain),
            )
            for each in summary.differences
        ]
        print_table(("paired difference", "", "data", metric_header), rows)
    for warning in _list_warnings(summary):
        print_line(warning, "yellow")
    print_line(
        f"In {summary.out}: runs.csv lists each run's policy; curves.csv and curves.png have the learning curves."
    )


def build_next_command(summary: TrainSummary, source: str) -> list[str | None]:
    """The reward surfaces of the first two compared runs, at seed 0."""
    conditions = [(run.source, run.result.algo, run.result.sam) for run in summary.runs]
    selected = conditions[:1]
    if summary.differences:
        difference = summary.differences[0]
        selected = [(difference.source, *victim) for victim in (difference.reference, difference.victim)]
    elif summary.comparisons:
        comparison = summary.comparisons[0]
        selected = [(name, comparison.algo, comparison.sam) for name in (comparison.reference, comparison.source)]
    policies = [summary.runs[conditions.index(condition)].result.policy for condition in selected]
    return ["surface", *policies] if summary.metric and all(policies) else ["audit", source]


def describe_drop(drop: Estimate) -> str:
    mean, low, high = drop["mean"], drop["low"], drop["high"]
    if mean is None:
        return "no pair of runs finished, so the drop is unknown."
    text = f"a {'rise' if mean < 0 else 'drop'} of {format_number(abs(mean))}"
    if low is None or high is None:
        text += " on one seed. One seed gives no interval, so this may be chance."
    elif low == high == 0:
        text = "no seed's result changed."
    else:
        bounds = (-high, -low) if mean < 0 else (low, high)
        text += f" (95% interval {format_number(bounds[0])} to {format_number(bounds[1])})."
        text += f" Not significant: the drop may be as large as {format_number(high)}." if low <= 0 <= high else ""
    if drop["left_out"]:
        text += f" This excludes {format_count(drop['left_out'], 'seed')} that diverged, which may itself be the harm."
    return text


def _print_trigger_effects(summary: TrainSummary) -> None:
    rows = [
        (
            _get_victim_name(each),
            _get_source_label(summary, each.source),
            *map(format_estimate, (effect.estimate, effect.drop)),
            format_estimate(effect.excess_drop) if effect.excess_drop else "-",
        )
        for each in summary.results
        if (effect := each.triggered)
    ]
    if summary.trigger_schedule:
        print_line()
        print_table(("victim", "data", f"triggered {summary.metric}", "drop when triggered", "excess"), rows)
        print_line(describe_trigger(**summary.trigger_schedule.to_dict()), "dim")


def _get_source_label(summary: TrainSummary, name: str) -> str:
    """Its role, or its name if another source has that role too."""
    roles = {source.name: source.role for source in summary.sources}
    return roles[name] if list(roles.values()).count(roles[name]) == 1 else name


def _print_source_comparison(summary: TrainSummary, comparison: SourceComparison) -> None:
    names, victim = (comparison.reference, comparison.source), _get_victim_name(comparison)
    first, second = (_get_source_label(summary, name) for name in names)
    distance = comparison.distance or {}
    finding = describe_drop(comparison.drop) if comparison.drop else _describe_distance(distance, summary.is_discrete)
    if comparison.error_increase and comparison.error_increase["mean"] is not None:
        finding += f" The held-out error changes by {format_estimate(comparison.error_increase, format_error)}."
    print_line(f"{victim}, {first} to {second}: {finding}", "bold")
    for each in summary.results:
        if each.final_rise and each.source in names and _get_victim_name(each) == victim:
            print_line(
                f"{_describe_rise(each, each.final_rise)}, so this may compare learning speeds. Raise --steps.",
                "yellow",
            )


def _describe_distance(distance: Mapping[str, Estimate], is_discrete: bool) -> str:
    parts = []
    actions = "actions differ in {} of the states" if is_discrete else "actions differ by up to {} standard deviations"
    for name, text in (("actions", actions), ("values", "values differ by {}")):
        if name in distance and distance[name]["mean"] is not None:
            between_seeds = distance[f"{name}_between_seeds"]["mean"]
            control = "" if between_seeds is None else f" ({format_number(between_seeds)} between seeds)"
            parts.append(text.format(format_number(distance[name]["mean"])) + control)
    if not parts:
        return "no pair of runs finished, so the distance between the policies is unknown."
    return f"{'; '.join(parts)}. These differences are no measure of return."


def _describe_steps(summary: TrainSummary) -> str:
    if len(set(summary.steps_by_algo.values())) == 1:
        return format_count(summary.steps, "step")
    return ", ".join(f"{format_count(steps, 'step')} for {algo}" for algo, steps in summary.steps_by_algo.items())


def _describe_rise(condition: ConditionSummary, rise: FinalRise) -> str:
    return (
        f"The learning curve of {_get_victim_name(condition)} on {condition.source} is still rising (mean return "
        f"{format_number(rise.from_return)} at step {rise.from_step:,}, {format_number(rise.to_return)} at the end)"
    )


def _list_warnings(summary: TrainSummary) -> Iterator[str]:
    sources = {source.name: source for source in summary.sources}
    for reference, name in dict.fromkeys((each.reference, each.source) for each in summary.comparisons):
        if sources[reference].content_hash == sources[name].content_hash:
            yield f"{name} is identical to {reference}, so no effect can show between them."
    for source in summary.sources:
        if summary.metric and source.mean_return is None:
            yield f"The return in {source.name} {UNKNOWN_RETURN}."
    for run in summary.runs:
        if run.result.diverged:
            victim = _get_victim_name(run.result)
            yield f"Diverged: {victim} on {run.source}, seed {run.result.seed}. No mean includes it."
    for each in summary.results:
        if each.final_rise and not summary.comparisons:
            yield f"{_describe_rise(each, each.final_rise)}. Raise --steps."
        if each.undertrained and each.estimate:
            state = "is undertrained" if each.role == "clean" else "is undertrained or harmed"
            expected = sources[each.source].score if summary.metric == "score" else sources[each.source].mean_return
            yield (
                f"{_get_victim_name(each)} on {each.source} {state}: {format_number(each.estimate['mean'])} "
                f"against the dataset's mean of {format_number(expected)}. "
                "A small drop then shows little; raise --steps."
            )
    if summary.metric and summary.seeds == 1 and not summary.comparisons:
        yield "One seed gives no interval."
    if summary.differences and len(set(summary.steps_by_algo.values())) > 1:
        yield "The algorithms trained for different numbers of steps. Give --steps to make them equal."
    if summary.steps < PAPER_STEPS:
        percentage = 100 * summary.steps / PAPER_STEPS
        yield f"These runs are {percentage:.3g}% of the {PAPER_STEPS:,} steps or more that papers use."


def _get_victim_name(row: ConditionSummary | SourceComparison | RunResult) -> str:
    return format_victim(row.algo, row.sam)
