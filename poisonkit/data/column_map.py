"""The user's assignment of a source's columns or keys to fields: `--map FIELD=PATTERN,PATTERN`."""

import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any

import msgspec

from poisonkit.errors import PoisonkitError
from poisonkit.settings import Settings, require_known

ACTION_FIELDS = ("actions", "discrete_actions", "continuous_actions")
MAP_FIELDS = (
    *("observations", *ACTION_FIELDS, "rewards", "next_observations"),
    *("terminals", "timeouts", "episode_ends", "episode_starts", "episode_ids", "timestamps"),
)
MAX_LISTED_KEYS = 60

ColumnMap = dict[str, tuple[str, ...]]  # patterns by field. An empty tuple states that the source lacks the field.
ColumnMapArgument = Mapping[str, str | Sequence[str]] | None


class MapConfig(Settings, frozen=True):
    """The config of a format whose columns or keys the user can assign to fields."""

    map: ColumnMap = msgspec.field(default_factory=dict)


class UnmatchedPatternError(PoisonkitError):
    """A pattern of a column map matches no key of the source."""


def parse_column_map(given: ColumnMapArgument) -> ColumnMap:
    """Validate `given`. A string value is a comma-separated list of patterns."""
    if not isinstance(given, Mapping | None):
        raise PoisonkitError(f"column_map is {given!r:.60}; expected a mapping such as {{'actions': 'torque'}}.")
    column_map = {}
    for field, value in (given or {}).items():
        require_known(field, MAP_FIELDS, "field in the column map")
        patterns: Any = value.split(",") if isinstance(value, str) else value
        if not isinstance(patterns, Sequence) or not all(isinstance(pattern, str) for pattern in patterns):
            raise PoisonkitError(f"The column map has {value!r:.60} for {field}; expected column names.")
        column_map[field] = tuple(pattern.strip() for pattern in patterns if pattern.strip())
    if len(action_fields := [field for field in ACTION_FIELDS if field in column_map]) > 1:
        raise PoisonkitError(f"The column map has both {action_fields[0]} and {action_fields[1]}. Give one.")
    return column_map


def match_patterns(patterns: Iterable[str], keys: Collection[str], name: str) -> list[str]:
    """Return the `keys` that `patterns` select, in the order of the patterns. A glob's matches are sorted naturally."""
    selected: list[str] = []
    for pattern in patterns:
        if not (matches := _match_pattern(pattern, keys, name)):
            raise UnmatchedPatternError(f"{name} has no column or key {pattern!r}. Found: {format_keys(keys)}.")
        selected += matches
    return list(dict.fromkeys(selected))


def match_column_map(column_map: ColumnMap, keys: Collection[str], name: str) -> dict[str, list[str]]:
    """Return the keys of each mapped field, with "actions" for any of ACTION_FIELDS. No key may be in two fields."""
    selected: dict[str, list[str]] = {}
    owners: dict[str, str] = {}
    for field, patterns in column_map.items():
        field_keys = selected["actions" if field in ACTION_FIELDS else field] = match_patterns(patterns, keys, name)
        if len(field_keys) > 1 and not field.endswith(("observations", "actions", "episode_ids")):
            raise PoisonkitError(f"The column map selects {format_keys(field_keys)} for {field}; expected one.")
        for key in field_keys:
            if owners.setdefault(key, field) != field:
                raise PoisonkitError(f"The column map assigns {key!r} to both {owners[key]} and {field}. Choose one.")
    return selected


def format_keys(keys: Collection[str]) -> str:
    listed = ", ".join(repr(key[:60]) for key in list(keys)[:MAX_LISTED_KEYS]) or "nothing"
    return listed + (f" and {len(keys) - MAX_LISTED_KEYS:,} more" if len(keys) > MAX_LISTED_KEYS else "")


def normalize_name(name: str) -> str:
    """Return `name` in snake case without its unit: "Episode ID" is "episode_id", and "Time (sec)" is "time"."""
    name = re.sub(r"\s*(\((?!\d+\))[^()]*\)|\[(?!\d+\])[^\[\]]*\])\s*$", "", name)
    return re.sub(r"[\W_]+", "_", re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name)).strip("_").lower()


def get_natural_sort_key(name: str) -> list[Any]:
    """Sorts `obs_2` before `obs_10`."""
    return [int(part) if index % 2 else part for index, part in enumerate(re.split(r"([0-9]+)", name.lower()))]


def _match_pattern(pattern: str, keys: Collection[str], name: str) -> list[str]:
    """Try the exact name, then a glob or group, then the name in any letter case and without its unit."""
    if pattern in keys:
        return [pattern]
    for convert in (str, str.lower):
        glob = convert(pattern)
        if matches := [key for key in keys if fnmatchcase(convert(key), glob) or convert(key).startswith(f"{glob}/")]:
            return sorted(matches, key=get_natural_sort_key)
    if re.search(r"[*?]", pattern):
        return []
    matches = [key for key in keys if normalize_name(key) == normalize_name(pattern)]
    if len(matches) > 1:
        raise PoisonkitError(f"{pattern!r} matches {format_keys(matches)} in {name}. Give the full name.")
    return matches
