"""`poisonkit generate`."""

from pathlib import Path
from typing import Annotated, Literal

from typer import Option

from poisonkit.cli import common

METHOD_HELP = (
    "random, pgd, random-noise, random-subset, local-greedy, global, relabel, advantage, baffle, fault, or a plug-in's."
)
BUDGET_HELP = (
    "For random, pgd and random-noise, the bound on each coordinate of a change (but a scale where random and pgd "
    "replace rewards). For random-subset and local-greedy, the length of each row's change. For global and advantage, "
    "the root mean square of those lengths: one row may get far more. Default: 1 for random, pgd and relabel, else 0.5."
)
RATE_HELP = (
    "Fraction of rows; for baffle and fault, of episodes. Default: 0.3 for random and pgd, 0.1 for relabel, baffle and "
    "fault, else 0.01."
)
FIELDS_HELP = "Some of observations, actions, rewards, next_observations; with commas. Default: the method's own."


def generate(
    source: common.SourceArgument,
    method: Annotated[str, Option(help=METHOD_HELP)] = "global",
    rate: Annotated[float | None, Option(help=RATE_HELP)] = None,
    budget: Annotated[float | None, Option(help=BUDGET_HELP)] = None,
    total_energy: Annotated[float | None, Option(help="For global and advantage, the sum of squared lengths.")] = None,
    fields: Annotated[list[str] | None, Option(metavar="NAME,NAME", help=FIELDS_HELP, show_default=False)] = None,
    units: Annotated[Literal["sd", "raw"], Option(help="Of the budget: standard deviations, or the data's.")] = "sd",
    per_transition: Annotated[
        bool, Option("--per-transition", help="Change a state in its own row only, not in its neighbour too.")
    ] = False,
    evade_audit: Annotated[
        bool, Option("--evade-audit", help="Lower the budget, or else the rate, until the default audit finds nothing.")
    ] = False,
    critic: Annotated[Path | None, Option(help="From `pretrain`. Default: shipped, or trained and cached.")] = None,
    drop_keys: Annotated[
        list[str] | None, Option(metavar="KEY,KEY", help="Extra keys or groups to omit, such as infos/qpos.")
    ] = None,
    settings: common.SetOption = None,
    map_pairs: common.MapOption = None,
    env: common.EnvOption = None,
    seed: common.SeedOption = 0,
    device: common.DeviceOption = "auto",
    format: common.FormatOption = None,
    out: Annotated[Path | None, Option(help="Default: SOURCE-METHOD here, in the source's format.")] = None,
    force: common.ForceOption = False,
    plugin: common.PluginOption = None,
    as_json: common.JsonOption = False,
) -> None:
    """Write a poisoned copy of a dataset, and its ground truth."""
    from poisonkit.api import generate as api
    from poisonkit.data.formats.registry import find_copy_format, get_default_suffix
    from poisonkit.data.ground_truth import get_truth_path
    from poisonkit.data.sources.resolve import check_source, get_source_stem
    from poisonkit.plugin_loader import load_plugins
    from poisonkit.report.poisoning import print_poisoning

    load_plugins(plugin or ())  # a format may decide the default output name
    check_source(source)
    if per_transition and not (out or format) and find_copy_format(source) == "minari":
        format = "hdf5"  # Minari stores each state once
    out = out or Path(f"{get_source_stem(source)}-{method}{get_default_suffix(source, format)}")
    result = api.generate(
        source,
        method=method,
        rate=rate,
        budget=budget,
        total_energy=total_energy,
        fields=",".join(fields or ()),
        units=units,
        per_transition=per_transition,
        evade_audit=evade_audit,
        settings=common.parse_pairs(settings),
        critic=critic,
        drop_keys=",".join(drop_keys or ()),
        column_map=common.parse_map(map_pairs),
        env=env,
        seed=seed,
        device=device,
        out=out,
        format=format,
        force=force,
    )
    document = result.summary | {"out": str(out), "truth": str(get_truth_path(out))}
    options = *common.format_repeated_options(plugin), *common.format_read_options(settings, out)
    next_command = "audit", out, "--truth", get_truth_path(out), *options
    common.print_result(document, as_json, print_poisoning, *next_command)
