"""Show how a source is read."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from poisonkit.api.options import ColumnMapArgument, Source, extract_format_settings, require_no_settings
from poisonkit.data.dataset import Dataset
from poisonkit.data.inspection import describe_dataset
from poisonkit.data.notices import capture_notices
from poisonkit.data.sources.resolve import load
from poisonkit.plugin_loader import PluginPaths, load_plugins


@dataclass(frozen=True)
class Inspection:
    dataset: Dataset
    summary: dict[str, Any]


def inspect(
    source: Source,
    *,
    column_map: ColumnMapArgument = None,
    env: str | None = None,
    settings: Mapping[str, Any] | None = None,
    plugins: PluginPaths = (),
) -> Inspection:
    """Read `source`. The result has `dataset`, and a `summary` of its format, episodes, columns and notices.

    `settings` has the keys "format.KEY".
    """
    load_plugins(plugins)
    other_settings, read_settings, _ = extract_format_settings(settings, source, column_map=column_map)
    require_no_settings(other_settings)
    with capture_notices() as notices:
        dataset = load(source, env=env, settings=read_settings)
    return Inspection(dataset, describe_dataset(dataset, notices))
