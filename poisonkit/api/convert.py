"""Write a source in another format."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from poisonkit.api.options import (
    ColumnMapArgument,
    Source,
    extract_format_settings,
    list_input_paths,
    require_no_settings,
)
from poisonkit.data.dataset import Dataset
from poisonkit.data.destination import check_destination
from poisonkit.data.formats.minari.writer import add_final_states
from poisonkit.data.formats.registry import FORMATS, find_format_by_name, resolve_format
from poisonkit.data.sources.resolve import load
from poisonkit.errors import PoisonkitError
from poisonkit.plugin_loader import PluginPaths, load_plugins


def convert(
    source: Source,
    out: str | Path,
    *,
    format: str | None = None,
    column_map: ColumnMapArgument = None,
    env: str | None = None,
    settings: Mapping[str, Any] | None = None,
    force: bool = False,
    plugins: PluginPaths = (),
) -> Dataset:
    """Write `source` to `out`, and return the data as written. By default the name of `out` decides `format`.

    `settings` has the keys "format.KEY".
    """
    inputs = list_input_paths(source, *load_plugins(plugins))
    if format is None and find_format_by_name(Path(out)) is None:
        suffixes = ", ".join(dict.fromkeys(suffix for entry in FORMATS.values() for suffix in entry.suffixes))
        raise PoisonkitError(
            f"The output name {Path(out).name!r} matches no format. End it in one of {suffixes}, "
            "or pass --format (format=)."
        )
    format = resolve_format(Path(out), format)
    other_settings, read_settings, write_settings = extract_format_settings(settings, source, out, format, column_map)
    require_no_settings(other_settings)
    destination = check_destination(out, format, force=force, inputs=inputs, settings=write_settings)
    dataset = load(source, env=env, settings=read_settings)
    dataset = add_final_states(dataset) if format == "minari" else dataset
    destination.write_files(dataset)
    return dataset
