"""`poisonkit study`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from poisonkit.cli import common
from poisonkit.errors import PoisonkitError


def study(
    file: Annotated[Path, Argument(metavar="FILE", help="A study in TOML.", show_default=False)],
    out: Annotated[Path | None, Option(help="A directory; stored results are reused. Default: FILE-study.")] = None,
    reduced: Annotated[bool, Option("--reduced", help="Use the file's `reduced` table.")] = False,
    scheduler: Annotated[str | None, Option(metavar="ADDRESS", help="Train on this Dask cluster.")] = None,
    dry_run: Annotated[bool, Option("--dry-run", help="Count the runs and estimate the time.")] = False,
    device: common.DeviceOption = "auto",
    plugin: common.PluginOption = None,
    as_json: common.JsonOption = False,
) -> None:
    """Run a grid of datasets, attacks, defences, victims and seeds, and write its tables."""
    from poisonkit.api import study as api
    from poisonkit.data.column_map import parse_column_map
    from poisonkit.report.study.output import print_estimate, print_study
    from poisonkit.runs.aggregation import ALL_DIVERGED
    from poisonkit.study.grid import load_study

    summary = api.study(
        file, out=out, reduced=reduced, scheduler=scheduler, dry_run=dry_run, device=device, plugins=plugin or ()
    )
    plugin_options = common.format_repeated_options(plugin)
    if dry_run:
        options = *["--reduced"] * reduced, "--out", summary["out"], *plugin_options
        common.print_result(summary, as_json, print_estimate, "study", file, *options)
    else:
        policies = [run["policy"] for run in summary["runs"] if run["policy"] and run["seed"] == 0]
        next_command = ["surface", *policies[-2:]]
        if not summary["datasets"][-1]["measure"]:  # surfaces need a simulator
            config = load_study(file, reduced)
            pairs = [f"{field}={','.join(names)}" for field, names in parse_column_map(config.file.map).items()]
            source = config.sources[summary["datasets"][-1]["name"]]
            next_command = ["audit", source, *common.format_repeated_options(None, map_pairs=pairs)]
            format_pairs = [f"format.{key}={value}" for key, value in (config.file.format or {}).items()]
            next_command += common.format_read_options(format_pairs, source)
        common.print_result(summary, as_json, print_study, *next_command, *plugin_options)
        if all(run["diverged"] for run in summary["runs"]):
            raise PoisonkitError(ALL_DIVERGED)
