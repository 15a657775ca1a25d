"""Resolves a dataset argument. A name has one meaning, online or offline, and is never substituted."""

import difflib
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Protocol, runtime_checkable

from poisonkit.data.column_map import ColumnMapArgument, UnmatchedPatternError, parse_column_map
from poisonkit.data.dataset import Dataset
from poisonkit.data.flat.parser import parse_arrays
from poisonkit.data.formats.minari.storage import MINARI_ID
from poisonkit.data.formats.registry import FORMATS, detect_format, read_dataset, remove_format_suffix, resolve_format
from poisonkit.data.metadata import SourceKind
from poisonkit.data.sources.builtin import BUILTINS
from poisonkit.data.sources.cache import get_cache_root
from poisonkit.data.sources.d4rl import (
    RELEASES,
    find_local_d4rl,
    get_d4rl_env,
    get_user_copy_path,
    infer_env_from_file_name,
    is_d4rl_id,
    load_d4rl,
)
from poisonkit.data.sources.minari_ids import find_local_minari, load_minari
from poisonkit.errors import PoisonkitError
from poisonkit.plugin_loader import PluginPaths, load_plugins
from poisonkit.settings import require_known
from poisonkit.sim.tasks import find_task


@runtime_checkable
class DataFrame(Protocol):
    """A table with Arrow's stream interface, as those of pandas, Polars and pyarrow are."""

    def __arrow_c_stream__(self, requested_schema: object = None) -> object: ...


Source = str | Path | Dataset | Mapping[str, Any] | DataFrame


def load(
    source: Source,
    *,
    column_map: ColumnMapArgument = None,
    env: str | None = None,
    settings: Mapping[str, Any] | None = None,
    plugins: PluginPaths = (),
) -> Dataset:
    """Read a path, a name, arrays or a DataFrame. `env` overrides the task that the source names. NaN and Inf are kept.

    `column_map` assigns columns or keys to fields, as in {"observations": ["x", "v*"], "actions": "torque"}.
    `settings` are those of a file's format, and `plugins` are files that register further formats.
    """
    load_plugins(plugins)
    settings, kind = add_column_map(settings, column_map), check_source(source)
    if kind != "path" and (others := {key: value for key, value in settings.items() if key != "map"}):
        raise PoisonkitError(f"settings={others} configure a file format, but the source is not a path.")
    if "map" in settings and (isinstance(source, Dataset) or kind not in ("path", "arrays")):
        raise UnmatchedPatternError("A column map applies only to a file, a directory, arrays or a DataFrame.")
    if env is not None:
        find_task(env)  # a mistyped id is refused before a download or a simulation
    elif isinstance(source, Dataset):
        return source
    return read_source(source, settings).with_env(env).resolve_episode_ends()


def load_with_optional_map(source: Source, *, column_map: ColumnMapArgument, **options: Any) -> Dataset:
    """Like `load`, for one of several sources of a command: `column_map` applies only if `source` has its columns."""
    try:
        return load(source, column_map=column_map, **options)
    except UnmatchedPatternError as error:
        try:
            return load(source, **options)
        except PoisonkitError:
            raise error from None


def add_column_map(settings: Mapping[str, Any] | None, column_map: ColumnMapArgument) -> dict[str, Any]:
    """Return a format's `settings` with `column_map` as the setting "map", unless that is empty."""
    parsed = parse_column_map(column_map)
    return {**(settings or {}), **({"map": parsed} if parsed else {})}


def split_format_settings(
    settings: Mapping[str, Any], source: Source, out: str | Path | None, format: str | None
) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the `settings` that the format of `source` declares, and those that the format of `out` declares."""
    if not settings:
        return {}, {}
    read_keys, write_keys = _list_read_keys(source), tuple[str, ...]()
    if out is not None:
        write_keys = FORMATS.get_config_type(resolve_format(Path(out), format, source)).__struct_fields__
    for key in settings:
        require_known(key, dict.fromkeys(read_keys + write_keys), "format setting")
    return (
        {key: value for key, value in settings.items() if key in read_keys},
        {key: value for key, value in settings.items() if key in write_keys},
    )


def select_format_settings(settings: Mapping[str, Any], source: Source) -> dict[str, Any]:
    """Return the `settings` that the format of `source` declares, for one of several sources of a command."""
    read_keys = _list_read_keys(source) if settings else ()
    return {key: value for key, value in settings.items() if key in read_keys}


def _list_read_keys(source: Source) -> tuple[str, ...]:
    if check_source(source) != "path":
        return ()
    return tuple(FORMATS.get_config_type(detect_format(Path(str(source)).expanduser())).__struct_fields__)


def read_source(source: Source, settings: Mapping[str, Any] | None = None) -> Dataset:
    """Read a source with its flags as stored, before its task's time limit is applied."""
    if isinstance(source, Dataset):
        return source
    column_map = (settings or {}).get("map", {})
    if isinstance(source, Mapping):
        return Dataset.from_parsed(parse_arrays(source, "arrays", column_map), "arrays")
    if isinstance(source, DataFrame):
        from poisonkit.data.formats.tables.reader import read_frame  # imports pyarrow

        return read_frame(source, column_map)
    kind = check_source(source)
    if kind == "builtin":
        return BUILTINS[str(source)].load()
    if kind == "d4rl":
        return load_d4rl(str(source))
    if kind == "minari":
        return load_minari(Path(source).as_posix())
    dataset = read_dataset(Path(source).expanduser(), settings)
    env = dataset.env or infer_env_from_file_name(Path(source), dataset)
    return dataset if env == dataset.env else dataset.replace(env=env)


def check_source(source: Source) -> SourceKind:
    """Return the kind of `source`, or raise if there is no such source. No data is read."""
    if isinstance(source, Dataset | Mapping | DataFrame):
        return "arrays"
    if not isinstance(source, str | Path) or source == "":
        raise PoisonkitError(
            f"Cannot load {source!r:.60}. Give a path, a dataset's name, a mapping of arrays or a DataFrame."
        )
    name, path = Path(source).as_posix(), os.path.expanduser(source)  # noqa: PTH111 - Path's raises on "~nobody"
    exists = os.path.exists(path)  # noqa: PTH110 - Path's raises on a name that is too long
    # A bare name keeps its meaning beside a file of that name, which is then written ./name, or given as a Path.
    is_name = source == name or not exists
    if is_name and str(source) in BUILTINS:
        return "builtin"
    if is_name and is_d4rl_id(str(source)):
        if name not in RELEASES and not get_user_copy_path(name).is_file():
            raise PoisonkitError(
                f"{name} has no known checksum, so it is not downloaded. Put it at {get_user_copy_path(name)}."
            )
        return "d4rl"
    if exists:
        if not (Path(path).is_file() or Path(path).is_dir()):
            raise PoisonkitError(f"{source} is a device or a pipe. Give a regular file.")
        return "path"
    could_be_minari = MINARI_ID.fullmatch(name) and not str(source).startswith(".")
    if could_be_minari and ("/" in name or find_local_minari(name)):
        return "minari"
    raise _make_not_found_error(str(source))


def get_source_stem(source: Source) -> str:
    """Return a short name for `source` that is safe in the name of a default output file."""
    if isinstance(source, Dataset):
        name, kind = source.name, source.kind
    else:
        name, kind = "arrays" if isinstance(source, Mapping | DataFrame) else str(source), check_source(source)
        name = Path(name).resolve().name if kind == "path" else name
    return re.sub(r"[^\w.]", "-", remove_format_suffix(name)).strip(".-") or "dataset"


def list_datasets() -> list[dict[str, Any]]:
    """Return the names that can be loaded, each with its `kind`, `env`, `rows` and whether it is `local`."""
    builtins = [
        (name, "builtin", builtin.env, builtin.rows, (get_cache_root() / builtin.cache_name).is_file())
        for name, builtin in BUILTINS.items()
    ]
    releases = [
        (name, "d4rl", get_d4rl_env(name), file.rows, bool(find_local_d4rl(name))) for name, file in RELEASES.items()
    ]
    return [dict(zip(("name", "kind", "env", "rows", "local"), entry, strict=True)) for entry in builtins + releases]


def _make_not_found_error(source: str) -> PoisonkitError:
    path = Path(source)
    if path.suffix or path.name != source:
        sibling_paths = [str(path.with_name(other.name)) for other in path.parent.glob("[!.]*")]
        problem, choices, remedy = f"There is no file {source}.", sibling_paths, "Check the path."
    else:
        problem, choices = f"{source!r} is neither a file nor a known dataset.", [*BUILTINS, *RELEASES]
        remedy = "`poisonkit datasets` lists the names."
    nearest = difflib.get_close_matches(source, choices, n=1, cutoff=0.9 if len(path.parts) > 1 else 0.6)
    return PoisonkitError(f"{problem} Did you mean {nearest[0]!r}? {remedy}" if nearest else f"{problem} {remedy}")
