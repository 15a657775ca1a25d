"""Typed settings, from `--set key=value`, keyword arguments or a TOML table."""

import difflib
import math
import tomllib
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar, get_args, get_origin

import msgspec
import msgspec.inspect

from poisonkit.errors import PoisonkitError

MAX_TOML_BYTES = 2**20

Count = Annotated[int, msgspec.Meta(ge=1)]
Index = Annotated[int, msgspec.Meta(ge=0)]
Positive = Annotated[float, msgspec.Meta(gt=0)]
NonNegative = Annotated[float, msgspec.Meta(ge=0)]
Fraction = Annotated[float, msgspec.Meta(ge=0, le=1)]
Seed = Annotated[int, msgspec.Meta(ge=0, lt=2**32)]
SeedCount = Annotated[int, msgspec.Meta(ge=1, le=1000)]


class Settings(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    def to_dict(self) -> dict[str, Any]:
        """As JSON would hold it, so that a stored copy compares equal."""
        return msgspec.json.decode(msgspec.json.encode(self))


SettingsT = TypeVar("SettingsT", bound=Settings)


def require_known(name: str, known: Collection[str], what: str, remedy: str = "") -> None:
    if name not in known:
        nearest = difflib.get_close_matches(name, list(known), n=1)
        hint = f" Did you mean {nearest[0]!r}?" if nearest else ""
        choices = f"Choose from: {', '.join(known)}." if known else "There are none."
        raise PoisonkitError(f"Unknown {what} {name!r}.{hint} {choices} {remedy}".rstrip())


def read_toml(path: Path) -> dict[str, Any]:
    try:
        if path.stat().st_size > MAX_TOML_BYTES:
            raise PoisonkitError(f"{path} is over 1 MiB, which no settings file is. Give the path of a TOML file.")
        return tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except (OSError, ValueError, RecursionError) as error:
        raise PoisonkitError(f"Cannot read {path} as TOML in UTF-8: {error}. Correct the file.") from None


def parse_settings(kind: type[SettingsT], given: Mapping[str, Any], what: str) -> SettingsT:
    """Check `given` against `kind`. Values may be text; a list may be written `a,b`."""
    types = {field.name: field.type for field in msgspec.structs.fields(kind)}
    values = {}
    for key, value in given.items():
        require_known(key, types, f"{what} setting")
        values[key] = parse_value(value, types[key], key)
    if missing := [field.name for field in msgspec.structs.fields(kind) if field.required and field.name not in values]:
        raise PoisonkitError(f"The {what} setting {missing[0]} has no default. Give it a value.")
    return kind(**values)


def parse_value(value: Any, kind: Any, name: str) -> Any:
    plain = value.tolist() if hasattr(value, "tolist") else value
    is_list = isinstance(msgspec.inspect.type_info(kind), msgspec.inspect.VarTupleType)
    if is_list and not isinstance(plain, list | tuple):
        plain = _split_list(plain) if isinstance(plain, str) else [plain]
    try:
        parsed = msgspec.convert(_normalise_decimal(plain), kind, strict=False)
    except msgspec.ValidationError as error:
        choices = ", ".join(_list_choices(kind))
        reason = f"choose from {choices}" if choices else str(error).replace("`", "").partition(" - at $")[0]
        raise PoisonkitError(f"{name} cannot be {value!r}: {reason}.") from None
    numbers = parsed if isinstance(parsed, tuple) else (parsed,)
    if any(isinstance(number, float) and not math.isfinite(number) for number in numbers):
        raise PoisonkitError(f"{name} cannot be {value!r}: give a finite number.")
    return parsed


def _split_list(text: str) -> list[str]:
    """`a,b`, also in the brackets of Python or TOML."""
    return [part.strip() for part in text.strip(" []()").split(",") if part.strip()]


def _list_choices(kind: Any) -> list[str]:
    """The literals that a type allows, also inside a list or a union."""
    if get_origin(kind) is Literal:
        return list(get_args(kind))
    return [choice for part in get_args(kind) for choice in _list_choices(part)]


def _normalise_decimal(value: Any) -> Any:
    """Users type `.5`, which msgspec does not read as a number."""
    if isinstance(value, list | tuple):
        return [_normalise_decimal(part) for part in value]
    return "0" + value if isinstance(value, str) and value[:1] == "." and value[1:2].isdigit() else value
