"""Assigns the columns of a table to fields, by their names and the user's column map."""

import re
import shlex
from collections.abc import Collection, Mapping, Sequence

from poisonkit.data.column_map import ColumnMap, format_keys, match_column_map, normalize_name
from poisonkit.data.flat.aliases import ALIASES, DONE_KEYS, EXTRA_KEY_ALIASES, REQUIRED_FIELDS, VECTOR_FIELDS
from poisonkit.errors import PoisonkitError
from poisonkit.progress import logger

FieldColumns = dict[str, list[str]]  # column names by field, for the fields that the table has

UNITS_PER_SECOND = {"s": 1.0, "sec": 1.0, "seconds": 1.0, "ms": 1e3, "us": 1e6, "ns": 1e9}
_TIME_NAMES = EXTRA_KEY_ALIASES["timestamps"]
_SCALAR_ALIASES = {
    "rewards": (*ALIASES["rewards"], "next_reward"),
    "terminals": (*ALIASES["terminals"], "is_terminal", "is_done", "next_done"),
    "timeouts": (*ALIASES["timeouts"], "is_truncated", "next_truncated"),
    "episode_ends": (*ALIASES["episode_ends"], "is_last"),
    "episode_starts": EXTRA_KEY_ALIASES["episode_starts"],
    "episode_ids": EXTRA_KEY_ALIASES["episode_ids"],
    "timestamps": (*_TIME_NAMES, *(f"{name}_{unit}" for name in _TIME_NAMES for unit in UNITS_PER_SECOND)),
}
_STEP_NAMES = ("step", "t", "timestep", "time_step", "step_id", "step_index", "frame_index")
# Suffixes of columns that describe an observation or an action, and are not part of it.
_ANNOTATION = re.compile(
    r"(log_?)?(p|probs?|probability|logits?)|mask|dist_inputs|name|label|time(stamp)?|images?(_.*)?"
)
_ACTION_HINT = re.compile(r"^[au]_?\d*$|act|torque|force|cmd|command|control|input|throttle|steer|heater|valve|pwm")


def assign_columns(
    names: Sequence[str], numeric_names: Collection[str], column_map: ColumnMap, name: str
) -> FieldColumns:
    """Raises if a required field has no column, or if the names allow two readings."""
    mapped = match_column_map(column_map, dict.fromkeys(names), name)
    used = {key for keys in mapped.values() for key in keys}
    free = {key: normalize_name(key) for key in names if key not in used}
    groups = {field: _group_vector_columns(field, free) for field in VECTOR_FIELDS}
    for field, aliases in _SCALAR_ALIASES.items():
        groups[field] = [[key] for key in free if free[key] in aliases]
    done_groups = [keys for keys in groups["terminals"] if free[keys[0]] in DONE_KEYS]
    if len(done_groups) == 1 < len(groups["terminals"]):  # as in a flat file, this `done` includes timeouts
        groups["terminals"].remove(done_groups[0])
        groups["episode_ends"] += done_groups
    if len(groups["timestamps"]) > 1 and "timestamps" not in mapped:
        candidates = format_keys([keys[0] for keys in groups["timestamps"]])
        logger.warning("%s has %s, so no timestamps are read. Choose one with --map timestamps=NAME.", name, candidates)
        groups["timestamps"] = []
    columns = {field: choices[0] for field, choices in groups.items() if choices} | mapped
    for field, choices in groups.items():
        if len(choices) > 1 and field not in mapped and field != "next_observations":
            options = " or ".join(_format_option(field, keys) for keys in choices)
            raise PoisonkitError(f"{name} has several candidates for {field}. Choose with {options}")
    if missing := [field for field in REQUIRED_FIELDS if not columns.get(field)]:
        taken = {key for keys in columns.values() for key in keys}
        unused = [key for key in free if key in numeric_names and key not in taken and free[key] not in _STEP_NAMES]
        raise PoisonkitError(
            f"{name} has no column with a usual name for {' or '.join(missing)}. Found: {format_keys(names)}.\n"
            "Assign them with --map (column_map= in Python); check and edit this one: "
            + _format_suggested_map(unused, missing)
        )
    if "next_observations" not in mapped:
        columns["next_observations"] = _find_next_columns(
            columns["observations"], groups["next_observations"], free, name
        )
    return {field: keys for field, keys in columns.items() if keys}


def find_step_column(names: Sequence[str], columns: FieldColumns) -> str | None:
    used = {key for keys in columns.values() for key in keys}
    return next((key for key in names if key not in used and normalize_name(key) in _STEP_NAMES), None)


def get_units_per_second(key: str) -> float:
    """Return the factor that the unit in a name such as `time_ms` or `Time (ms)` gives, else 1."""
    return UNITS_PER_SECOND.get(re.split(r"[\W_]+", key.lower().rstrip(")] "))[-1], 1.0)


def _split_name(field: str, normalized: str) -> tuple[str, str] | None:
    """Return the alias of `field` with which `normalized` starts, and the rest: ("obs", "3") for `obs_3`."""
    if field == "observations" and "next" in normalized.split("_"):
        return None
    aliases = "|".join(sorted(set(ALIASES[field]) - {"obs2"}, key=len, reverse=True))
    match = re.fullmatch(rf"({aliases})(?:_(.+)|(\d*))", normalized)
    return (match[1], match[2] or match[3]) if match else None


def _group_vector_columns(field: str, free: Mapping[str, str]) -> list[list[str]]:
    """Return each candidate set of columns: `obs`, `obs_0, obs_1`, `obs_x, obs_y` and `state_0` are four."""
    groups: dict[tuple[str, bool, bool], dict[str, str]] = {}
    for key, normalized in free.items():
        if (parts := _split_name(field, normalized)) and not _ANNOTATION.fullmatch(parts[1]):
            groups.setdefault((parts[0], not parts[1], parts[1].isdecimal()), {})[key] = parts[1]
    return [
        sorted(suffixes, key=lambda key: int(suffixes[key])) if is_indexed else list(suffixes)
        for (_, _, is_indexed), suffixes in groups.items()
    ]


def _find_next_columns(state_keys: list[str], groups: list[list[str]], free: Mapping[str, str], name: str) -> list[str]:
    """Return the successor of each observation column: `next_X`, `X_next`, or a usual name with the same suffix."""
    keys_by_name = {normalized: key for key, normalized in free.items()}
    next_keys = []
    for state_key in state_keys:
        normalized = normalize_name(state_key)
        candidates = [f"next_{normalized}", f"{normalized}_next"]
        if parts := _split_name("observations", normalized):
            aliases = (alias for alias in ALIASES["next_observations"] if ("state" in alias) == ("state" in parts[0]))
            candidates += [f"{alias}{gap}{parts[1]}" for alias in aliases for gap in ("_", "")]
        next_keys += [keys_by_name[each] for each in candidates if each in keys_by_name][:1]
    if len(next_keys) == len(state_keys):
        return next_keys
    if unmatched := next_keys or [key for keys in groups for key in keys]:
        logger.warning(
            "%s: next observations are taken from the following row, because %s do not match the observation columns. "
            "To use them, give --map next_observations=NAMES.",
            *(name, format_keys(unmatched)),
        )
    return []


def _format_suggested_map(unused: list[str], missing: list[str]) -> str:
    actions = [key for key in unused if _ACTION_HINT.search(normalize_name(key))] or unused[-1:]
    actions = actions if "actions" in missing else []
    suggestion = {"observations": [key for key in unused if key not in actions], "actions": actions}
    return " ".join(_format_option(field, suggestion[field] or ["NAME"]) for field in missing)


def _format_option(field: str, keys: list[str]) -> str:
    """Numbered columns become one glob once there are many. A comma would split the pattern, so it becomes `?`."""
    patterns = dict.fromkeys(re.sub(r"\d+$", "*", key) if len(keys) > 8 else key for key in keys)
    return "--map " + shlex.quote(f"{field}={','.join(pattern.replace(',', '?') for pattern in patterns)}")
