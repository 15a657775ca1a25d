"""`poisonkit pretrain`."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from poisonkit.cli import common
from poisonkit.report.terminal import print_key_values, print_line


def pretrain(
    source: common.SourceArgument,
    algo: Annotated[str, Option(help="Any victim that learns values.")] = "iql",
    steps: Annotated[int | None, Option(help="Default: a tenth of the rows, from 20,000 to 100,000.")] = None,
    settings: common.SetOption = None,
    map_pairs: common.MapOption = None,
    env: common.EnvOption = None,
    seed: common.SeedOption = 0,
    device: common.DeviceOption = "auto",
    out: Annotated[Path | None, Option(help="Default: SOURCE-ALGO-critic.safetensors in this directory.")] = None,
    force: common.ForceOption = False,
    plugin: common.PluginOption = None,
    as_json: common.JsonOption = False,
) -> None:
    """Train the critic that gradient attacks use."""
    from poisonkit.api import pretrain as api
    from poisonkit.api.options import list_input_paths
    from poisonkit.data.own_output import is_own_critic
    from poisonkit.data.sources.resolve import check_source, get_source_stem
    from poisonkit.filesystem import check_output, write_outputs
    from poisonkit.plugin_loader import load_plugins

    plugin_paths = load_plugins(plugin or ())
    check_source(source)
    out = out or Path(f"{get_source_stem(source)}-{algo}-critic.safetensors")
    output = check_output(out, force=force, inputs=list_input_paths(source, *plugin_paths), is_own_output=is_own_critic)
    pairs = common.parse_pairs(settings)
    critic = api.pretrain(
        source,
        algo=algo,
        steps=steps,
        seed=seed,
        settings=pairs,
        column_map=common.parse_map(map_pairs),
        env=env,
        device=device,
    )
    with write_outputs([output]) as [temporary]:
        critic.save(temporary)
    options = (
        *common.format_repeated_options(plugin, map_pairs=map_pairs),
        *common.format_read_options(settings, source),
    )
    next_command = "generate", source, "--critic", out, *options
    common.print_result({**critic.record, "out": str(out)}, as_json, _print_record, *next_command)


def _print_record(record: Mapping[str, Any]) -> None:
    print_line(f"Trained a critic ({record['algo']}, {record['steps']:,} steps) on {record['source']}", "bold")
    if record["note"]:
        print_line(record["note"], "dim")
    check = "not possible: the episodes are too short, or their returns are all the same"
    if record["check"]:
        check = "correlation {correlation:.2f}; means {mean_q:.4g} and {mean_return:.4g}".format(**record["check"])
    print_key_values([("Q against discounted return", check), ("wrote", record["out"])])
