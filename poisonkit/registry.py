"""The one extension mechanism: a mapping from names to attacks, detectors, defences, victims or formats."""

from collections.abc import Callable, Iterator, Mapping, MutableMapping
from typing import Any, TypeVar

from poisonkit.code_hash import hash_code
from poisonkit.errors import PoisonkitError
from poisonkit.plugin_loader import current_origin, load_entry_points
from poisonkit.settings import Settings, parse_settings, require_known

EntryT = TypeVar("EntryT")
BUILTIN_ORIGIN = "poisonkit"


class ContractError(PoisonkitError):
    """A plug-in does not behave as its interface requires."""


class Registry(MutableMapping[str, EntryT]):
    """`registry[name] = entry` registers an entry. Its settings are the fields of `entry.config_type`, if it has one.

    Iterating, or looking up a missing name, first imports the installed plug-ins: do neither at import time.
    `validate(name, entry)` raises PoisonkitError for an entry that this registry cannot hold.
    """

    def __init__(
        self, kind: str, builtins: Mapping[str, EntryT], validate: Callable[[str, EntryT], None] | None = None
    ) -> None:
        self.kind, self._validate = kind, validate
        self._entries = dict(builtins)
        self._origins: dict[str, str | None] = dict.fromkeys(builtins, BUILTIN_ORIGIN)

    def __setitem__(self, name: str, entry: EntryT) -> None:
        if not isinstance(name, str) or not name:
            raise PoisonkitError(f"The {self.kind} name {name!r} is invalid; expected a non-empty string.")
        if self._validate:
            self._validate(name, entry)
        config_type = get_config_type(entry)
        if not (isinstance(config_type, type) and issubclass(config_type, Settings)):
            raise PoisonkitError(f"config_type of {name!r} is {config_type!r}; expected a subclass of Settings.")
        # The user's own program may replace any entry. A plug-in may not, or the result would depend on load order.
        origin, previous_origin = current_origin.get(), self._origins.get(name)
        if origin and previous_origin not in (None, origin):
            raise PoisonkitError(f"{previous_origin} already registers the {self.kind} {name!r}. Choose another name.")
        self._entries[name], self._origins[name] = entry, origin

    def __getitem__(self, name: str) -> EntryT:
        if name not in self._entries:
            load_entry_points()
        return self._entries[name]

    def __delitem__(self, name: str) -> None:
        del self._entries[name], self._origins[name]

    def __iter__(self) -> Iterator[str]:
        load_entry_points()
        return iter(list(self._entries))

    def __len__(self) -> int:
        load_entry_points()
        return len(self._entries)

    def list_names(self, origin: str | None) -> list[str]:
        """Of the entries that a plug-in file, given by its resolved path, has registered."""
        return [name for name, entry_origin in self._origins.items() if entry_origin == origin]

    def get_entry(self, name: str) -> EntryT:
        """Like `self[name]`, with an error for the user that lists the known names."""
        require_known(name, self, self.kind, "For a plug-in's, add --plugin FILE.py (in Python, plugins=).")
        return self[name]

    def get_config_type(self, name: str) -> type[Any]:
        return get_config_type(self.get_entry(name))

    def parse_config(self, name: str, settings: Mapping[str, Any]) -> Any:
        """An instance of the entry's `config_type`, from `--set` text, TOML values or Python values."""
        return parse_settings(self.get_config_type(name), settings, name)

    def compute_fingerprint(self, name: str) -> str:
        """For cache keys. It changes with a plug-in's code; a built-in entry counts by its name alone."""
        return hash_code(self.get_entry(name))


def get_config_type(entry: object) -> type[Any]:
    return getattr(entry, "config_type", Settings)


def declare_config(config_type: type[Settings]) -> Callable[[EntryT], EntryT]:
    """Decorator that gives an entry that is a plain function, such as a detector, its `config_type`."""

    def set_config_type(function: Any) -> Any:
        function.config_type = config_type
        return function

    return set_config_type
