"""`poisonkit train`."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from poisonkit.cli import common
from poisonkit.errors import PoisonkitError


def train(
    sources: Annotated[list[str], Argument(metavar="SOURCE...", help=common.SOURCE_HELP, show_default=False)],
    algo: Annotated[
        list[str] | None,
        Option(
            metavar="NAME,NAME",
            help="Some of iql,riql,tracer,cql,bcq,bear,td3bc,rebrac,bc, or a plug-in's.",
            show_default="iql, or bc without rewards",
        ),
    ] = None,
    sam: Annotated[
        list[str] | None,
        Option(metavar="RHO,RHO", help="SAM's radius, for iql and riql; 0 is no SAM.", show_default="0"),
    ] = None,
    sam_on: Annotated[
        list[str] | None, Option(metavar="NAME,NAME", help="Some of v,q,actor.", show_default="v")
    ] = None,
    steps: Annotated[int | None, Option(help="Default, for iql: 12,000 on a CPU and 300,000 on a GPU.")] = None,
    seeds: Annotated[int | None, Option(help="Number of seeds. Default: 3 on a CPU and 5 on a GPU.")] = None,
    episodes: Annotated[int, Option(help="Evaluation episodes for each final policy.")] = 10,
    baseline: Annotated[str | None, Option(help="To compare with. Default: the source in the manifest.")] = None,
    holdout: Annotated[
        float | None, Option(help="Fraction of episodes kept out of training. Default: 0.1, or 0 with a simulator.")
    ] = None,
    settings: common.SetOption = None,
    map_pairs: common.MapOption = None,
    env: common.EnvOption = None,
    device: common.DeviceOption = "auto",
    out: Annotated[
        Path | None, Option(help="A directory; the same command resumes in it. Default: SOURCE-ALGO.")
    ] = None,
    plugin: common.PluginOption = None,
    as_json: common.JsonOption = False,
) -> None:
    """Train victims on data and on its clean source, and measure the score drop."""
    from poisonkit.api import train as api
    from poisonkit.data.sources.resolve import get_source_stem
    from poisonkit.report.train import build_next_command, print_comparison

    def name_directory(algos: Sequence[str]) -> Path:
        return Path("-".join([get_source_stem(sources[0]), *re.findall(r"\w+", ",".join(algos))]))

    comparison = api.train(
        *sources,
        algo=",".join(algo) if algo else None,
        sam=",".join(sam or ["0"]),
        sam_on=",".join(sam_on or ["v"]),
        steps=steps,
        seeds=seeds,
        episodes=episodes,
        baseline=baseline,
        holdout=holdout,
        settings=common.parse_pairs(settings),
        column_map=common.parse_map(map_pairs),
        env=env,
        device=device,
        out=out or name_directory,
        plugins=plugin or (),
    )
    result = comparison.result
    next_command = build_next_command(result, sources[0])
    options = common.format_repeated_options(plugin)
    if next_command[0] == "audit":
        options += common.format_repeated_options(None, map_pairs=map_pairs)
        options += common.format_read_options(settings, sources[0])
    common.print_result(comparison.summary, as_json, lambda _: print_comparison(result), *next_command, *options)
    if result.failure:
        raise PoisonkitError(result.failure)
