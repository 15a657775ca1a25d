"""The attacker's critic: training one, and finding the one that fits a dataset."""

import dataclasses
import hashlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch

from poisonkit import __version__
from poisonkit.agents.policy import Policy, load_policy
from poisonkit.agents.registry import AGENTS
from poisonkit.agents.run import Run, hash_json
from poisonkit.agents.training import Training
from poisonkit.attacks.attack import AttackSettings
from poisonkit.attacks.critic_check import check_critic
from poisonkit.attacks.critic_match import compute_data_statistics
from poisonkit.code_hash import hash_package_source
from poisonkit.data.dataset import Dataset
from poisonkit.data.sources.builtin import BUILTINS
from poisonkit.data.sources.cache import load_cached
from poisonkit.engine.execution import Execution
from poisonkit.errors import PoisonkitError
from poisonkit.package_data import get_shipped_directory
from poisonkit.progress import logger, track_progress
from poisonkit.rng import Stream

MAX_CRITIC_STEPS = 100_000


def get_default_critic_steps(dataset: Dataset) -> int:
    """About 25 passes over the data, but enough for values to spread over a few hundred steps of an episode."""
    return int(np.clip(round(len(dataset) / 10, -3), 20_000, MAX_CRITIC_STEPS))


def create_critic_run(dataset: Dataset, algo: str, settings: Mapping[str, Any], steps: int | None, seed: int) -> Run:
    return Run(dataset, algo, settings, steps or get_default_critic_steps(dataset), seed)


def validate_critic_settings(algo: str, settings: Mapping[str, Any]) -> None:
    if not AGENTS.get_entry(algo).has_q_function:
        raise PoisonkitError(f"{algo} learns no Q(s, a), so it cannot be a critic. Use iql.")
    AGENTS.parse_config(algo, settings)


def train_critic(run: Run, device: torch.device, execution: Execution) -> Policy:
    training = Training([run], Stream.CRITIC, device, execution)
    with track_progress(f"Training a critic on {run.dataset.name}", run.steps) as advance:
        training.population.train_with_overflow_fallback(advance)
    [critic] = training.build_policies()
    if critic is None:
        raise PoisonkitError(f"The {run.algo} critic diverged. Try another algorithm, or a lower reward_scale.")
    check = check_critic(critic.to(device), run.dataset)
    return dataclasses.replace(critic, record={**critic.record, **compute_data_statistics(run.dataset), "check": check})


def find_critic(dataset: Dataset, attack: AttackSettings, device: torch.device, seed: int = 0) -> Policy:
    """The shipped critic of a built-in dataset, else one trained on this very content and cached."""
    if not seed and (shipped_path := _find_shipped_critic(dataset, attack)):
        return load_policy(shipped_path)
    run = _make_default_run(dataset, attack, seed)

    def write_critic(path: Path) -> None:
        logger.info("%s has no critic yet: training one for %s steps, once.", dataset.name, f"{run.steps:,}")
        train_critic(run, device, Execution()).save(path)

    key = hash_json([_describe_training(run), device.type])
    return load_cached(f"critics/{key}.safetensors", write_critic, load_policy)


def describe_critic(dataset: Dataset, attack: AttackSettings) -> dict[str, Any]:
    """Return all that decides the result of `find_critic` but for rounding, as a JSON-compatible cache key."""
    if shipped_path := _find_shipped_critic(dataset, attack):
        return {"file": hashlib.sha256(shipped_path.read_bytes()).hexdigest()}
    return _describe_training(_make_default_run(dataset, attack, seed=0))


def _describe_training(run: Run) -> dict[str, Any]:
    return {
        **run.record,
        "episode_ends": hash_json(run.dataset.episodes.last_rows.tolist()),  # they decide the critic's `check`
        "code": hash_package_source("agents/**/*.py", "engine/**/*.py", "attacks/critic*.py"),
        "version": __version__,
    }


def _find_shipped_critic(dataset: Dataset, attack: AttackSettings) -> Path | None:
    recipe = attack.critic_algo, attack.critic_settings, attack.critic_steps
    if recipe == ("iql", {}, None) and dataset.kind == "builtin" and dataset.name in BUILTINS:
        return get_shipped_directory("trained_critics") / f"{dataset.name}.safetensors"
    return None


def _make_default_run(dataset: Dataset, attack: AttackSettings, seed: int) -> Run:
    return create_critic_run(dataset, attack.critic_algo, attack.critic_settings, attack.critic_steps, seed)
