"""What a dataset states about itself: where it comes from, and which task it belongs to."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import msgspec
import numpy as np

from poisonkit.data.categories import find_valid_indices
from poisonkit.data.column_map import ColumnMap
from poisonkit.data.schema import Bounds
from poisonkit.errors import PoisonkitError
from poisonkit.progress import logger
from poisonkit.sim.env_config import EnvConfig
from poisonkit.sim.tasks import Task, find_task, get_env_name, infer_config, split_config

SourceKind = Literal["arrays", "path", "builtin", "d4rl", "minari"]


@dataclass(frozen=True, eq=False)
class Provenance:
    name: str = "arrays"
    kind: SourceKind = "arrays"  # what `name` identifies
    path: Path | None = None  # the file or directory that was read
    note: str | None = None  # shown with every result from this data
    manifest: dict[str, Any] | None = None  # of the command that poisoned or cleaned the data
    column_map: ColumnMap | None = None  # with which the user had `path` read


@dataclass(frozen=True, eq=False)
class TaskDeclaration:
    """The task as the source or the user states it. `resolve_task` checks it against Gymnasium's registry."""

    env: str | None = None  # a Gymnasium id
    env_config: EnvConfig | None = None  # the recorded settings for evaluation; ignored if `env` is another id
    recording_config: EnvConfig | None = None  # the environment that produced the rows, if it is not `env_config`
    declared_bounds: Bounds | None = None  # of actions
    declared_scores: tuple[float, float] | None = None  # the returns that score 0 and 100

    def with_env(self, env: str, dataset_name: str) -> TaskDeclaration:
        """The recorded settings and reference scores apply to any version of the recorded task, and to no other."""
        scores = self.declared_scores
        if self.env is not None and self.env != env:
            logger.warning("%s records the task %s; it is taken as %s, as requested.", dataset_name, self.env, env)
            scores = scores if get_env_name(self.env) == get_env_name(env) else None
        recorded = [config for config in (self.env_config, self.recording_config) if config is not None]
        config = next((config for config in recorded if get_env_name(config.env) == get_env_name(env)), None)
        if config is not None:
            config = msgspec.structs.replace(config, env=env)
            supported, unsupported = split_config(config)
            if unsupported:
                logger.warning("%s: %s is used without the recorded %s.", dataset_name, env, ", ".join(unsupported))
                config = supported
        if (env, config) == (self.env, self.env_config):
            return self
        return TaskDeclaration(env, config, self.recording_config or self.env_config, self.declared_bounds, scores)

    def find_categories(self, actions: np.ndarray, categories: range | None) -> range | None:
        """Return the categories that the task gives the stored `actions`, or `categories` if they do not fit it."""
        config = self.env_config
        try:
            task = find_task(config if config and config.env == self.env else self.env or "")
        except PoisonkitError:
            return categories
        if task.category_count is None or actions.shape[1] != 1:
            return None if task.action_size == actions.shape[1] else categories
        start = categories.start if categories else 0
        fits = find_valid_indices(actions, task.category_count).mean() >= 0.5  # the audit reports the others
        return range(start, start + task.category_count) if fits else categories

    def resolve_task(
        self, observations: np.ndarray, action_size: int, categories: range | None, dataset_name: str
    ) -> Task:
        """Return the task with the declared bounds and scores. Raises if it is unknown or has other sizes."""
        if not self.env:
            raise PoisonkitError(f"{dataset_name} names no task. Name one with --env, or `env` in a study file.")
        config = self.env_config
        task = find_task(config if config and config.env == self.env else infer_config(self.env, observations))
        if (task.observation_size, task.action_size) != (observations.shape[1], action_size):
            raise PoisonkitError(
                f"{self.env} has {task.observation_size} observations and {task.action_size} actions, but "
                f"{dataset_name} has {observations.shape[1]} and {action_size}. Give the data's own task as the env."
            )
        if task.category_count != (len(categories) if categories else None):
            counts = task.category_count, categories and len(categories)
            expected, found = (f"{count} discrete actions" if count else "continuous actions" for count in counts)
            raise PoisonkitError(
                f"{self.env} has {expected}, but {dataset_name} has {found}. Give the data's own task as the env."
            )
        low, high = self.declared_bounds or (task.action_low, task.action_high)
        return dataclasses.replace(
            task,
            action_low=np.where(np.isfinite(low), low, task.action_low),
            action_high=np.where(np.isfinite(high), high, task.action_high),
            reference_scores=self.declared_scores or task.reference_scores,
        )
