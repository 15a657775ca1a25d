"""The two JSON records that poisonkit adds to a dataset in any format: its task and its manifest."""

import json
from collections.abc import Mapping
from typing import Annotated, Any, Literal

import msgspec
import numpy as np

from poisonkit.data import limits
from poisonkit.data.categories import MAX_CATEGORIES
from poisonkit.data.column_map import ColumnMap, parse_column_map
from poisonkit.data.metadata import Provenance, SourceKind, TaskDeclaration
from poisonkit.data.schema import ColumnNames
from poisonkit.errors import PoisonkitError
from poisonkit.serialization import require_supported_version
from poisonkit.sim.env_config import EnvConfig, Line

VERSION = 1
TASK_KEY, MANIFEST_KEY = RECORD_KEYS = "poisonkit_task", "poisonkit_manifest"


class TaskRecord(msgspec.Struct, omit_defaults=True):
    version: int
    env: Line | None = None
    note: Line | None = None
    action_bounds: tuple[list[float | None], list[float | None]] | None = None  # None: unbounded
    reference_scores: tuple[float, float] | None = None
    env_config: EnvConfig | None = None
    recording_config: EnvConfig | None = None
    column_names: dict[str, tuple[Line, ...]] | None = None
    action_categories: tuple[int, int] | None = None  # the first value and the count of discrete actions
    has_rewards: bool = True  # False if the stored rewards are zeros that the format requires
    column_map: ColumnMap | None = None  # with which the keys of this file are read


class SourceRecord(msgspec.Struct):
    name: str
    kind: SourceKind
    content_hash: Annotated[str, msgspec.Meta(pattern=r"\A[0-9a-f]{64}\Z")]
    file: Line | None = None
    column_map: ColumnMap | None = None


class ManifestRecord(msgspec.Struct):
    """The validated part of a manifest. Other keys are copied without being read."""

    version: int
    action: Literal["poisoned", "cleaned"]
    source: SourceRecord
    previous: "ManifestRecord | None" = None


def encode_records(
    provenance: Provenance,
    declaration: TaskDeclaration,
    column_names: ColumnNames,
    categories: range | None,
    has_rewards: bool,
    column_map: ColumnMap,
) -> dict[str, str]:
    records = {}
    bounds = declaration.declared_bounds
    task = TaskRecord(
        VERSION,
        env=declaration.env,
        note=provenance.note,
        action_bounds=bounds and (_encode_bound(bounds[0]), _encode_bound(bounds[1])),
        reference_scores=declaration.declared_scores,
        env_config=declaration.env_config,
        recording_config=declaration.recording_config,
        column_names=dict(column_names) or None,
        action_categories=(categories.start, len(categories)) if categories else None,
        has_rewards=has_rewards,
        column_map=column_map or None,
    )
    if task != TaskRecord(VERSION):
        # Not msgspec's encoder, which would write an infinite option value as null.
        records[TASK_KEY] = json.dumps(msgspec.to_builtins(task), separators=(",", ":"))
    if provenance.manifest is not None:
        records[MANIFEST_KEY] = json.dumps(provenance.manifest)
        _parse_record(
            records[MANIFEST_KEY], ManifestRecord, MANIFEST_KEY, provenance.name
        )  # never write an unreadable record
    return records


def decode_records(records: Mapping[str, Any], action_size: int, name: str) -> dict[str, Any]:
    """Return what `records` states, as keyword arguments of `Dataset.replace`."""
    changes = {}
    if MANIFEST_KEY in records:
        _parse_record(records[MANIFEST_KEY], ManifestRecord, MANIFEST_KEY, name)
        changes["manifest"] = json.loads(records[MANIFEST_KEY])
    if TASK_KEY in records:
        changes |= convert_task_record(parse_task_record(records[TASK_KEY], name), action_size, name)
    return changes


def parse_task_record(text: Any, name: str) -> TaskRecord:
    return _parse_record(text, TaskRecord, TASK_KEY, name)


def convert_task_record(task: TaskRecord, action_size: int, name: str) -> dict[str, Any]:
    """Return `task` as keyword arguments of `Dataset.replace`."""
    bounds = None
    if task.action_bounds is not None:
        low, high = (np.array(side, float) for side in task.action_bounds)
        if not low.shape == high.shape == (action_size,) or (low > high).any():
            raise PoisonkitError(f"{name} states action bounds that do not fit its actions. Export it again.")
        bounds = np.where(np.isnan(low), -np.inf, low), np.where(np.isnan(high), np.inf, high)
    scores = task.reference_scores
    if scores is not None and not (np.isfinite(scores).all() and scores[0] < scores[1]):
        scores = None
    declaration = TaskDeclaration(task.env, task.env_config, task.recording_config, bounds, scores)
    changes: dict[str, Any] = {"task_declaration": declaration, "note": task.note}
    if task.column_names:
        changes["column_names"] = task.column_names
    if not task.has_rewards:
        changes["has_rewards"] = False
    if task.action_categories:
        start, count = task.action_categories
        if action_size != 1 or not 0 < count <= MAX_CATEGORIES:
            raise PoisonkitError(f"{name} states {count} discrete actions, which do not fit its data. Export it again.")
        changes["categories"] = range(start, start + count)
    return changes


def has_recorded_categories(records: Mapping[str, Any], name: str) -> bool:
    return TASK_KEY in records and parse_task_record(records[TASK_KEY], name).action_categories is not None


def select_column_map(
    column_map: ColumnMap | None, records: Mapping[str, Any], name: str
) -> tuple[ColumnMap, Mapping[str, Any]]:
    """Return `column_map`, or else the recorded one, and `records` without what another map would make untrue."""
    if TASK_KEY not in records:
        return column_map or {}, records
    task = parse_task_record(records[TASK_KEY], name)
    recorded = parse_column_map(task.column_map)
    if not column_map or column_map == recorded:
        return recorded, records
    task = msgspec.structs.replace(task, column_names=None, action_categories=None, has_rewards=True)
    return column_map, {**records, TASK_KEY: json.dumps(msgspec.to_builtins(task))}


def _encode_bound(bound: np.ndarray) -> list[float | None]:
    return [value if np.isfinite(value) else None for value in bound.tolist()]


def _parse_record(text: Any, kind: type, key: str, name: str) -> Any:
    try:
        limits.require_at_most(len(text), limits.MAX_RECORD_BYTES, f"bytes in {key}", name)
        record = json.loads(text)
        require_supported_version(record["version"], VERSION, name)
        return msgspec.convert(record, kind)
    except (ValueError, TypeError, KeyError, RecursionError, msgspec.ValidationError) as error:
        raise PoisonkitError(f"{name} has a damaged {key} record ({error}). Make the file again.") from error
