"""The one type that every command works on."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np

from poisonkit.data import records
from poisonkit.data.arrays import find_finite_rows, freeze_array
from poisonkit.data.categories import find_valid_indices
from poisonkit.data.column_map import ColumnMap
from poisonkit.data.flat.parser import ParsedSource, parse_arrays
from poisonkit.data.flat.time_limit import mark_time_limit, warn_if_ends_are_ambiguous
from poisonkit.data.layout import Layout
from poisonkit.data.metadata import Provenance, SourceKind, TaskDeclaration
from poisonkit.data.schema import FIELDS, FLAG_FIELDS, Bounds, ColumnNames, Schema, check_column_names, describe_space
from poisonkit.data.transition_arrays import HASHED_FIELDS, TransitionArrays
from poisonkit.errors import PoisonkitError
from poisonkit.sim.env_config import EnvConfig
from poisonkit.sim.tasks import Task


@dataclass(frozen=True, eq=False, repr=False)
class Dataset(TransitionArrays):
    """Transition arrays, with their column names, provenance, task and file layout."""

    column_names: ColumnNames = dataclasses.field(default_factory=dict)  # as the source gives them; see `schema`
    provenance: Provenance = dataclasses.field(default_factory=Provenance)
    task_declaration: TaskDeclaration = dataclasses.field(default_factory=TaskDeclaration)
    layout: Layout | None = None  # None: D4RL's
    has_rewards: bool = True  # if False, `rewards` is zeros; see `schema.fields`
    categories: range | None = None  # the values of discrete actions in the source; `actions` holds indices into it

    def __post_init__(self) -> None:
        super().__post_init__()
        sizes = {"observations": self.observations.shape[1], "actions": self.actions.shape[1]}
        check_column_names(self.column_names, sizes, self.name)

    @classmethod
    def from_arrays(
        cls,
        arrays: Mapping[str, Any] | None = None,
        *,
        env: str | None = None,
        name: str = "arrays",
        column_names: Mapping[str, Sequence[str]] | None = None,
        **named_arrays: Any,
    ) -> Dataset:
        """Copy `arrays` and `named_arrays`, whose keys may be any that a file may have.

        `column_names` maps "observations" or "actions" to one name for each column.
        """
        dataset = cls.from_parsed(parse_arrays({**(arrays or {}), **named_arrays}, name), name).with_env(env)
        if column_names:
            dataset = dataset.replace(column_names={field: tuple(names) for field, names in column_names.items()})
        return dataset.resolve_episode_ends() if dataset.env else dataset

    @classmethod
    def from_parsed(cls, source: ParsedSource, name: str) -> Dataset:
        arrays = {field.name: getattr(source.transitions, field.name) for field in dataclasses.fields(TransitionArrays)}
        dataset = cls(**arrays, provenance=Provenance(name), layout=source.layout)
        changes = {"column_names": source.column_names, "has_rewards": source.has_rewards}
        changes |= records.decode_records(source.records, dataset.actions.shape[1], name)
        categories: Any = changes.pop("categories", source.categories)
        return dataset.replace(**changes).with_categories(categories)

    def __repr__(self) -> str:
        sizes = f"{self.schema.observations.size} observations, {self.schema.actions.size} actions"
        return f"Dataset({self.name!r}, {len(self):,} rows, {sizes}, env={self.env!r})"

    def __getstate__(self) -> dict[str, Any]:
        """Resolve the task first: the process that unpickles this may not have it registered."""
        return vars(self) | {"_task_or_error": self._task_or_error}

    @cached_property
    def schema(self) -> Schema:
        missing_fields = set() if self.stores_next_observations else {"next_observations"}
        if not self.has_rewards and not self.rewards.any():
            missing_fields.add("rewards")
        return Schema(
            describe_space(self.observations, self.column_names.get("observations")),
            describe_space(
                self.actions, self.column_names.get("actions"), self.task_declaration.declared_bounds, self.categories
            ),
            frozenset((*FIELDS, *FLAG_FIELDS)).difference(
                missing_fields, self.layout.missing_flags if self.layout else ()
            ),
        )

    @property
    def name(self) -> str:
        return self.provenance.name

    @property
    def kind(self) -> SourceKind:
        return self.provenance.kind

    @property
    def path(self) -> Path | None:
        return self.provenance.path

    @property
    def note(self) -> str | None:
        return self.provenance.note

    @property
    def manifest(self) -> dict[str, Any] | None:
        return self.provenance.manifest

    @property
    def env(self) -> str | None:
        return self.task_declaration.env

    @property
    def env_config(self) -> EnvConfig | None:
        return self.task_declaration.env_config

    @property
    def declared_scores(self) -> tuple[float, float] | None:
        return self.task_declaration.declared_scores

    @property
    def task(self) -> Task | None:
        """The task for evaluation, with the data's own bounds and scores. If it is None, `task_error` says why."""
        return self._task_or_error if isinstance(self._task_or_error, Task) else None

    @property
    def task_error(self) -> str | None:
        return self._task_or_error if isinstance(self._task_or_error, str) else None

    @cached_property
    def action_bounds(self) -> Bounds:
        """Low and high in float64: the declared ones, else the simulator's, else the range in the data."""
        if self.categories:
            return np.zeros(1), np.full(1, len(self.categories) - 1.0)
        unbounded = np.full(self.schema.actions.size, np.inf)
        bounds = self.schema.actions.bounds
        if (bounds is None or not np.isfinite(bounds).all()) and self.task:
            bounds = self.task.action_low, self.task.action_high
        low, high = bounds or (-unbounded, unbounded)
        if np.isfinite([low, high]).all():
            return low, high
        finite = np.isfinite(self.actions)
        minimum = self.actions.min(axis=0, where=finite, initial=np.inf)
        maximum = self.actions.max(axis=0, where=finite, initial=-np.inf)
        return np.where(np.isfinite(low), low, minimum), np.where(np.isfinite(high), high, maximum)

    @property
    def reference_scores(self) -> tuple[float, float] | None:
        """The returns that score 0 and 100: the declared ones, else D4RL's."""
        return self.task.reference_scores if self.task else self.declared_scores

    def replace(self, **changes: Any) -> Self:
        """Return a copy with `changes` to fields of the dataset, of its `provenance` or of its `task_declaration`.

        New transition values reset `kind`: the copy is no longer the built-in or the file that was read.
        """
        if not changes.keys().isdisjoint(HASHED_FIELDS):
            changes.setdefault("kind", "arrays")
        layout = changes.get("layout", self.layout)
        if "timestamps" in changes and layout and layout.timestamp_key:  # that key holds the old timestamps
            dropped_keys = (*layout.dropped_keys, layout.timestamp_key)
            changes["layout"] = dataclasses.replace(layout, timestamp_key=None, dropped_keys=dropped_keys)
        for part_name in ("provenance", "task_declaration"):
            part = changes.get(part_name, getattr(self, part_name))
            if part_changes := {key: changes.pop(key) for key in vars(part) if key in changes}:
                changes[part_name] = dataclasses.replace(part, **part_changes)
        return super().replace(**changes)._copy_resolved_task(self)

    def select_rows(self, keep: np.ndarray) -> Self:
        keep = np.asarray(keep)
        if keep.dtype != bool or keep.shape != (len(self),):
            raise PoisonkitError(
                f"keep has dtype {keep.dtype} and shape {keep.shape}; expected a boolean mask of {len(self)} rows."
            )
        if keep.all():
            return self
        if not keep.any():
            raise PoisonkitError(f"No row of {self.name} would be left. Keep at least one.")
        return self.take_rows(np.flatnonzero(keep))

    def take_rows(self, rows: np.ndarray) -> Self:
        layout = self.layout and self.layout.take_rows(rows, self.episode_ends)
        return super().take_rows(rows).replace(layout=layout)

    def with_categories(self, categories: range | None) -> Dataset:
        """Return the same stored actions, read as values of `categories`, or as continuous if that is None."""
        shift = (self.categories or range(0)).start - (categories or range(0)).start
        changes = {"actions": freeze_array(self.actions + shift), "kind": self.kind} if shift else {}
        return self if categories == self.categories else self.replace(categories=categories, **changes)

    def with_env(self, env: str | None) -> Dataset:
        """Return the same data, declared to come from `env`, whose sizes must match. None changes nothing."""
        if env is None:
            return self
        declaration = self.task_declaration.with_env(env, self.name)
        changed = self if declaration is self.task_declaration else self.replace(task_declaration=declaration)
        changed = changed.with_categories(declaration.find_categories(self.actions, self.categories))
        if changed.task is None:
            raise PoisonkitError(changed.task_error)
        return changed

    def with_task_of(self, other: Dataset) -> Dataset:
        """Return the same rows with the task, action bounds and reference scores that `other` declares."""
        changed = self.replace(task_declaration=other.task_declaration)
        changed = changed.with_categories(other.categories) if other.schema.sizes == self.schema.sizes else changed
        return (changed._copy_resolved_task(other) if other.task else changed).apply_time_limit()

    def apply_time_limit(self) -> Dataset:
        """If the source stores no timeouts, mark one wherever an episode reaches the task's time limit."""
        if self.layout is None or "timeouts" in self.schema.fields or self.task is None:
            return self
        changes = mark_time_limit(self, self.layout, self.task, self.name)
        return self.replace(**changes, kind=self.kind) if changes else self

    def resolve_episode_ends(self) -> Dataset:
        """Apply the task's time limit, and warn of episode ends that stay ambiguous."""
        # The hash of a poisoned or cleaned copy must match its ground truth; `with_task_of` resolves it for training.
        resolved = self if self.manifest else self.apply_time_limit()
        if resolved.layout and "timeouts" not in resolved.schema.fields:
            warn_if_ends_are_ambiguous(resolved, resolved.layout, resolved.task, self.name)
        return resolved

    def require_finite(self) -> None:
        finite_masks = {field: find_finite_rows(getattr(self, field)) for field in FIELDS}
        first_rows = {field: int(mask.argmin()) for field, mask in finite_masks.items() if not mask.all()}
        if first_rows:
            # Prefer a stored field: inferred next observations repeat the following row's value.
            field = min(first_rows, key=lambda name: (name not in self.schema.fields, first_rows[name]))
            raise PoisonkitError(
                f"{self.name} has NaN or Inf, first in {field} at row {first_rows[field]}. "
                "`poisonkit audit` lists such rows and `poisonkit clean` removes them."
            )
        if self.categories and not (is_valid := find_valid_indices(self.actions[:, 0], len(self.categories))).all():
            row = int(is_valid.argmin())
            raise PoisonkitError(
                f"{self.name} has the action {self.actions[row, 0] + self.categories.start:g} at row {row}; expected "
                f"an integer from {self.categories[0]} to {self.categories[-1]}. `poisonkit clean` removes such rows."
            )

    def encode_records(self, column_map: ColumnMap | None = None) -> dict[str, str]:
        """Return the task record and the manifest as JSON texts by key. A file format must store them.

        `column_map` is the one with which the copy is read; by default that of the arrays of `export_arrays`.
        """
        if column_map is None:
            column_map = self.layout.column_map if self.layout else {}
        parts = self.provenance, self.task_declaration, self.column_names, self.categories
        return records.encode_records(*parts, "rewards" in self.schema.fields, column_map)

    @cached_property
    def _task_or_error(self) -> Task | str:
        try:
            return self.task_declaration.resolve_task(
                self.observations, self.schema.actions.size, self.categories, self.name
            )
        except PoisonkitError as error:
            return str(error)

    def _copy_resolved_task(self, other: Dataset) -> Self:
        """Take over the task that `other` has resolved, if it applies: this process may not have it registered."""
        task = vars(other).get("_task_or_error")
        has_same_declaration = isinstance(task, Task) and self.task_declaration is other.task_declaration
        if has_same_declaration and (self.schema.sizes, self.categories) == (other.schema.sizes, other.categories):
            vars(self)["_task_or_error"] = task
        return self
