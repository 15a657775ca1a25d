"""Reads a study's TOML file. docs/studies.md describes its keys."""

import string
from collections.abc import Iterator, Mapping
from itertools import product
from pathlib import Path
from typing import Any

from poisonkit.errors import PoisonkitError
from poisonkit.runs.config import DEFAULT_EPISODES
from poisonkit.runs.holdout import HoldoutFraction
from poisonkit.settings import Count, SeedCount, Settings, parse_settings, read_toml

TomlTable = dict[str, Any]
NONE = "none"  # the name of no attack, and of no defence
MAX_VARIATIONS = 1_000


class StudyFile(Settings, frozen=True):
    title: str = ""
    datasets: tuple[str, ...] = ()
    env: str | None = None
    map: dict[str, str | list[str]] | None = None
    format: TomlTable | None = None
    seeds: SeedCount = 3
    steps: Count | None = None
    episodes: Count = DEFAULT_EPISODES
    holdout: HoldoutFraction | None = None
    defences: tuple[str | TomlTable, ...] = (NONE,)
    suites: tuple[str, ...] = ("default",)
    attacks: tuple[TomlTable, ...] = ()
    victims: tuple[TomlTable, ...] = ()
    overrides: tuple[TomlTable, ...] = ()
    published: tuple[TomlTable, ...] = ()
    engine: TomlTable | None = None
    trigger: TomlTable | None = None
    reduced: TomlTable | None = None


def read_study_file(path: Path, reduced: bool) -> StudyFile:
    if not path.is_file():
        raise PoisonkitError(f"There is no study file {path}. Give the path of a TOML file.")
    table = read_toml(path)
    full = parse_settings(StudyFile, table, "study")
    reduced_study = parse_settings(StudyFile, table | (full.reduced or {}), "[reduced]")
    if reduced and full.reduced is None:
        raise PoisonkitError(f"{path} has no [reduced] table. Omit --reduced (reduced=True).")
    study = reduced_study if reduced else full
    for key in ("datasets", "victims", "defences"):
        if not getattr(study, key):
            raise PoisonkitError(f"{path} lists no {key}. Give at least one.")
    return study


def expand_entries(entries: tuple[TomlTable, ...], kind: str, main_key: str) -> dict[str, TomlTable]:
    """The settings of each attack, defence or victim by its name, with every `vary` table multiplied out."""
    named: dict[str, TomlTable] = {}
    for entry in entries:
        for settings in _iterate_variations(entry):
            name = _format_name(settings, main_key)
            if name in named or (kind, name) == ("attack", NONE):
                raise PoisonkitError(
                    f"The {kind} name {name!r} is taken. Give each its own `name`; under `vary`, put $KEY in it."
                )
            named[name] = {key: value for key, value in settings.items() if key != "name"}
    return named


def _iterate_variations(entry: TomlTable) -> Iterator[TomlTable]:
    fixed = {key: value for key, value in entry.items() if key != "vary"}
    vary, count = entry.get("vary", {}), 1
    dimensions: list[list[TomlTable]] = []
    if not isinstance(vary, Mapping):
        raise PoisonkitError("`vary` is a table of lists, like vary.rate = [0.1, 0.2].")
    for joined, values in vary.items():
        keys = [key.strip() for key in joined.split(",")]
        rows = [value if len(keys) > 1 else [value] for value in values] if isinstance(values, list) else []
        if not rows or not all(isinstance(row, list) and len(row) == len(keys) for row in rows):
            each = f", each a list of {len(keys)}" if len(keys) > 1 else ""
            tables = f", like [{{ {next(iter(values), 'KEY')} = ... }}, ...]" if isinstance(values, Mapping) else ""
            raise PoisonkitError(f"vary.{joined} must be a list of one or more values{each}{tables}.")
        if repeated_keys := set(keys) & {*fixed, *(key for dimension in dimensions for key in dimension[0])}:
            raise PoisonkitError(f"{min(repeated_keys)} is both varied and set in one entry. Give it once.")
        dimensions.append([dict(zip(keys, row, strict=True)) for row in rows])
        count *= len(rows)
    if count > MAX_VARIATIONS:
        raise PoisonkitError(f"One entry has {count:,} variations, and the limit is {MAX_VARIATIONS:,}.")
    for combination in product(*dimensions):
        yield fixed | {key: value for part in combination for key, value in part.items()}


def _format_name(settings: TomlTable, main_key: str) -> str:
    texts = {key: _format_value(value) for key, value in settings.items()}
    if main_key not in settings:
        raise PoisonkitError(f"An entry with {', '.join(settings) or 'no keys'} lacks `{main_key}`. Add it.")
    if "name" not in settings:
        return " ".join([texts.pop(main_key), *(f"{key}={value}" for key, value in texts.items())])
    try:
        return string.Template(texts["name"]).substitute(texts)
    except (KeyError, ValueError):
        raise PoisonkitError(
            f"The name {texts['name']!r} has a $ that is none of its entry's keys ({', '.join(settings)}). "
            "Write $$ for a plain $."
        ) from None


def _format_value(value: object) -> str:
    if isinstance(value, Mapping):
        return f"({' '.join(f'{key}={_format_value(part)}' for key, part in value.items())})"
    return ",".join(map(str, value)) if isinstance(value, list) else str(value)
