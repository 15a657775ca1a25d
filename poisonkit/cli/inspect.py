"""`poisonkit inspect`."""

from poisonkit.cli import common


def inspect(
    source: common.SourceArgument,
    map_pairs: common.MapOption = None,
    settings: common.SetOption = None,
    env: common.EnvOption = None,
    plugin: common.PluginOption = None,
    as_json: common.JsonOption = False,
) -> None:
    """Show how a source is read: its format, episodes, columns and ranges, and what is inferred or ignored."""
    from poisonkit.api import inspect as api
    from poisonkit.report.inspection import print_inspection

    column_map, pairs = common.parse_map(map_pairs), common.parse_pairs(settings)
    result = api.inspect(source, column_map=column_map, env=env, settings=pairs, plugins=plugin or ())
    options = *(("--env", env) if env else ()), *common.format_repeated_options(plugin, settings, map_pairs)
    common.print_result(result.summary, as_json, print_inspection, "audit", source, *options)
