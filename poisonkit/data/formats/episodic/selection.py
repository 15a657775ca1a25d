"""Chooses the keys of each field in a store, and validates them from the headers alone."""

import dataclasses
import math

from poisonkit.data import limits
from poisonkit.data.column_map import ColumnMap, format_keys, match_column_map
from poisonkit.data.flat.aliases import VECTOR_FIELDS, check_column
from poisonkit.data.formats.episodic.store import EpisodeStore
from poisonkit.data.schema import FIELDS, FLAG_FIELDS
from poisonkit.errors import PoisonkitError

_FIELDS = (*FIELDS, *FLAG_FIELDS, "timestamps")


def select_keys(store: EpisodeStore, column_map: ColumnMap) -> dict[str, list[str]]:
    """Return the keys of each field that the source stores."""
    _check_lengths(store)
    all_keys = list(dict.fromkeys([*store.columns, *store.key_errors, *store.images]))
    mapped = match_column_map(column_map, all_keys, store.name)
    if unsupported := [field for field in mapped if field not in _FIELDS]:
        raise PoisonkitError(f"{store.name} stores whole episodes, so the column map cannot have {unsupported[0]}.")
    mapped_keys = {key for keys in mapped.values() for key in keys}
    defaults = {field: [key for key in keys if key not in mapped_keys] for field, keys in store.default_keys.items()}
    selected = {field: [key for key in keys if key not in store.images] for field, keys in (defaults | mapped).items()}
    for field in ("observations", "actions"):
        if not selected.get(field):
            images = f" Images are not audited: {format_keys(store.images)}." if store.images else ""
            raise PoisonkitError(
                f"{store.name} has no {field} that are vectors of numbers.{images} "
                f"Found: {format_keys([key for key in all_keys if key not in store.images])}.\n"
                f"Choose among them with --map {field}=KEY"
            )
    if "next_observations" not in mapped:
        selected["next_observations"] = _find_next_keys(store, selected["observations"])
    selected = {field: keys for field, keys in selected.items() if keys}
    for field, keys in selected.items():
        _check_field(store, field, keys)
    _check_states(store, selected)
    columns = [store.columns[key] for keys in selected.values() for key in keys]
    limits.require_at_most(limits.count_bytes(columns), limits.MAX_BYTES, "bytes of arrays", store.name)
    limits.require_memory_for(limits.count_bytes(columns), store.name)
    return selected


def _check_lengths(store: EpisodeStore) -> None:
    if not len(store.lengths):
        raise PoisonkitError(f"{store.name} has no episodes. Give a dataset with at least one.")
    if store.lengths.min() < 1:
        raise PoisonkitError(f"Episode {store.lengths.argmin()} of {store.name} has no steps. Export it again.")
    limits.require_at_most(len(store.lengths), limits.MAX_EPISODES, "episodes", store.name)
    limits.require_at_most(store.row_count, limits.MAX_ROWS, "rows", store.name)


def _find_next_keys(store: EpisodeStore, state_keys: list[str]) -> list[str]:
    """Return the successor of each of `state_keys`, if every one has a successor."""
    defaults = (store.default_keys.get(field, []) for field in ("observations", "next_observations"))
    successors = dict(zip(*defaults, strict=False))
    next_keys = [successors.get(key, f"next_{key}") for key in state_keys]
    return next_keys if all(key in store.columns or key in store.key_errors for key in next_keys) else []


def _check_field(store: EpisodeStore, field: str, keys: list[str]) -> None:
    for key in keys:
        if key in store.key_errors:
            raise PoisonkitError(store.key_errors[key])
        column = store.columns[key]
        if field in VECTOR_FIELDS and len(column.shape) > 2:
            column = dataclasses.replace(column, shape=(column.shape[0], math.prod(column.shape[1:])))
        check_column(field, column, store.name)
        is_per_episode = field in FLAG_FIELDS and column.shape[0] == len(store.lengths)
        if not (column.shape[0] == store.row_count or store.is_per_state(key) or is_per_episode):
            raise PoisonkitError(
                f"{store.name} has {column.shape[0]:,} rows in {key!r} for {store.row_count:,} steps in "
                f"{len(store.lengths):,} episodes. Export it again."
            )
    width = sum(math.prod(store.columns[key].shape[1:]) for key in keys)
    limits.require_at_most(width, limits.MAX_WIDTH, f"values in a row of {field}", store.name)


def _check_states(store: EpisodeStore, selected: dict[str, list[str]]) -> None:
    keys, next_keys = selected["observations"], selected.get("next_observations")
    shapes, next_shapes = ([store.columns[key].shape for key in each] for each in (keys, next_keys or keys))
    if shapes != next_shapes or len({shape[0] for shape in shapes}) > 1:
        raise PoisonkitError(
            f"{store.name} has the shapes {shapes} for {format_keys(keys)}, and {next_shapes} for their next values; "
            "expected equal shapes with one row count. Choose others with --map observations=KEY"
        )
