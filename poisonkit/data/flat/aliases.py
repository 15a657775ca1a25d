"""Maps a source's keys to fields, and validates their dtypes and shapes, from the headers alone."""

import dataclasses
from collections.abc import Collection, Mapping

from poisonkit.data import limits
from poisonkit.data.column_map import ColumnMap, format_keys, get_natural_sort_key, match_column_map
from poisonkit.data.layout import Column
from poisonkit.errors import PoisonkitError

ALIASES = {
    "observations": ("observations", "observation", "obs", "states", "state"),
    "actions": ("actions", "action", "acts", "act"),
    "rewards": ("rewards", "reward", "rews", "rew"),
    "next_observations": (
        *("next_observations", "next_observation", "next_obs", "next_states", "next_state"),
        *("obs_next", "new_obs", "obs2"),
    ),
    "terminals": ("terminals", "terminal", "terminations", "termination", "terminated", "dones", "done"),
    "timeouts": ("timeouts", "timeout", "time_outs", "truncations", "truncation", "truncated"),
    "episode_ends": ("episode_terminals",),  # d3rlpy 1.x: set at terminals and timeouts alike
}
# Fields that are read from a key which a copy still carries as an extra key.
EXTRA_KEY_ALIASES = {
    "episode_ids": (
        *("episode_id", "episode_ids", "episode", "episode_index", "episode_idx", "episode_number", "ep_id", "eps_id"),
        *("trajectory_id", "traj_id", "trajectory"),
    ),
    "episode_starts": ("episode_starts", "episode_start", "is_first"),
    "timestamps": ("timestamps", "timestamp", "time", "time_stamp", "datetime", "date_time"),
}
REQUIRED_FIELDS = ("observations", "actions")
DONE_KEYS = ("dones", "done")
_STATE_KEYS = ("states", "state")
_NEXT_STATE_KEYS = ("next_states", "next_state")
# Other aliases take precedence: `done` may include timeouts, and `state` may be the simulator's internal state.
FALLBACK_KEYS = (*DONE_KEYS, *_STATE_KEYS, *_NEXT_STATE_KEYS)
VECTOR_FIELDS = ("observations", "actions", "next_observations")


def match_columns(headers: Mapping[str, Column], name: str, column_map: ColumnMap) -> dict[str, Column]:
    """Return the columns as `Layout.columns` holds them. Keys that match no field are extra keys."""
    mapped = match_column_map(column_map, headers, name)
    unmapped = [key for key in headers if not any(key in keys for keys in mapped.values())]
    keys_by_field: dict[str, list[str]] = {}
    for field, aliases in ALIASES.items():
        state_keys = _find_keys("observations", _STATE_KEYS, unmapped, name) if field == "next_observations" else []
        if state_keys and state_keys != keys_by_field["observations"]:  # then `next_state` follows `state`
            aliases = tuple(set(aliases).difference(_NEXT_STATE_KEYS))
        keys_by_field[field] = mapped[field] if field in mapped else _find_keys(field, aliases, unmapped, name)
    if "observations" in mapped and "next_observations" not in mapped:
        keys_by_field["next_observations"] = _match_next_keys(mapped["observations"], keys_by_field, headers)
    if missing := [field for field in REQUIRED_FIELDS if not keys_by_field[field]]:
        raise make_key_error(f"{name} has no {' or '.join(missing)}", headers, missing)
    columns = {}
    for field, keys in keys_by_field.items():
        start = 0
        for index, key in enumerate(keys):
            check_column(field, headers[key], name)
            part_name = "ends" if field == "episode_ends" else f"{field}:{index}" if index else field
            columns[part_name] = dataclasses.replace(headers[key], start=start)
            start += get_width(headers[key])
        limits.require_at_most(start, limits.MAX_WIDTH, f"values in a row of {field}", name)
    if "terminals" in columns and columns["terminals"].key.lower() not in DONE_KEYS:
        for key in unmapped:
            if key.lower() in DONE_KEYS and headers[key].shape == columns["terminals"].shape:
                check_column("ends", columns.setdefault("ends", headers[key]), name)
    _check_agreement(columns, name)
    limits.require_memory_for(limits.count_bytes(columns.values()), name)
    return columns


def find_extra_key(
    field: str, headers: Mapping[str, Column], name: str, column_map: ColumnMap, rows: int
) -> str | None:
    """Return the key of a field of EXTRA_KEY_ALIASES. An unmapped key counts only if it has one scalar per row."""
    kinds = "iufM" if field == "timestamps" else "biufSU"
    valid = [key for key, item in headers.items() if item.shape in ((rows,), (rows, 1)) and item.dtype.kind in kinds]
    mapped = match_column_map(column_map, headers, name)
    if field in mapped:
        if len(mapped[field]) > 1 or not set(mapped[field]) <= set(valid):
            raise PoisonkitError(f"{name}: {format_keys(mapped[field])} cannot be {field}; expected one value per row.")
        return next(iter(mapped[field]), None)
    valid = [key for key in valid if not any(key in keys for keys in mapped.values())]
    return next((key for alias in EXTRA_KEY_ALIASES[field] for key in valid if key.lower() == alias), None)


def list_parts(columns: Mapping[str, Column], field: str) -> list[Column]:
    """Return the columns that hold `field`, in order."""
    return [column for part_name, column in columns.items() if part_name.partition(":")[0] == field]


def make_unsupported_error(name: str, what: str) -> PoisonkitError:
    return PoisonkitError(f"{name} has {what}, which are unsupported. Give observations and actions as vectors.")


def check_column(field: str, column: Column, name: str) -> None:
    key, dtype, shape = column.key, column.dtype, column.shape
    if dtype.kind not in "biuf" or dtype.itemsize > 8:
        contents = "Python objects (dicts or ragged lists)" if dtype.kind == "O" else f"values of type {dtype}"
        raise PoisonkitError(
            f"{name} holds {contents} in {key!r}, which are unsupported. Store plain arrays of numbers."
        )
    if not shape or 0 in shape:
        raise PoisonkitError(f"{name} has no rows in {key!r}: its shape is {shape}. Give one row for each transition.")
    if field not in VECTOR_FIELDS and shape[1:] not in ((), (1,)):
        raise PoisonkitError(f"{name} has shape {shape} for {key!r}. Give one value a row, as (N,) or (N, 1).")
    if len(shape) > 2:
        raise make_unsupported_error(name, f"images or stacked {field} ({key!r} has shape {shape})")
    limits.require_at_most(shape[0], limits.MAX_ROWS, "rows", name)
    limits.require_at_most(get_width(column), limits.MAX_WIDTH, f"values in a row of {key!r}", name)


def get_width(column: Column) -> int:
    return column.shape[1] if len(column.shape) > 1 else 1


def make_key_error(problem: str, keys: Collection[str], fields: Collection[str]) -> PoisonkitError:
    options = " ".join(f"--map {field}=KEY" for field in fields)
    return PoisonkitError(
        f"{problem}. Found: {format_keys(keys)}.\nRename the keys, or assign them with {options} (column_map=)"
    )


def _find_keys(field: str, aliases: Collection[str], keys: Collection[str], name: str) -> list[str]:
    """Return the one key with an alias of `field`, or the keys of the one group with such a name."""
    paths = {key: key.split("/")[0] if field in VECTOR_FIELDS else key for key in keys}
    roots = [key for key in keys if key.lower() in aliases] or [
        root for root in dict.fromkeys(paths.values()) if root.lower() in aliases
    ]
    roots = [field] if field in roots else [root for root in roots if root.lower() not in FALLBACK_KEYS] or roots
    if len(roots) > 1:
        raise make_key_error(f"{name} has both {roots[0]!r} and {roots[1]!r} for {field}", keys, [field])
    return sorted((key for key in keys if paths[key] in roots), key=get_natural_sort_key)


def _match_next_keys(
    state_keys: list[str], keys_by_field: Mapping[str, list[str]], headers: Mapping[str, Column]
) -> list[str]:
    """Return the successors of mapped observations: `next_KEY`, or else those with a usual name that correspond."""
    if all(f"next_{key}" in headers for key in state_keys):
        return [f"next_{key}" for key in state_keys]
    candidates = keys_by_field["next_observations"]
    if not all(key.split("/")[0].lower() in ALIASES["observations"] for key in state_keys):
        return []
    by_leaf = {key.partition("/")[2]: key for key in candidates}
    leaves = [key.partition("/")[2] for key in state_keys]
    return [by_leaf[leaf] for leaf in leaves] if len(set(leaves) & set(by_leaf)) == len(leaves) else []


def _check_agreement(columns: Mapping[str, Column], name: str) -> None:
    states = columns["observations"]
    widths = {field: sum(map(get_width, list_parts(columns, field))) for field in VECTOR_FIELDS}
    for field, column in columns.items():
        if column.shape[0] != states.shape[0] or (
            field == "next_observations" and widths[field] != widths["observations"]
        ):
            raise PoisonkitError(
                f"{name} has shape {states.shape} for {states.key!r} but {column.shape} for {column.key!r}. "
                "Give every array one row for each transition, and next observations the size of observations."
            )
