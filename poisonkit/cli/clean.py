"""`poisonkit clean`."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from poisonkit.cli import common
from poisonkit.cli.audit import ENV_HELP, DetectorsOption, ReferenceOption, SuiteOption
from poisonkit.report.terminal import print_key_values, print_line


def clean(
    source: common.SourceArgument,
    out: Annotated[Path | None, Option(help="Default: SOURCE-clean here, in the source's format.")] = None,
    format: common.FormatOption = None,
    defence: Annotated[str, Option(help="clean, or a plug-in's.")] = "clean",
    suite: SuiteOption = "default",
    detectors: DetectorsOption = None,
    reference: ReferenceOption = None,
    settings: common.SetOption = None,
    map_pairs: common.MapOption = None,
    plugin: common.PluginOption = None,
    env: Annotated[str | None, Option(help=ENV_HELP)] = None,
    seed: common.SeedOption = 0,
    device: common.DeviceOption = "auto",
    force: common.ForceOption = False,
    as_json: common.JsonOption = False,
) -> None:
    """Write a repaired copy, and a change file from which `restore` rebuilds the source."""
    from poisonkit.api import clean as api
    from poisonkit.data.formats.registry import get_default_suffix
    from poisonkit.data.sources.resolve import get_source_stem
    from poisonkit.defences.changes import get_changes_path
    from poisonkit.plugin_loader import load_plugins
    from poisonkit.report.audit import print_repair

    load_plugins(plugin or ())  # a format may decide the default output name
    out = out or Path(f"{get_source_stem(source)}-clean{get_default_suffix(source, format)}")
    result = api.clean(
        source,
        defence=defence,
        settings=common.parse_pairs(settings),
        column_map=common.parse_map(map_pairs),
        suite=suite,
        detectors=detectors or (),
        reference=reference,
        env=env,
        seed=seed,
        device=device,
        out=out,
        format=format,
        force=force,
    )
    options = *common.format_repeated_options(plugin), *common.format_read_options(settings, out)
    next_command = "train", out, *(["--env", env] if env else []), *options
    print_summary = print_repair if defence == "clean" else _print_defence
    paths = {"out": str(out)} | ({"changes": str(get_changes_path(out))} if defence == "clean" else {})
    common.print_result({**result.summary, **paths}, as_json, print_summary, *next_command)


def _print_defence(summary: Mapping[str, Any]) -> None:
    print_line(f"Applied {summary['defence']} to {summary['source']}", "bold")
    if summary["note"]:
        print_line(summary["note"], "dim")
    rows = f"{summary['rows_written']:,} written, of {summary['rows']:,}"
    print_key_values([("rows", rows), *summary["details"].items(), ("wrote", summary["out"])])
