"""Options and output that the commands share. Commands import the API inside their bodies, to keep `--help` quick."""

import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Annotated, Any

import typer

from poisonkit.errors import PoisonkitError
from poisonkit.filesystem import encode_json

SOURCE_HELP = "A file (CSV, Parquet, HDF5, .npz), a dataset directory, a Minari or D4RL id, or a built-in name."

SourceArgument = Annotated[str, typer.Argument(metavar="SOURCE", help=SOURCE_HELP, show_default=False)]
EnvOption = Annotated[str | None, typer.Option(help="The Gymnasium task that the data comes from.")]
SeedOption = Annotated[int, typer.Option(help="The same seed gives the same result.")]
DeviceOption = Annotated[str, typer.Option(help="auto, cpu, cuda or cuda:N.")]
ForceOption = Annotated[bool, typer.Option("--force", help="Replace an existing output.")]
FormatOption = Annotated[
    str | None,
    typer.Option(help="Such as hdf5, npz, csv, parquet or minari. Default: the source's, or by the output's name."),
]
JsonOption = Annotated[bool, typer.Option("--json", help="Print one JSON document instead of text.")]
SetOption = Annotated[
    list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="Any other setting; repeatable.")
]
MapOption = Annotated[
    list[str] | None,
    typer.Option(
        "--map", metavar="FIELD=NAME,NAME", help="The columns or keys of a field, as names or globs; repeatable."
    ),
]
PluginOption = Annotated[
    list[str] | None,
    typer.Option(metavar="FILE.py", help="Run this file, which registers methods or formats; repeatable."),
]


def parse_pairs(pairs: list[str] | None, option: str = "--set") -> dict[str, str]:
    settings: dict[str, str] = {}
    for pair in pairs or ():
        key, equals, value = (part.strip() for part in pair.partition("="))
        key = key.replace("-", "_")
        if not equals:
            raise PoisonkitError(f"{option} takes KEY=VALUE, not {pair!r}.")
        if key in settings:
            raise PoisonkitError(f"{option} gives {key} twice. Give it once.")
        settings[key] = value
    return settings


def parse_map(pairs: list[str] | None) -> dict[str, str]:
    return parse_pairs(pairs, "--map")


def format_repeated_options(
    plugins: list[str] | None, pairs: list[str] | None = None, map_pairs: list[str] | None = None
) -> list[str]:
    """The `--plugin`, `--set` and `--map` arguments, for a suggested command that needs them too."""
    options = (("--plugin", plugins), ("--set", pairs), ("--map", map_pairs))
    return [part for option, values in options for value in values or () for part in (option, value)]


def format_read_options(pairs: list[str] | None, path: str | Path) -> list[str]:
    """The `--set format.KEY=VALUE` arguments that a suggested command needs to read `path`."""
    from poisonkit.api.options import list_format_settings
    from poisonkit.data.sources.resolve import select_format_settings

    settings = select_format_settings(list_format_settings(parse_pairs(pairs)), path)
    return format_repeated_options(None, [f"format.{key}={value}" for key, value in settings.items()])


def print_result(
    document: Mapping[str, Any], as_json: bool, show: Callable[[Any], None], *next_command: object
) -> None:
    """Print a command's result: as JSON (with null for a number that is not finite), or as text and the next step."""
    from poisonkit.report.terminal import print_next_command

    if as_json:
        sys.stdout.buffer.write(encode_json(document, indent=2) + b"\n")
    else:
        show(document)
        print_next_command(*next_command)
