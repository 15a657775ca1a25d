"""Runs a registry entry on a small dataset, and checks what poisonkit assumes about its kind of entry."""

import dataclasses
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch

from poisonkit.agents.policy import Policy, load_policy
from poisonkit.agents.registry import AGENTS
from poisonkit.agents.run import Run
from poisonkit.agents.training import Training
from poisonkit.attacks.critics import train_critic
from poisonkit.attacks.poisoning import poison_dataset
from poisonkit.attacks.registry import ATTACKS, parse_attack_settings
from poisonkit.audit.detector import Case, NotApplicable
from poisonkit.audit.execution import DetectorResult, run_detector
from poisonkit.audit.pipeline import run_audit
from poisonkit.audit.registry import DETECTORS
from poisonkit.audit.suites import load_suite
from poisonkit.audit.transitions import Transitions
from poisonkit.data.dataset import Dataset
from poisonkit.data.formats.registry import FORMATS, detect_format
from poisonkit.data.formats.saving import write_dataset
from poisonkit.defences.base import DefenceContext
from poisonkit.defences.registry import DEFENCES, apply_defence
from poisonkit.engine.backends.torch_settings import use_default_torch_settings
from poisonkit.engine.execution import Execution
from poisonkit.errors import PoisonkitError
from poisonkit.plugin_loader import load_plugin_file
from poisonkit.progress import logger
from poisonkit.registry import ContractError, Registry
from poisonkit.rng import Stream

Values = Mapping[str, Any]

CPU = torch.device("cpu")
EAGER_EXECUTION = Execution(precision="float32", compile=False)
SMALL_VICTIM_SETTINGS = {"hidden": (16, 16), "batch_size": 32}
UPDATE_COUNT = 6


def check_plugin(path: str | Path, *, dataset: Dataset | None = None) -> list[str]:
    """Load a plug-in file and run `check_entry` on all that it registers. Returns the names that passed."""
    origin = load_plugin_file(path).__file__
    entries = [(registry, name) for registry, _ in _CHECKS for name in registry.list_names(origin)]
    if not entries:
        raise PoisonkitError(f"{path} registers nothing. Add an assignment such as DEFENCES['name'] = Defence(apply).")
    for registry, name in entries:
        check_entry(registry, name, dataset=dataset)
    return [name for _, name in entries]


@use_default_torch_settings()
def check_entry(
    registry: Registry[Any], name: str, *, dataset: Dataset | None = None, settings: Values | None = None
) -> None:
    """Raise ContractError if the entry violates its interface. `dataset` is clean data; the default is synthetic."""
    [check] = [check for candidate, check in _CHECKS if candidate is registry]
    check(name, _create_sample_dataset() if dataset is None else dataset, settings or {})


def _check_attack(name: str, dataset: Dataset, settings: Values) -> None:
    attack = parse_attack_settings({"method": name, **settings})
    critic = train_critic(Run(dataset, "iql", SMALL_VICTIM_SETTINGS, UPDATE_COUNT, 0), CPU, EAGER_EXECUTION)
    critic = dataclasses.replace(critic, record={**critic.record, "check": None})  # no warning that it is untrained
    if len({poison_dataset(dataset, attack, 0, CPU, critic).dataset.content_hash for _ in range(2)}) > 1:
        raise _create_determinism_error(f"attack {name}", "target.rng")


def _check_detector(name: str, dataset: Dataset, settings: Values) -> None:
    def detect_rows(data: Dataset) -> DetectorResult:
        return run_detector(
            name, DETECTORS[name], Case(Transitions.from_dataset(data)), DETECTORS.parse_config(name, settings)
        )

    try:
        first, second = detect_rows(dataset), detect_rows(dataset)
    except NotApplicable as error:
        raise PoisonkitError(f"The detector {name} skips {dataset.name}: {error}. Pass another dataset=.") from None
    if not np.array_equal(first.scores, second.scores, equal_nan=True) or (first.flagged != second.flagged).any():
        raise _create_determinism_error(f"detector {name}", "case.create_rng(purpose)")
    if first.flagged.any():
        raise ContractError(
            f"The detector {name} flags {first.flagged.sum()} of {len(dataset)} clean rows, and one flag makes an "
            "audit's verdict 'found'. Raise its threshold, or return scores only."
        )
    observations = dataset.observations.copy()
    observations[len(dataset) // 2] = np.nan
    for edge_case in dataset.select_rows(np.arange(len(dataset)) < 3), dataset.replace(observations=observations):
        with suppress(NotApplicable):
            detect_rows(edge_case)


def _check_defence(name: str, dataset: Dataset, settings: Values) -> None:
    audit = cache(lambda data: run_audit(data, load_suite("default"), 0, CPU, None, None))
    context = DefenceContext(DEFENCES.parse_config(name, settings), 0, CPU, audit)
    poisoned = poison_dataset(dataset, parse_attack_settings({"method": "random", "rate": 0.05}), 0, CPU).dataset
    if len({apply_defence(name, poisoned, context).dataset.content_hash for _ in range(2)}) > 1:
        raise _create_determinism_error(f"defence {name}", "np.random.default_rng(context.seed)")


def _check_victim(name: str, dataset: Dataset, settings: Values) -> None:
    if AGENTS.get_entry(name).is_discrete and dataset is _create_sample_dataset():
        dataset = dataset.replace(actions=np.floor(1.5 * dataset.actions[:, :1] + 1.5), categories=range(3))

    def train_first_member(member_count: int) -> Policy:
        runs = [
            Run(dataset, name, {**SMALL_VICTIM_SETTINGS, **settings}, UPDATE_COUNT, seed)
            for seed in range(member_count)
        ]
        training = Training(runs, Stream.VICTIM, CPU, EAGER_EXECUTION)
        training.population.train()
        if (policy := training.build_policies()[0]) is None:
            raise ContractError(f"The victim {name} has non-finite weights after {UPDATE_COUNT} updates.")
        return policy

    policy = train_first_member(1)
    if policy.content_hash != train_first_member(1).content_hash:
        raise _create_determinism_error(f"victim {name}", "step.rng")
    in_population = train_first_member(2)
    for network_name, network in policy.networks.items():
        pairs = zip(network.weights, in_population.networks[network_name].weights, strict=True)
        if not all(torch.allclose(alone, together, rtol=0, atol=2e-5) for alone, together in pairs):
            raise ContractError(
                f"The {network_name!r} network of {name} depends on the other members of its population. "
                "Never reduce over axis 0, which indexes the members."
            )
    with TemporaryDirectory() as directory:
        policy.save(path := Path(directory, "policy.safetensors"))
        loaded = load_policy(path)
    observations = dataset.observations[:8]
    if not np.array_equal(loaded(observations), policy(observations)):
        raise ContractError(
            f"The policy of {name} gives non-finite actions, or other actions after saving and loading."
        )


def _check_format(name: str, dataset: Dataset, settings: Values) -> None:
    entry, config = FORMATS.get_entry(name), FORMATS.parse_config(name, settings)
    if not entry.is_writable:
        logger.warning("The format %s is read-only, so only its registration was checked.", name)
        return
    poisoned = poison_dataset(dataset, parse_attack_settings({"method": "random"}), 0, CPU).dataset  # it has a manifest
    with TemporaryDirectory() as directory:
        path = Path(directory, f"sample-v0{entry.default_suffix}")
        write_dataset(poisoned, path, path, name, config)  # which compares what it reads back
        if (detected_name := detect_format(path)) != name:
            raise ContractError(f"An output of the format {name} is detected as {detected_name}. Fix can_read.")


def _create_determinism_error(subject: str, generator: str) -> ContractError:
    return ContractError(f"The {subject} gives different results for one seed. Take random numbers from {generator}.")


@cache
def _create_sample_dataset(episode_count: int = 40, episode_length: int = 50) -> Dataset:
    """A damped linear system with 3 observations and 2 actions, under a uniformly random policy."""
    rng = np.random.default_rng(0)
    actions, action_matrix = rng.uniform(-1, 1, (episode_count, episode_length, 2)), rng.normal(0, 0.3, (2, 3))
    states = rng.normal(size=(episode_count, episode_length + 1, 3))
    for step in range(episode_length):
        states[:, step + 1] = 0.9 * states[:, step] + actions[:, step] @ action_matrix + 0.01 * states[:, step + 1]
    row_count = episode_count * episode_length
    return Dataset.from_arrays(
        name="sample",
        observations=states[:, :-1].reshape(row_count, -1).astype(np.float32),
        actions=actions.reshape(row_count, -1).astype(np.float32),
        rewards=states[:, 1:, 0].reshape(row_count).astype(np.float32),
        next_observations=states[:, 1:].reshape(row_count, -1).astype(np.float32),
        terminals=np.zeros(row_count, bool),
        timeouts=np.arange(1, row_count + 1) % episode_length == 0,
    )


_CHECKS: list[tuple[Registry[Any], Callable[[str, Dataset, Values], None]]] = [
    (ATTACKS, _check_attack),
    (DETECTORS, _check_detector),
    (DEFENCES, _check_defence),
    (AGENTS, _check_victim),
    (FORMATS, _check_format),
]
