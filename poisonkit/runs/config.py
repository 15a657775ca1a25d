"""Checks a request for victims before any data is read, and chooses the defaults that suit the device."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from poisonkit.agents.registry import AGENTS, list_variants
from poisonkit.errors import PoisonkitError
from poisonkit.settings import Settings, parse_settings, require_known

DEFAULT_SEEDS = {"cpu": 3, "cuda": 5}
DEFAULT_IQL_STEPS = {"cpu": 12_000, "cuda": 300_000}
DEFAULT_EPISODES = 10
DEFAULT_SAM_NETWORKS = ("v",)


def get_default_steps(algo: str, device: torch.device, is_discrete: bool | None = None) -> int:
    """Fewer than IQL's for an algorithm whose updates cost more."""
    cost = list_variants(algo, is_discrete)[0].cost
    return max(1_000, int(round(DEFAULT_IQL_STEPS[device.type] / max(1, cost), -3)))


def split_settings_by_algo(
    algos: Sequence[str], settings: Mapping[str, Any], other_keys: Sequence[str] = (), is_discrete: bool | None = None
) -> dict[str, dict[str, Any]]:
    """Each setting goes to the algorithms that have it, and one of them must.

    If `is_discrete` is None, the defaults that depend on it are left out.
    """
    configs = {algo: [each.config_type for each in list_variants(algo, is_discrete)] for algo in algos}
    known = dict.fromkeys(key for group in configs.values() for config in group for key in config.__struct_fields__)
    for key in settings:
        require_known(key, [*other_keys, *known], f"{'discrete ' * bool(is_discrete)}{' or '.join(algos)} setting")
    return {algo: _parse_shared_settings(algo, configs[algo], settings) for algo in algos}


def _parse_shared_settings(algo: str, configs: Sequence[type[Settings]], settings: Mapping[str, Any]) -> dict[str, Any]:
    tables = [
        parse_settings(config, {k: v for k, v in settings.items() if k in config.__struct_fields__}, algo).to_dict()
        for config in configs
    ]
    items = [item for table in tables for item in table.items()]
    return {key: value for key, value in items if key in settings or items.count((key, value)) == len(tables)}


def split_rhos_by_algo(algos: Sequence[str], rhos: Sequence[float]) -> dict[str, Sequence[float]]:
    """If some of `algos` support SAM and `rhos` includes 0, the others train at rho 0 only."""
    sam_algos = [algo for algo in algos if AGENTS.get_entry(algo).sam_networks]
    return {algo: (0.0,) if sam_algos and algo not in sam_algos and 0 in rhos else rhos for algo in algos}


def check_sam(algo: str, rhos: Sequence[float], networks: Sequence[str]) -> None:
    supported = AGENTS.get_entry(algo).sam_networks
    if any(rhos) and not supported:
        names = " and ".join(name for name, agent in AGENTS.items() if agent.sam_networks)
        raise PoisonkitError(f"SAM works with {names}, not {algo}. Train {algo} without it.")
    if any(rhos) and not networks:
        raise PoisonkitError(f"SAM needs a network to work on. Choose from: {', '.join(supported)}.")
    is_unused_default = not any(rhos) and tuple(networks) == DEFAULT_SAM_NETWORKS  # a plug-in may lack that network
    for name in networks if supported and not is_unused_default else ():
        require_known(name, supported, "network for SAM")
