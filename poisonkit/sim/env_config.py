"""The environment configuration that a dataset records, and the part of it that is safe to apply.

A configuration is untrusted input. Entry points always come from Gymnasium's registry or from `SUPPORTED_WRAPPERS`.
"""

from __future__ import annotations

import inspect
import json
import re
from typing import TYPE_CHECKING, Annotated, Any

import msgspec

if TYPE_CHECKING:
    from gymnasium.envs.registration import EnvSpec, WrapperSpec

# Text from a file gets printed, so it may hold no control characters.
Line = Annotated[str, msgspec.Meta(max_length=4096, pattern=r"\A[^\x00-\x1f\x7f-\x9f]*\Z")]

# Classes of `gymnasium.wrappers` that are fully defined by numeric arguments and keep no state between episodes.
SUPPORTED_WRAPPERS = (
    *("ClipAction", "RescaleAction", "ClipReward"),
    *("FlattenObservation", "RescaleObservation", "TimeAwareObservation"),
)
# These change no observation, reward or episode end.
PASSIVE_WRAPPERS = ("RecordEpisodeStatistics", "RecordVideo", "RenderCollection", "HumanRendering")

_PLAIN_STRING = re.compile(r"[\w-]*")
_RESOURCE_KEY = re.compile(
    r"file|path|xml|url|module|entry_?point|(^|_)(dir|directory|folder|uri|host|class|cls|import|code|cmd|command)($|_)",
    re.IGNORECASE,
)


class WrapperConfig(msgspec.Struct, frozen=True, omit_defaults=True):
    name: Line
    options: dict[Line, Any] = {}


class EnvConfig(msgspec.Struct, frozen=True, omit_defaults=True):
    env: Line  # a Gymnasium id
    time_limit: Annotated[int, msgspec.Meta(ge=1)] | None = None  # None: the registered limit
    options: dict[Line, Any] = {}  # keyword arguments of the environment's constructor
    wrappers: tuple[WrapperConfig, ...] = ()  # innermost first

    def to_json(self) -> str:
        """Canonical text. The standard encoder keeps `Infinity`, which MuJoCo's range options contain."""
        return json.dumps(msgspec.to_builtins(self), sort_keys=True)


def parse_env_spec(text: str) -> EnvConfig:
    """Convert the output of `EnvSpec.to_json`, without its entry points."""
    spec = json.loads(text)
    config = {
        "env": spec["id"],
        "time_limit": spec.get("max_episode_steps"),
        "options": {key: value for key, value in (spec.get("kwargs") or {}).items() if key != "render_mode"},
        "wrappers": [
            {"name": _get_wrapper_name(wrapper), "options": wrapper.get("kwargs") or {}}
            for wrapper in spec.get("additional_wrappers") or ()
            if wrapper["name"] not in PASSIVE_WRAPPERS
        ],
    }
    return msgspec.convert(config, EnvConfig)


def remove_defaults(config: EnvConfig, spec: EnvSpec, registered_wrappers: tuple[WrapperSpec, ...]) -> EnvConfig:
    """Keep only what differs from the registered environment `spec`, which applies `registered_wrappers` itself."""
    defaults = _get_default_options(spec) if config.options else {}
    options = {
        key: value
        for key, value in config.options.items()
        if key != "render_mode"
        and (key not in defaults or json.loads(json.dumps(defaults[key], default=repr)) != value)
    }
    prefix = [wrapper.name for wrapper in registered_wrappers if wrapper.name not in PASSIVE_WRAPPERS]
    has_prefix = [wrapper.name.rpartition(":")[2] for wrapper in config.wrappers[: len(prefix)]] == prefix
    time_limit = None if config.time_limit == spec.max_episode_steps else config.time_limit
    return EnvConfig(config.env, time_limit, options, config.wrappers[len(prefix) if has_prefix else 0 :])


def remove_unsupported(config: EnvConfig) -> tuple[EnvConfig, list[str]]:
    """Return `config` without options that could name a file or code and without unknown wrappers, and their names."""
    options = {key: value for key, value in config.options.items() if _is_plain(key, value)}
    wrappers = tuple(
        wrapper for wrapper in config.wrappers if wrapper.name in SUPPORTED_WRAPPERS and _is_plain("", wrapper.options)
    )
    removed = [f"option {key}" for key in config.options if key not in options]
    removed += [f"wrapper {wrapper.name}" for wrapper in config.wrappers if wrapper not in wrappers]
    return EnvConfig(config.env, config.time_limit, options, wrappers), removed


def _get_wrapper_name(wrapper: dict[str, Any]) -> str:
    """Qualify a third-party class, so that it is not mistaken for Gymnasium's class of the same name."""
    entry_point = wrapper.get("entry_point", "")
    return wrapper["name"] if entry_point.startswith("gymnasium.wrappers") else entry_point


def _get_default_options(spec: EnvSpec) -> dict[str, Any]:
    from gymnasium.envs.registration import load_env_creator
    from gymnasium.error import Error

    try:
        creator: Any = load_env_creator(spec.entry_point) if isinstance(spec.entry_point, str) else spec.entry_point
    except (Error, ImportError):  # `make_env` reports the missing dependency
        return spec.kwargs
    parameters = inspect.signature(creator).parameters.values()
    return {each.name: each.default for each in parameters if each.default is not each.empty} | spec.kwargs


def _is_plain(key: str, value: Any) -> bool:
    """Whether `value` holds only numbers, booleans, None and words that are not passed as a resource name."""
    if isinstance(value, dict):
        return all(_is_plain(key, name) and _is_plain(f"{key}_{name}", item) for name, item in value.items())
    if isinstance(value, list | tuple):
        return all(_is_plain(key, item) for item in value)
    if isinstance(value, str):
        return bool(_PLAIN_STRING.fullmatch(value)) and not _RESOURCE_KEY.search(key)
    return value is None or not re.search(r"file|path", key, re.IGNORECASE)  # `open` accepts a file descriptor
