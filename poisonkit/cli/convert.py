"""`poisonkit convert`."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from poisonkit.cli import common
from poisonkit.report.terminal import print_line

FORMAT_HELP = "hdf5, minari, parquet, npz, csv or tsv. Default: by the output's name, else hdf5."


def convert(
    source: common.SourceArgument,
    out: Annotated[Path | None, Option(help="Default: SOURCE here, with the suffix of the format.")] = None,
    format: Annotated[str | None, Option(help=FORMAT_HELP)] = None,
    map_pairs: common.MapOption = None,
    settings: common.SetOption = None,
    env: common.EnvOption = None,
    force: common.ForceOption = False,
    plugin: common.PluginOption = None,
    as_json: common.JsonOption = False,
) -> None:
    """Write a source in another format, such as HDF5, Minari or Parquet."""
    from poisonkit.api import convert as api
    from poisonkit.data.formats.registry import DEFAULT_FORMAT, get_default_suffix, resolve_format
    from poisonkit.data.sources.resolve import get_source_stem
    from poisonkit.plugin_loader import load_plugins

    load_plugins(plugin or ())  # a format may decide the default output name
    out = out or Path(get_source_stem(source) + get_default_suffix(source, format or DEFAULT_FORMAT))
    column_map, pairs = common.parse_map(map_pairs), common.parse_pairs(settings)
    dataset = api.convert(source, out, format=format, column_map=column_map, env=env, settings=pairs, force=force)
    format = resolve_format(out, format)
    document = {"source": dataset.name, "episodes": len(dataset.episodes), "format": format, "out": str(out)}
    options = *common.format_repeated_options(plugin), *common.format_read_options(settings, out)
    common.print_result(document, as_json, _print_conversion, "inspect", out, *options)


def _print_conversion(document: Mapping[str, Any]) -> None:
    print_line("Wrote {source} to {out} (format: {format}, episodes: {episodes:,})".format(**document), "bold")
