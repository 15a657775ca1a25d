"""Pickles an agent so that a worker process, which has not loaded its plug-in, can rebuild it."""

import copyreg
from functools import partial
from typing import Any

import msgspec

from poisonkit.plugin_loader import PluginFile, find_plugin_file

Values = dict[str, Any]

# A config's annotations hold these, and msgspec cannot pickle them.
copyreg.pickle(msgspec.Meta, lambda meta: (partial(msgspec.Meta, **dict(meta.__rich_repr__())), ()))


def reduce_agent(agent: Any) -> tuple[Any, ...]:
    agent_class, config = type(agent), msgspec.structs.asdict(agent.config)
    arguments = agent.observation_size, agent.action_size, agent.env, agent.category_count
    if plugin_file := find_plugin_file(agent_class):
        return _restore_from_file, (plugin_file, agent_class.__qualname__, config, arguments)
    fields = [
        (field.name, field.type, *(() if field.default is msgspec.NODEFAULT else [field.default]))
        for field in msgspec.structs.fields(agent.config)
    ]
    return _restore_from_class, (agent_class, fields, config, arguments)


def _restore_from_file(file: PluginFile, class_name: str, config: Values, arguments: tuple[Any, ...]) -> Any:
    agent_class = getattr(file.import_module(), class_name)
    return agent_class(agent_class.config_type(**config), *arguments)


def _restore_from_class(agent_class: Any, fields: list[Any], config: Values, arguments: tuple[Any, ...]) -> Any:
    """cloudpickle copies a class from a script or a notebook, but a copied Struct rejects its own fields."""
    copied = agent_class.config_type
    try:
        copied(**config)
    except TypeError:
        methods = {key: item for key, item in vars(copied).items() if callable(item) or isinstance(item, property)}
        agent_class.config_type = msgspec.defstruct(
            copied.__name__, fields, bases=copied.__bases__, module=copied.__module__, namespace=methods, frozen=True
        )
    return agent_class(agent_class.config_type(**config), *arguments)
