"""Write a poisoned copy of a dataset."""

import dataclasses
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from poisonkit.agents.policy import Policy, load_policy
from poisonkit.api.options import ColumnMapArgument, Source, extract_format_settings, list_input_paths
from poisonkit.attacks.leaks import find_unpoisoned_keys
from poisonkit.attacks.poisoning import PoisoningResult, poison_dataset
from poisonkit.attacks.registry import parse_attack_settings
from poisonkit.data.destination import check_destination
from poisonkit.data.extra_keys import drop_extra_keys
from poisonkit.data.sources.resolve import load
from poisonkit.engine.backends.torch_settings import use_default_torch_settings
from poisonkit.engine.execution import find_device
from poisonkit.errors import PoisonkitError
from poisonkit.plugin_loader import PluginPaths, load_plugins
from poisonkit.progress import logger
from poisonkit.settings import Seed, parse_value


@use_default_torch_settings()
def generate(
    source: Source,
    *,
    method: str = "global",
    rate: float | None = None,
    budget: float | None = None,
    total_energy: float | None = None,
    fields: str | Sequence[str] = (),
    units: str = "sd",
    per_transition: bool = False,
    evade_audit: bool = False,
    settings: Mapping[str, Any] | None = None,
    critic: Policy | str | Path | None = None,
    drop_keys: str | Sequence[str] = (),
    column_map: ColumnMapArgument = None,
    env: str | None = None,
    seed: int = 0,
    device: str = "auto",
    out: str | Path | None = None,
    format: str | None = None,
    force: bool = False,
    plugins: PluginPaths = (),
) -> PoisoningResult:
    """Poison `source`, which is left as it is. The result has `dataset`, `truth` and `summary`.

    With `out`, the dataset is written there and the truth beside it. docs/attacks.md describes every setting.
    """
    plugin_paths = load_plugins(plugins)
    settings, read_settings, write_settings = extract_format_settings(settings, source, out, format, column_map)
    named = {
        "method": method,
        "rate": rate,
        "budget": budget,
        "total_energy": total_energy,
        "fields": fields,
        "units": units,
        "per_transition": per_transition,
    }
    for key in named.keys() & settings.keys():
        raise PoisonkitError(f"{key} has an option of its own: give it as --{key.replace('_', '-')}, not as a setting.")
    attack = parse_attack_settings({**named, **settings})
    seed, torch_device = parse_value(seed, Seed, "seed"), find_device(device)
    drop_keys = parse_value(drop_keys, tuple[str, ...], "drop_keys")
    inputs = list_input_paths(source, critic, *plugin_paths)
    destination = None
    if out is not None:
        destination = check_destination(
            out, format, force=force, inputs=inputs, with_truth=True, settings=write_settings, source=source
        )
    given_critic = load_policy(critic) if isinstance(critic, str | Path) else critic
    dataset = drop_extra_keys(load(source, env=env, settings=read_settings), drop_keys)
    if destination:
        destination.check_savable(dataset, attack.per_transition)
    if evade_audit:
        from poisonkit.api.evasion import poison_undetected  # the audit is slow to import

        result = poison_undetected(dataset, attack, seed, torch_device, given_critic)
    else:
        result = poison_dataset(dataset, attack, seed, torch_device, given_critic)
    if unpoisoned_keys := find_unpoisoned_keys(dataset, result.truth):
        logger.warning(
            "Extra keys still hold the unpoisoned values, so a comparison with them reveals the attack. "
            "To omit them, pass --drop-keys %s (in Python, drop_keys)",
            ",".join(unpoisoned_keys),
        )
    if destination:
        destination.write_files(result.dataset, result.truth)
    return dataclasses.replace(result, summary=result.summary | {"unpoisoned_keys": unpoisoned_keys})
