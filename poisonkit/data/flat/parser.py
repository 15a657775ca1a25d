"""Parses flat arrays from HDF5, `.npz` or memory."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from poisonkit.data.arrays import freeze_array, hash_values
from poisonkit.data.categories import read_categories
from poisonkit.data.column_map import ColumnMap
from poisonkit.data.flat.aliases import (
    ALIASES,
    EXTRA_KEY_ALIASES,
    VECTOR_FIELDS,
    find_extra_key,
    get_width,
    list_parts,
    make_key_error,
    match_columns,
)
from poisonkit.data.flat.flags import find_id_changes, find_timeouts, resolve_flags
from poisonkit.data.flattening import build_column_names, join_columns
from poisonkit.data.layout import Column, Layout, SourceFile
from poisonkit.data.records import RECORD_KEYS, has_recorded_categories, select_column_map
from poisonkit.data.schema import FIELDS, FLAG_FIELDS, ColumnNames
from poisonkit.data.transition_arrays import TransitionArrays
from poisonkit.errors import PoisonkitError
from poisonkit.progress import logger


@dataclass(frozen=True)
class ParsedSource:
    transitions: TransitionArrays
    layout: Layout
    records: Mapping[str, Any]  # undecoded, by key
    column_names: ColumnNames = dataclasses.field(default_factory=dict)
    has_rewards: bool = True
    categories: range | None = None  # of `transitions.actions`, which holds the stored values

    def with_file(self, format_name: str, file: SourceFile | None) -> "ParsedSource":
        return dataclasses.replace(self, layout=dataclasses.replace(self.layout, format=format_name, file=file))


def parse_arrays(arrays: Mapping[str, Any], name: str, column_map: ColumnMap | None = None) -> ParsedSource:
    """Parse arrays that are in memory. The result holds copies."""
    values = dict(flatten_mapping(arrays))
    headers = {key: Column(key, array.dtype, array.shape) for key, array in values.items()}
    records = {key: str(values[key]) for key in RECORD_KEYS if key in values}
    source = parse_table(headers, lambda key: values[key].copy(), records, name, column_map)
    known = {*RECORD_KEYS, *(column.key for column in source.layout.columns.values())}
    extra_arrays = {
        key: array.copy() if array.flags.writeable else array for key, array in values.items() if key not in known
    }
    return dataclasses.replace(source, layout=dataclasses.replace(source.layout, extra_arrays=extra_arrays))


def flatten_mapping(arrays: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, np.ndarray]]:
    """Yield the arrays of nested mappings under HDF5-style keys, such as `infos/qpos`."""
    for key, value in arrays.items():
        if isinstance(value, tuple) and key in VECTOR_FIELDS and _is_tuple_space(value, arrays):
            value = dict(enumerate(value))
        if isinstance(value, Mapping):
            yield from flatten_mapping(value, f"{prefix}{key}/")
            continue
        try:
            array = np.asarray(value)
        except ValueError:  # ragged, which matters only if the key is a field
            array = np.empty(len(value), object)
        except (TypeError, RuntimeError) as error:
            raise PoisonkitError(f"{key!r} is not an array ({error}). Convert it to a NumPy array.") from error
        yield f"{prefix}{key}", array


def parse_table(
    headers: Mapping[str, Column],
    read_array: Callable[[str], np.ndarray],
    records: Mapping[str, Any],
    name: str,
    column_map: ColumnMap | None = None,
    episode_ends: np.ndarray | None = None,
) -> ParsedSource:
    """`read_array` is called only after the headers have passed every check, and must return a new array.

    `episode_ends` is a mask of last rows that the caller knows from the source's structure. It needs no flags then.
    """
    column_map, records = select_column_map(column_map, records, name)
    columns = match_columns(headers, name, column_map)
    row_count, has_flags = columns["observations"].shape[0], not columns.keys().isdisjoint((*FLAG_FIELDS, "ends"))
    keys = {field: find_extra_key(field, headers, name, column_map, row_count) for field in EXTRA_KEY_ALIASES}
    if episode_ends is None and (not has_flags or column_map.get("episode_ids") or column_map.get("episode_starts")):
        episode_ends = _read_episode_ends(keys, read_array, name)
    if episode_ends is None and not has_flags and "terminals" not in column_map:
        problem = f"{name} has no terminals, timeouts or episode ids (give `--map terminals=` if it is one episode)"
        raise make_key_error(problem, headers, ["terminals"])
    fields = [field for field in columns if ":" not in field]
    arrays = {field: _read_field(field, list_parts(columns, field), read_array, name) for field in fields}
    digests = {field: hash_values(arrays[field]) for field in fields if columns[field].compressed}
    states, inferred = arrays["observations"], None
    terminals, timeouts = resolve_flags(arrays, columns)
    if (
        episode_ends is None
        and "terminals" not in (*columns, *column_map)
        and not {"ends", "timeouts"} <= columns.keys()
    ):
        logger.warning("%s has no `terminals` key, so no row is terminal. Add it if the task terminates.", name)
    if timeouts is None:
        timeouts = find_timeouts(arrays, terminals, name) if episode_ends is None else episode_ends & ~terminals
        inferred = np.flatnonzero(timeouts)
    elif episode_ends is not None:
        timeouts = timeouts | (episode_ends & ~terminals)

    if "next_observations" in arrays:
        next_states, has_next = arrays["next_observations"], np.ones(len(states), bool)
    else:
        _warn_of_possible_next_states(headers, columns, name)
        has_next = np.append(~(terminals | timeouts)[:-1], False)
        next_states = np.roll(states, -1, axis=0)
        next_states[~has_next] = states[~has_next]
    for values in (*arrays.values(), next_states):
        freeze_array(values)
    if "rewards" not in arrays and "rewards" not in column_map:
        logger.info("%s has no rewards. If it has them under another name, give --map rewards=NAME.", name)
    rewards = arrays["rewards"] if "rewards" in arrays else np.zeros(row_count, np.float32)
    timestamps = convert_to_seconds(read_array(keys["timestamps"])) if keys["timestamps"] else None
    transitions = states, arrays["actions"], rewards, next_states, terminals, timeouts, has_next
    data = mask_terminal_placeholders(TransitionArrays(*transitions, timestamps=timestamps), name)
    layout = Layout("arrays", row_count, columns, digests, inferred, column_map=column_map)
    layout = dataclasses.replace(layout, timestamp_key=keys["timestamps"], has_episode_ends=episode_ends is not None)
    read_keys = {*RECORD_KEYS, keys["timestamps"], "discrete_action", *(column.key for column in columns.values())}
    read_keys |= {keys["episode_ids"] or keys["episode_starts"]} if layout.has_episode_ends else set()
    layout = dataclasses.replace(layout, ignored_keys=tuple(key for key in headers if key not in read_keys))
    names = {field: _list_part_names(field, list_parts(columns, field)) for field in ("observations", "actions")}
    is_declared = "discrete_action" in headers and headers["discrete_action"].shape == ()  # by d3rlpy 1.x
    if is_declared and column_map.keys().isdisjoint(("discrete_actions", "continuous_actions")):
        column_map = column_map | {"discrete_actions" if read_array("discrete_action") else "continuous_actions": ()}
    categories = None
    if not has_recorded_categories(records, name):
        categories = read_categories(data.actions, list_parts(columns, "actions"), column_map, name)
    column_names = {field: names[field] for field in names if names[field]}
    return ParsedSource(data, layout, records, column_names, "rewards" in arrays, categories)


def convert_to_seconds(timestamps: np.ndarray) -> np.ndarray:
    """Return float64 seconds. Numbers keep their unit, and dates count from 1970."""
    if timestamps.dtype.kind == "M":
        timestamps = (timestamps - np.datetime64(0, "s")) / np.timedelta64(1, "s")
    return timestamps.astype(float).reshape(-1)


def mask_terminal_placeholders(data: TransitionArrays, name: str) -> TransitionArrays:
    """Treat NaN or Inf in a terminal row's next observation, which no TD target uses, as a missing one."""
    rows = np.flatnonzero(data.terminals & data.has_next)
    rows = rows[~np.isfinite(data.next_observations[rows]).all(axis=1)]
    if not len(rows):
        return data
    logger.info("%s has NaN or Inf as the next state of %d terminal rows; it is not used.", name, len(rows))
    next_states, has_next = data.next_observations.copy(), data.has_next.copy()
    next_states[rows], has_next[rows] = data.observations[rows], False
    placeholders = data.next_observations[rows]
    return data.replace(
        next_observations=freeze_array(next_states), has_next=has_next, terminal_placeholders=placeholders
    )


def normalize_array(field: str, values: np.ndarray, key: str, name: str) -> np.ndarray:
    """Convert `values` to the shape and dtype that a Dataset holds for `field`."""
    values = values.reshape(len(values), -1) if field in VECTOR_FIELDS else values.reshape(-1)
    if field in FIELDS:
        return np.ascontiguousarray(values, values.dtype.newbyteorder("=") if values.dtype.kind == "f" else float)
    flags = values != 0
    if (invalid := flags & (values != 1)).any():
        row = int(invalid.argmax())
        raise PoisonkitError(f"{name} has {values[row]} in {key!r} at row {row}. A flag must be 0 or 1.")
    return flags


def _is_tuple_space(value: tuple[Any, ...], arrays: Mapping[str, Any]) -> bool:
    """Whether `value` holds one array per component, as opposed to one entry per row like the other `arrays`."""
    return any(
        isinstance(other, np.ndarray | list) and np.shape(other)[:1] != (len(value),)
        for other in (arrays.get("actions"), arrays.get("rewards"))
    )


def _read_field(field: str, parts: list[Column], read_array: Callable[[str], np.ndarray], name: str) -> np.ndarray:
    arrays = [read_array(part.key) for part in parts]
    return normalize_array(field, arrays[0] if len(parts) == 1 else join_columns(arrays), parts[0].key, name)


def _list_part_names(field: str, parts: list[Column]) -> tuple[str, ...]:
    """A field under one key with a usual name has no column names."""
    if len(parts) == 1 and parts[0].key.lower() in ALIASES[field]:
        return ()
    return tuple(name for part in parts for name in build_column_names(part.key.replace("/", "."), get_width(part)))


def _read_episode_ends(
    keys: Mapping[str, str | None], read_array: Callable[[str], np.ndarray], name: str
) -> np.ndarray | None:
    if key := keys["episode_ids"]:
        return find_id_changes(read_array(key).reshape(-1))
    if key := keys["episode_starts"]:
        return np.append(normalize_array("episode_starts", read_array(key), key, name)[1:], False)
    return None


def _warn_of_possible_next_states(headers: Mapping[str, Column], columns: Mapping[str, Column], name: str) -> None:
    """Warn of each extra key with the shape of the observations: it may hold the next observations."""
    known, shape = {column.key for column in columns.values()}, columns["observations"].shape
    for key, header in headers.items():
        if key not in known and "/" not in key and header.shape == shape:
            expected = ALIASES["next_observations"][0]
            logger.warning("%s: next states are rebuilt. If %r holds them, rename it to %r.", name, key, expected)
