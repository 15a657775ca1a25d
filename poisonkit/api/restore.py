"""Undo a repair."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from poisonkit.api.options import ColumnMapArgument, Source, extract_format_settings, list_input_paths
from poisonkit.data.dataset import Dataset
from poisonkit.data.destination import check_destination
from poisonkit.data.sources.resolve import load
from poisonkit.defences.changes import Changes, get_changes_path
from poisonkit.errors import PoisonkitError
from poisonkit.plugin_loader import PluginPaths, load_plugins


def restore(
    source: Source,
    *,
    changes: Changes | str | Path | None = None,
    settings: Mapping[str, Any] | None = None,
    column_map: ColumnMapArgument = None,
    plugins: PluginPaths = (),
    out: str | Path | None = None,
    format: str | None = None,
    force: bool = False,
) -> Dataset:
    """Return the data that `clean` made `source` from.

    `changes` is the `changes` of that result, or the change file; by default, the one beside `source`.
    `settings` has keys "format.KEY".
    """
    inputs = list_input_paths(source, changes, *load_plugins(plugins))
    other_settings, read_settings, write_settings = extract_format_settings(settings, source, out, format, column_map)
    if other_settings:
        raise PoisonkitError(f"Unknown setting {next(iter(other_settings))!r}; expected format.KEY.")
    dataset = load(source, settings=read_settings)
    if changes is None:
        if dataset.path is None or dataset.kind == "arrays":
            raise PoisonkitError(f"{dataset.name} is in memory, so it has no change file. Give `changes`.")
        changes = get_changes_path(dataset.path)
    destination = (
        None if out is None else check_destination(out, format, force=force, inputs=inputs, settings=write_settings)
    )
    restored = (changes if isinstance(changes, Changes) else Changes.load(Path(changes))).restore_source(dataset)
    if destination:
        destination.write_files(restored)
    return restored
