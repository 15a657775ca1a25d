"""Write a dataset."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from poisonkit.api.options import list_input_paths
from poisonkit.data.dataset import Dataset
from poisonkit.data.destination import check_destination
from poisonkit.plugin_loader import PluginPaths, load_plugins


def save(
    dataset: Dataset,
    path: str | Path,
    *,
    format: str | None = None,
    force: bool = False,
    settings: Mapping[str, Any] | None = None,
    plugins: PluginPaths = (),
) -> None:
    """Write `dataset` in its source's layout. By default the name of `path` decides `format`.

    `settings` are those of the format, and `plugins` are files that register further formats.
    """
    inputs = list_input_paths(dataset, *load_plugins(plugins))
    check_destination(path, format, force=force, inputs=inputs, settings=settings, source=dataset).write_files(dataset)
