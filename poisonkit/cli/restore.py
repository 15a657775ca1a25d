"""`poisonkit restore`."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from poisonkit.cli import common
from poisonkit.report.terminal import print_line


def restore(
    source: Annotated[str, Argument(metavar="CLEANED", help="An output of `clean`.", show_default=False)],
    changes: Annotated[Path | None, Option(help="Default: CLEANED.changes.npz.")] = None,
    out: Annotated[Path | None, Option(help="Default: CLEANED-restored.hdf5 here; .npz for such a source.")] = None,
    format: Annotated[
        str | None, Option(help="Such as hdf5, npz, csv or parquet. Default: by the output's name.")
    ] = None,
    settings: common.SetOption = None,
    map_pairs: common.MapOption = None,
    plugin: common.PluginOption = None,
    force: common.ForceOption = False,
    as_json: common.JsonOption = False,
) -> None:
    """Undo `clean`: rebuild its source from its output and the change file."""
    from poisonkit.api import restore as api
    from poisonkit.data.formats.registry import get_default_suffix
    from poisonkit.data.sources.resolve import get_source_stem
    from poisonkit.plugin_loader import load_plugins

    load_plugins(plugin or ())  # a format may decide the default output name
    # The other formats copy their source's files, which lack the dropped rows.
    suffix = get_default_suffix(source, format or ("npz" if source.lower().endswith(".npz") else "hdf5"))
    out = out or Path(f"{get_source_stem(source)}-restored{suffix}")
    pairs, column_map = common.parse_pairs(settings), common.parse_map(map_pairs)
    dataset = api.restore(
        source, changes=changes, settings=pairs, column_map=column_map, out=out, format=format, force=force
    )
    document = {"source": source, "rows": len(dataset), "content_hash": dataset.content_hash, "out": str(out)}
    options = *common.format_repeated_options(plugin), *common.format_read_options(settings, out)
    common.print_result(document, as_json, _print_restored, "audit", out, *options)


def _print_restored(document: Mapping[str, Any]) -> None:
    print_line(f"Restored {document['rows']:,} rows to {document['out']}. Their content hash equals the source's.")
