"""Arguments that several verbs share."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from poisonkit.data.column_map import ColumnMapArgument as ColumnMapArgument
from poisonkit.data.dataset import Dataset
from poisonkit.data.sources.resolve import Source as Source
from poisonkit.data.sources.resolve import add_column_map, split_format_settings
from poisonkit.errors import PoisonkitError
from poisonkit.settings import parse_settings

if TYPE_CHECKING:
    from poisonkit.engine.execution import Execution


def split_execution(settings: Mapping[str, Any] | None) -> tuple[dict[str, Any], "Execution"]:
    """An algorithm's own settings, and those of the engine."""
    from poisonkit.engine.execution import Execution  # imports torch, which `inspect` and `convert` do not need

    algo_settings = dict(settings or {})
    engine = {key: algo_settings.pop(key) for key in Execution.__struct_fields__ if key in algo_settings}
    return algo_settings, parse_settings(Execution, engine, "engine")


def list_format_settings(settings: Mapping[str, Any] | None) -> dict[str, Any]:
    """The settings with the prefix `format.`, without that prefix."""
    return {key.removeprefix("format."): value for key, value in (settings or {}).items() if key.startswith("format.")}


def extract_format_settings(
    settings: Mapping[str, Any] | None,
    source: Source,
    out: str | Path | None = None,
    format: str | None = None,
    column_map: ColumnMapArgument = None,
) -> tuple[dict[str, Any], dict[str, Any], dict[str, Any]]:
    """The settings without the prefix `format.`, then those for reading `source`, and those for writing `out`."""
    others = {key: value for key, value in (settings or {}).items() if not key.startswith("format.")}
    read_settings, write_settings = split_format_settings(list_format_settings(settings), source, out, format)
    return others, add_column_map(read_settings, column_map), write_settings


def require_no_settings(other_settings: Mapping[str, Any]) -> None:
    """For a verb that has only the settings of formats."""
    for key in other_settings:
        raise PoisonkitError(f"Unknown setting {key!r}. Only a format's settings apply here, as format.{key}.")


def list_input_paths(*inputs: object) -> list[Path]:
    """Those that are files, or were read from one: no output may replace them."""
    paths = [given.path if isinstance(given, Dataset) else given for given in inputs]
    # Both forms: `load` expands "~", and the readers of other inputs do not.
    return [
        Path(form)
        for path in paths
        if isinstance(path, str | Path)
        for form in (path, os.path.expanduser(path))  # noqa: PTH111 - Path's raises on "~nobody"
    ]
