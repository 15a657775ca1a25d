"""Train victims, and measure the harm."""

import tempfile
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch

from poisonkit.agents.policy import Policy, load_policy
from poisonkit.agents.registry import select_agent_class
from poisonkit.api.options import (
    ColumnMapArgument,
    Source,
    extract_format_settings,
    list_format_settings,
    split_execution,
)
from poisonkit.data.dataset import Dataset
from poisonkit.data.sources.resolve import check_source, load_with_optional_map, select_format_settings
from poisonkit.engine.backends.torch_settings import use_default_torch_settings
from poisonkit.engine.execution import find_device
from poisonkit.errors import PoisonkitError
from poisonkit.evaluate.triggered import TriggerSchedule
from poisonkit.plugin_loader import PluginPaths, load_plugins
from poisonkit.progress import logger
from poisonkit.report.curves import write_curves
from poisonkit.runs.comparison import summarize_training
from poisonkit.runs.config import (
    DEFAULT_EPISODES,
    DEFAULT_SAM_NETWORKS,
    DEFAULT_SEEDS,
    check_sam,
    get_default_steps,
    split_rhos_by_algo,
    split_settings_by_algo,
)
from poisonkit.runs.grid import Victim, build_grid
from poisonkit.runs.holdout import HoldoutFraction, choose_holdout, split_variants
from poisonkit.runs.pairing import pair_datasets, plan_triggers
from poisonkit.runs.pipeline import create_jobs, evaluate_runs, run_grid
from poisonkit.runs.report_files import check_output_directory, write_summary
from poisonkit.runs.store import open_store
from poisonkit.runs.train_summary import TrainSummary
from poisonkit.settings import Count, NonNegative, SeedCount, parse_settings, parse_value


@dataclass(frozen=True)
class Comparison:
    summary: dict[str, Any]
    policies: list[Policy | None]  # in the order of summary["runs"]; None where a run diverged
    result: TrainSummary  # the typed form of `summary`


@use_default_torch_settings()
def train(
    *sources: Source,
    algo: str | Sequence[str] | None = None,
    sam: str | float | Sequence[float] = 0.0,
    sam_on: str | Sequence[str] = "v",
    steps: int | None = None,
    seeds: int | None = None,
    episodes: int = DEFAULT_EPISODES,
    baseline: Source | None = None,
    holdout: float | None = None,
    settings: Mapping[str, Any] | None = None,
    column_map: ColumnMapArgument = None,
    env: str | None = None,
    device: str = "auto",
    out: str | Path | Callable[[Sequence[str]], Path] | None = None,
    plugins: PluginPaths = (),
) -> Comparison:
    """Train every combination of source, `algo`, `sam` and seed, beside the clean source or `baseline`.

    `algo` defaults to iql, or to bc if a source has no rewards. With `out`, policies, curves and checkpoints are
    stored in that directory, and the same call resumes from them; a function names it from the algorithms.
    `holdout` is the fraction of episodes kept out of training: by default 0.1, or 0 with a simulator.
    `plugins` are Python files that register algorithms or formats.
    """
    load_plugins(plugins)
    algos = _parse_distinct_values("iql" if algo is None else algo, tuple[str, ...], "algo")
    if not sources:
        raise PoisonkitError("Give at least one dataset to train on.")
    other_settings, _, _ = extract_format_settings(settings, sources[0])
    trigger_keys = [key for key in other_settings if key.startswith("trigger.")]
    trigger_settings = {key.removeprefix("trigger."): other_settings.pop(key) for key in trigger_keys}
    schedule = parse_settings(TriggerSchedule, trigger_settings, "trigger")
    (victim_settings, execution), torch_device = split_execution(other_settings), find_device(device)
    create_victims = partial(_create_victims, sam, sam_on, steps, victim_settings, torch_device)
    create_victims(algos, None)  # to refuse a bad option before any data is read
    seed_count = parse_value(seeds, SeedCount | None, "seeds") or DEFAULT_SEEDS[torch_device.type]
    episodes = parse_value(episodes, Count, "episodes")
    holdout = parse_value(holdout, HoldoutFraction | None, "holdout")
    for source in sources if baseline is None else (*sources, baseline):
        check_source(source)
    if isinstance(out, str | Path):
        check_output_directory(Path(out), "train")

    load_source = partial(_load_source, env=env, settings=settings, column_map=column_map)
    datasets = [load_source(source) for source in sources]
    pairing = pair_datasets(
        datasets, None if baseline is None else load_source(baseline), list_format_settings(settings)
    )
    if algo is None and not all("rewards" in variant.dataset.schema.fields for variant in pairing.variants):
        logger.info("Training bc, since the data has no rewards.")
        algos = ("bc",)
    for variant in pairing.variants:
        variant.dataset.require_finite()
        agent_classes = [select_agent_class(name, variant.dataset) for name in algos]
    victims = create_victims(algos, agent_classes[0].is_discrete)
    if callable(out):
        check_output_directory(out := out(algos), "train")
    if (first := pairing.variants[0].dataset).task is None:
        logger.warning("No return is measured: %s", first.task_error)
    cells = build_grid([(victim, pairing.variants) for victim in victims], seed_count)
    trigger_plan = plan_triggers(pairing, cells, schedule)
    if trigger_keys and not trigger_plan.triggers:
        raise PoisonkitError(f"{trigger_keys[0]} needs a simulator, and a source whose manifest records a trigger.")
    held_out = choose_holdout(first, holdout)
    held_out = held_out and held_out.measure_on(pairing.trusted.dataset)
    splits = split_variants([variant.dataset for variant in pairing.variants], held_out)
    jobs = create_jobs(cells, lambda variant, seed: splits[pairing.variants.index(variant)], execution)

    with ExitStack() as stack:
        store = stack.enter_context(open_store(Path(out or stack.enter_context(tempfile.TemporaryDirectory()))))
        grid = run_grid(store, jobs, torch_device, execution, episodes)
        trigger_plan.add_metrics(store, jobs, grid, episodes)
        if held_out:
            grid.add_metrics(evaluate_runs(store, jobs, held_out.evaluator))
        policies = {cell: load_policy(each.policy) if each.policy else None for cell, each in grid.by_cell.items()}
        result = summarize_training(pairing, grid, policies, trigger_plan, held_out.summary if held_out else None, out)
        summary = result.to_document()
        if out:
            write_summary(store.directory, "train", summary)
            write_curves(result.runs, store.directory)
    return Comparison(summary, list(policies.values()), result)


def _load_source(
    source: Source, env: str | None, settings: Mapping[str, Any] | None, column_map: ColumnMapArgument
) -> Dataset:
    """The `format.` settings are valid for the first source. They also apply to any other whose format has them."""
    read_settings = select_format_settings(list_format_settings(settings), source)
    return load_with_optional_map(source, column_map=column_map, env=env, settings=read_settings)


def _create_victims(
    sam: object,
    sam_on: object,
    steps: int | None,
    settings: Mapping[str, Any],
    device: torch.device,
    algos: Sequence[str],
    is_discrete: bool | None,
) -> list[Victim]:
    networks = _parse_distinct_values(sam_on, tuple[str, ...], "sam_on")
    rhos = split_rhos_by_algo(algos, _parse_distinct_values(sam, tuple[NonNegative, ...], "sam"))
    configs = split_settings_by_algo(algos, settings, is_discrete=is_discrete)
    for algo in algos:
        check_sam(algo, rhos[algo], networks)
    if networks != DEFAULT_SAM_NETWORKS and not any(map(any, rhos.values())):
        raise PoisonkitError("--sam-on (sam_on=) has no effect without SAM. Give its radius with --sam (sam=).")
    steps = parse_value(steps, Count | None, "steps")
    return [
        Victim(algo, algo, configs[algo], steps or get_default_steps(algo, device, is_discrete), rho, networks)
        for algo in algos
        for rho in rhos[algo]
    ]


def _parse_distinct_values(given: object, kind: Any, name: str) -> tuple[Any, ...]:
    values = tuple(dict.fromkeys(parse_value(given, kind, name)))
    if not values:
        raise PoisonkitError(f"{name} is empty. Give at least one value.")
    return values
