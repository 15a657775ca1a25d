"""`poisonkit datasets`."""

from collections.abc import Mapping
from typing import Annotated, Any

from typer import Option

from poisonkit.cli import common


def datasets(
    clear: Annotated[
        bool, Option("--clear", help="Empty the cache: built-ins, downloads, critics, recorded source paths.")
    ] = False,
    as_json: common.JsonOption = False,
) -> None:
    """List the datasets that have names, and show where the cache is and how large."""
    from poisonkit.data.sources.cache import clear_cache, get_cache_root, get_cache_size
    from poisonkit.data.sources.resolve import list_datasets

    freed = clear_cache() if clear else None
    cache = {"path": str(get_cache_root()), "bytes": get_cache_size(), "freed_bytes": freed}
    common.print_result(
        {"datasets": list_datasets(), "cache": cache}, as_json, _print_datasets, "generate", "walker2d-medium"
    )


def _print_datasets(document: Mapping[str, Any]) -> None:
    from poisonkit.report.terminal import print_line, print_table

    origins = {"builtin": "built-in", "d4rl": "D4RL"}
    rows = [
        (entry["name"], origins[entry["kind"]], entry["env"], f"{entry['rows']:,}", "yes" if entry["local"] else "no")
        for entry in document["datasets"]
    ]
    print_table(("name", "from", "task", "rows", "on disk"), rows)
    print_line()
    print_line("Built-ins come from poisonkit's own policies. They are D4RL-like, not D4RL, whose ids end in -v2.")
    print_line("A path to a file or a dataset directory, and a Minari id, work too.")
    cache = document["cache"]
    freed = "" if cache["freed_bytes"] is None else f", after freeing {cache['freed_bytes'] / 1e6:,.1f} MB"
    print_line(f"Cache: {cache['bytes'] / 1e6:,.1f} MB in {cache['path']}{freed}")
