"""The description of one training run, and the digest that identifies it."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from poisonkit.agents.agent import Agent
from poisonkit.agents.registry import make_agent, select_agent_class
from poisonkit.agents.scaling import compute_reward_factor, has_reward_factor, is_distorted_in_format_1
from poisonkit.code_hash import hash_code, is_builtin
from poisonkit.data.dataset import Dataset
from poisonkit.engine.execution import Execution
from poisonkit.sim.task_keys import describe_task

# Settings that stored runs may lack, each with the value at which it has no effect. A run's name omits those values.
NEUTRAL_SETTINGS = {"normalise_rewards": False, "reward_offset": 0.0, "terminal_scale": 1.0}


@dataclass(frozen=True, eq=False)
class Run:
    dataset: Dataset
    algo: str
    settings: Mapping[str, Any]
    steps: int
    seed: int
    sam: float = 0.0
    sam_on: tuple[str, ...] = ("v",)

    @cached_property
    def agent(self) -> Agent[Any]:
        select_agent_class(self.algo, self.dataset)
        schema = self.dataset.schema
        return make_agent(self.algo, self.settings, *schema.sizes, self.dataset.env, schema.actions.category_count)

    @property
    def record(self) -> dict[str, Any]:
        """Everything that decides the result, but for rounding."""
        return {
            "data_hash": self.dataset.content_hash,
            "action_bounds": [bound.tolist() for bound in self.dataset.action_bounds],
            "env": self.dataset.env,
            "algo": self.algo,
            "settings": self.agent.config.to_dict(),
            "sam": self.sam,
            "sam_on": sorted(self.sam_on) if self.sam else [],
            "steps": self.steps,
            "seed": self.seed,
            **self.optional_record_fields,
        }

    @cached_property
    def optional_record_fields(self) -> dict[str, Any]:
        """The part of `record` that most runs lack. Each key is absent where it has no effect, so stored names hold."""
        inputs = dict(describe_task(self.dataset.task))
        if not is_builtin(type(self.agent)):
            inputs["algo_code"] = hash_code(type(self.agent))
        if is_distorted_in_format_1(self.agent, self.dataset):
            inputs["scaling_version"] = 2
        if has_reward_factor(self.agent):  # it depends on timeouts, which `data_hash` leaves out
            inputs["reward_factor"] = compute_reward_factor(self.dataset)
        if self.agent.is_discrete:
            inputs["category_count"] = self.agent.category_count
        if self.agent.reads_next_actions:  # which depend on timeouts too
            inputs["episode_ends_hash"] = hash_episode_ends(self.dataset)
        return inputs

    def compute_name(self, execution: Execution) -> str:
        """Of the run's directory. It changes with anything that changes the policy or its return."""
        record = self.record
        settings = {
            key: value for key, value in record["settings"].items() if (key, value) not in NEUTRAL_SETTINGS.items()
        }
        key = hash_json([record | {"settings": settings}, execution.run_name_fields, bool(self.dataset.task)])
        return f"{self.algo}-seed{self.seed}-{key}"

    @property
    def population_key(self) -> str:
        """Equal for runs that can train as one population."""
        agent = self.agent
        shared = {key: value for key, value in agent.config.to_dict().items() if key not in agent.member_settings}
        shapes = agent.observation_size, agent.action_size, agent.env, agent.category_count
        return hash_json(
            [self.algo, shared, shapes, describe_task(self.dataset.task), self.steps, self.record["sam_on"]]
        )


def hash_episode_ends(dataset: Dataset) -> str:
    """The content hash omits timeouts."""
    return hash_json(dataset.episodes.last_rows.tolist())


def hash_json(description: Any) -> str:
    return hashlib.sha256(json.dumps(description, sort_keys=True).encode()).hexdigest()[:16]
