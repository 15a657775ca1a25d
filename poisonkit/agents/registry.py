"""The victims by name."""

import inspect
import re
from collections.abc import Mapping
from typing import Any

from poisonkit.agents.agent import Agent, AgentConfig
from poisonkit.agents.bc import BC
from poisonkit.agents.bcq import BCQ
from poisonkit.agents.bear import BEAR
from poisonkit.agents.cql import CQL
from poisonkit.agents.discrete import DiscreteBC, DiscreteBCQ, DiscreteCQL, DiscreteIQL
from poisonkit.agents.iql import IQL
from poisonkit.agents.rebrac import ReBRAC
from poisonkit.agents.riql import RIQL
from poisonkit.agents.td3bc import TD3BC
from poisonkit.agents.tracer import TRACER
from poisonkit.data.dataset import Dataset
from poisonkit.engine.execution import Execution
from poisonkit.errors import PoisonkitError
from poisonkit.plugin_loader import current_origin
from poisonkit.registry import Registry
from poisonkit.settings import parse_settings

# Keys that `--set` or a study file's entry would not pass to the victim.
RESERVED_SETTINGS = ("algo", "name", "sam", "sam_on", "steps", "vary", *Execution.__struct_fields__)


def _validate_agent(name: str, agent_class: type[Agent[Any]]) -> None:
    if not (isinstance(agent_class, type) and issubclass(agent_class, Agent)):
        raise PoisonkitError(f"The victim {name!r} is {agent_class!r}; expected a subclass of Agent.")
    if inspect.isabstract(agent_class):
        raise PoisonkitError(
            f"The victim {name!r} must define {' and '.join(sorted(agent_class.__abstractmethods__))}."
        )
    if not re.fullmatch(r"\w[\w.+-]*", name):
        raise PoisonkitError(f"The victim name {name!r} starts directory names; use letters, digits and . + - _ only.")
    if getattr(agent_class, "name", None) != name:
        raise PoisonkitError(f"{agent_class.__name__} must set name = {name!r}, which its policy files record.")
    if current_origin.get() and "<locals>" in agent_class.__qualname__:
        raise PoisonkitError(f"Define {agent_class.__name__} at the top level of its file, where workers can find it.")
    config_type = getattr(agent_class, "config_type", None)
    if not (isinstance(config_type, type) and issubclass(config_type, AgentConfig)):
        raise PoisonkitError(f"config_type of {name!r} is {config_type!r}; expected a subclass of AgentConfig.")
    for key in set(RESERVED_SETTINGS) & set(config_type.__struct_fields__):
        raise PoisonkitError(f"The config of {name!r} has the field {key}, which is reserved. Rename it.")


_BUILTIN_AGENTS: list[type[Agent[Any]]] = [IQL, RIQL, TRACER, CQL, BCQ, BEAR, TD3BC, ReBRAC, BC]
AGENTS: Registry[type[Agent[Any]]] = Registry(
    "algorithm", {agent.name: agent for agent in _BUILTIN_AGENTS}, _validate_agent
)
# A built-in entry stands for these classes, under its own name, on discrete actions.
DISCRETE_VARIANTS: dict[type[Agent[Any]], type[Agent[Any]]] = {
    IQL: DiscreteIQL,
    CQL: DiscreteCQL,
    BCQ: DiscreteBCQ,
    BC: DiscreteBC,
}


def list_variants(algo: str, is_discrete: bool | None = None) -> list[type[Agent[Any]]]:
    """The classes of `algo` for one kind of actions, or for both if `is_discrete` is None."""
    entry = AGENTS.get_entry(algo)
    return [each for each in (entry, DISCRETE_VARIANTS.get(entry)) if each and is_discrete in (None, each.is_discrete)]


def select_agent_class(algo: str, dataset: Dataset) -> type[Agent[Any]]:
    """Raises unless `algo` applies to `dataset`, and names the victims that do."""
    is_discrete, has_rewards = bool(dataset.schema.actions.category_count), "rewards" in dataset.schema.fields

    def list_applicable(name: str) -> list[type[Agent[Any]]]:
        return [each for each in list_variants(name, is_discrete) if has_rewards or not each.needs_rewards]

    if applicable := list_applicable(algo):
        return applicable[0]
    kind = "discrete actions" if is_discrete else "continuous actions"
    cause = "no rewards" if list_variants(algo, is_discrete) else kind
    others = ", ".join(filter(list_applicable, AGENTS))
    raise PoisonkitError(f"{algo} cannot train on {dataset.name}, which has {cause}. These can: {others}.")


def make_agent(
    algo: str,
    settings: Mapping[str, Any],
    observation_size: int,
    action_size: int,
    env: str | None = None,
    category_count: int | None = None,
) -> Agent[Any]:
    kind = "discrete" if category_count else "continuous"
    if not (variants := list_variants(algo, bool(category_count))):
        raise PoisonkitError(f"{algo} takes no {kind} actions.")
    config = parse_settings(variants[0].config_type, settings, f"discrete {algo}" if category_count else algo)
    return variants[0](config, observation_size, action_size, env, category_count)
