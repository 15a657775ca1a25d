"""Train an attacker's critic."""

from collections.abc import Mapping
from typing import Any

from poisonkit.agents.policy import Policy
from poisonkit.api.options import ColumnMapArgument, Source, extract_format_settings, split_execution
from poisonkit.attacks.critic_check import warn_on_low_correlation
from poisonkit.attacks.critics import create_critic_run, train_critic, validate_critic_settings
from poisonkit.data.sources.resolve import load
from poisonkit.engine.backends.torch_settings import use_default_torch_settings
from poisonkit.engine.execution import find_device
from poisonkit.plugin_loader import PluginPaths, load_plugins
from poisonkit.settings import Count, Seed, parse_value


@use_default_torch_settings()
def pretrain(
    source: Source,
    *,
    algo: str = "iql",
    steps: int | None = None,
    seed: int = 0,
    settings: Mapping[str, Any] | None = None,
    column_map: ColumnMapArgument = None,
    env: str | None = None,
    device: str = "auto",
    plugins: PluginPaths = (),
) -> Policy:
    """Train a critic for `generate(critic=...)`. By default, one step for each ten rows, from 20,000 to 100,000."""
    load_plugins(plugins)
    settings, read_settings, _ = extract_format_settings(settings, source, column_map=column_map)
    algo_settings, execution = split_execution(settings)
    validate_critic_settings(algo, algo_settings)
    steps, seed = parse_value(steps, Count | None, "steps"), parse_value(seed, Seed, "seed")
    torch_device = find_device(device)
    critic = train_critic(
        create_critic_run(load(source, env=env, settings=read_settings), algo, algo_settings, steps, seed),
        torch_device,
        execution,
    )
    warn_on_low_correlation(critic)
    return critic
