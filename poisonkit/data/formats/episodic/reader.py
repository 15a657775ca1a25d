"""Reads the episodes of a store as flat rows."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from poisonkit.data.arrays import freeze_array
from poisonkit.data.categories import infer_categories, read_categories
from poisonkit.data.column_map import ColumnMap, format_keys
from poisonkit.data.episodes import EpisodeIndex
from poisonkit.data.flat.aliases import ALIASES
from poisonkit.data.flat.parser import ParsedSource, mask_terminal_placeholders, normalize_array
from poisonkit.data.flattening import build_column_names, join_columns
from poisonkit.data.formats.episodic.selection import select_keys
from poisonkit.data.formats.episodic.store import TIMEOUTS_KEY, EpisodeStore
from poisonkit.data.layout import Column, Layout
from poisonkit.data.records import has_recorded_categories, select_column_map
from poisonkit.data.schema import FLAG_FIELDS
from poisonkit.data.transition_arrays import TransitionArrays

MIN_TIME_LIMIT_EPISODES = 3  # two episodes often have the maximum length by chance


@dataclass(frozen=True, eq=False)
class SourceEpisodes:
    """`Layout.details` of an episodic source: what a copy needs besides the source's files."""

    episodes: EpisodeIndex
    columns: Mapping[str, list[Column]]  # by field, with the stored shapes
    column_map: ColumnMap
    has_final_states: bool  # the observations have one row for each state
    stored_flags: Mapping[str, np.ndarray]  # by field, for each step
    read_flags: Mapping[str, np.ndarray]  # by field, as the dataset held them


def parse_episodes(store: EpisodeStore, format_name: str, column_map: ColumnMap) -> ParsedSource:
    column_map, records = select_column_map(column_map, store.records, store.name)
    keys = select_keys(store, column_map)
    used_keys = [key for field_keys in keys.values() for key in field_keys]
    stored = store.read_arrays(used_keys)
    columns = {field: _describe_parts(field_keys, stored) for field, field_keys in keys.items()}
    arrays = {field: _join_field(store, field, [stored[key] for key in keys[field]], keys[field]) for field in keys}
    del stored
    stored_flags = {field: arrays[field] for field in FLAG_FIELDS if field in arrays}
    terminals, timeouts, flag_notes = _resolve_flags(store, stored_flags)
    states, has_next = arrays["observations"], np.ones(store.row_count, bool)
    if has_final_states := store.is_per_state(keys["observations"][0]):
        states, next_states = store.take_states(states), store.take_states(states, 1)
    elif "next_observations" in arrays:
        next_states = arrays["next_observations"]
    else:
        has_next = ~(terminals | timeouts)
        next_states = states.take(np.arange(store.row_count) + has_next, axis=0)
    rewards = arrays.get("rewards", np.zeros(store.row_count, np.float32))
    fields = map(freeze_array, (states, arrays["actions"], rewards, next_states, terminals, timeouts, has_next))
    transitions = TransitionArrays(*fields).replace(timestamps=arrays.get("timestamps"))

    flags = {"terminals": terminals, "timeouts": timeouts}
    image_notes = [f"Images and video are not audited: {format_keys(store.images)}."] if store.images else []
    layout = Layout(
        format_name,
        store.row_count,
        has_episode_ends=True,
        requires_whole_episodes=store.requires_whole_episodes,
        details=SourceEpisodes(store.episodes, columns, column_map, has_final_states, stored_flags, flags),
        notes=(*store.notes, *flag_notes, *image_notes),
        ignored_keys=tuple(sorted({*store.columns, *store.key_errors}.difference(used_keys, store.images))),
    )
    names = {field: _build_column_names(store, field, columns[field]) for field in ("observations", "actions")}
    categories = None
    if not has_recorded_categories(records, store.name):
        categories = _read_categories(store, transitions.actions, columns["actions"], column_map)
    column_names = {field: names[field] for field in names if names[field]}
    transitions = mask_terminal_placeholders(transitions, store.name)
    return ParsedSource(transitions, layout, records, column_names, "rewards" in arrays, categories)


def _describe_parts(keys: list[str], stored: Mapping[str, np.ndarray]) -> list[Column]:
    parts, start = [], 0
    for key in keys:
        parts.append(Column(key, stored[key].dtype, stored[key].shape, start=start))
        start += math.prod(stored[key].shape[1:])
    return parts


def _join_field(store: EpisodeStore, field: str, parts: list[np.ndarray], keys: list[str]) -> np.ndarray:
    """Return one row for each step, or for each state if those are the observations'."""
    if field != "observations":  # a row at an episode's final state is padding
        pairs = zip(keys, parts, strict=True)
        parts = [store.take_states(values) if store.is_per_state(key) else values for key, values in pairs]
    if field == "timestamps":
        return parts[0].astype(float).reshape(-1)
    values = normalize_array(field, join_columns(parts) if len(parts) > 1 else parts[0], keys[0], store.name)
    if len(values) < store.row_count:  # one flag for each episode
        step_flags = np.zeros(store.row_count, bool)
        step_flags[store.episodes.last_rows] = values
        return step_flags
    return values


def _resolve_flags(store: EpisodeStore, flags: Mapping[str, np.ndarray]) -> tuple[np.ndarray, np.ndarray, list[str]]:
    """Return terminals, timeouts and notes. Every episode ends, also without a flag."""
    ends, lengths, notes = np.zeros(store.row_count, bool), store.lengths, []
    ends[store.episodes.last_rows] = True
    terminals, timeouts = (
        flags.get(field, np.zeros_like(ends)) & (ends | store.has_step_flags) for field in FLAG_FIELDS
    )
    if store.has_done_flag:
        recorded = str(store.records.get(TIMEOUTS_KEY, ""))
        is_longest = lengths == lengths.max()
        if len(recorded) == len(lengths):
            timeouts[ends] = np.array(list(recorded)) == "1"
        elif "timeouts" not in flags and terminals.any():
            done_count = terminals[ends][is_longest].sum()
            reading = "No time limit shows in the episode lengths, so `done` is read as a terminal."
            if done_count >= MIN_TIME_LIMIT_EPISODES or done_count == len(lengths) > 1:
                timeouts[ends] = is_longest
                reading = f"The {done_count:,} episodes of the maximum length, {lengths.max():,}, end with a timeout."
            notes.append(f"Terminals and timeouts are not stored separately. {reading}")
        terminals &= ~timeouts
    return terminals, timeouts | (ends & ~terminals), notes


def _build_column_names(store: EpisodeStore, field: str, parts: list[Column]) -> tuple[str, ...]:
    """A field under one key with a usual name has no column names."""
    key = parts[0].key
    if len(parts) == 1 and key in ALIASES[field] and key not in (*store.element_names, "states"):
        return ()
    return tuple(
        name
        for part in parts
        for name in build_column_names(
            part.key.replace("/_index_", ".").replace("/", "."),
            math.prod(part.shape[1:]),
            store.element_names.get(part.key),
        )
    )


def _read_categories(
    store: EpisodeStore, actions: np.ndarray, parts: list[Column], column_map: ColumnMap
) -> range | None:
    if column_map.keys().isdisjoint(("discrete_actions", "continuous_actions")) and len(parts) == 1:
        if (space := store.action_spaces.get(parts[0].key)) is not None:
            return space if isinstance(space, range) else None
        if store.has_float_categories and not np.any(actions % 1) and (categories := infer_categories(actions)):
            return categories
    return read_categories(actions, parts, column_map, store.name)
