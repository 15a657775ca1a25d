"""The file names of a study's cached variants, audits and defences: each is a digest of all its inputs."""

from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from poisonkit import __version__
from poisonkit.agents.run import hash_episode_ends, hash_json
from poisonkit.attacks.attack import AttackSettings
from poisonkit.attacks.critics import create_critic_run, describe_critic
from poisonkit.attacks.registry import ATTACK_REVISION, ATTACKS
from poisonkit.audit.suites import Suite
from poisonkit.code_hash import hash_code, hash_package_source, is_builtin
from poisonkit.data.dataset import Dataset
from poisonkit.defences.registry import DEFENCES
from poisonkit.sim.task_keys import describe_task
from poisonkit.sim.tasks import find_task
from poisonkit.study.grid import ConfiguredDefence

# The attacks whose output on states and actions is still that of release 0.1.0, while ATTACK_REVISION has this value.
RELEASE_0_1_METHODS = ("random", "pgd", "random-noise", "random-subset", "local-greedy", "global")
RELEASE_0_1_COMPATIBLE_REVISION = 2


class VariantKeys:
    """Code is digested once, so that a plug-in that keeps state has one key throughout a command."""

    def __init__(self, clean: Dataset, directory: Path) -> None:
        self._clean, self._directory = clean, directory
        self._attack_digests: dict[str, str] = {}
        self._detector_digests: dict[str, str] = {}
        self._defence_digests: dict[str, str] = {}

    def get_patch_path(self, attack: AttackSettings, seed: int) -> Path:
        released_path = self._get_release_0_1_patch_path(attack, seed)
        if released_path.exists() and self._is_unchanged_since_release_0_1(attack):
            return released_path
        return self._get_path("poisoned", [self._hash_attack(attack), seed], ".npz")

    def get_audit_path(self, poisoned: Dataset, suite: Suite) -> Path:
        return self._get_path(
            "audit", [poisoned.content_hash, hash_episode_ends(poisoned), self.hash_suite(suite)], ".json"
        )

    def get_defended_path(self, poisoned: Dataset, defence: ConfiguredDefence, suite: Suite) -> Path:
        """Any defence may audit with `suite`, or call the built-in defences."""
        if defence.method not in self._defence_digests:
            self._defence_digests[defence.method] = DEFENCES.compute_fingerprint(defence.method)
        code = self._defence_digests[defence.method], hash_package_source("defences/*.py")
        return self._get_path(
            "defended",
            [poisoned.content_hash, hash_episode_ends(poisoned), defence.to_dict(), code, self.hash_suite(suite)],
            ".hdf5",
        )

    def hash_suite(self, suite: Suite) -> str:
        for name, detector in suite.detectors.items():
            if name not in self._detector_digests:
                self._detector_digests[name] = hash_code(detector)
        detectors = {name: (self._detector_digests[name], suite.configs[name].to_dict()) for name in suite.detectors}
        return hash_json([suite.modes, suite.effort.to_dict(), detectors, hash_package_source("audit/**/*.py")])

    def _hash_attack(self, attack: AttackSettings) -> str:
        key, definition = hash_json(attack.to_dict()), ATTACKS[attack.method]
        if key not in self._attack_digests:
            critic = describe_critic(self._clean, attack) if definition.uses_critic else None
            code = ATTACKS.compute_fingerprint(attack.method)
            self._attack_digests[key] = hash_json([key, ATTACK_REVISION, code, critic])
        return self._attack_digests[key]

    def _get_path(self, kind: str, inputs: list[Any], suffix: str) -> Path:
        bounds = [bound.tolist() for bound in self._clean.action_bounds]
        source = [*self._source_key, describe_task(self._clean.task), bounds, __version__]
        return self._directory / f"{kind}-{hash_json([*source, *inputs])}{suffix}"

    @cached_property
    def _source_key(self) -> list[Any]:
        """The content hash omits timeouts, but attacks and audits depend on them."""
        return [self._clean.content_hash, hash_episode_ends(self._clean), self._clean.env]

    def _get_release_0_1_patch_path(self, attack: AttackSettings, seed: int) -> Path:
        # `reward_units` is a later setting, with no effect on the attacks that are unchanged.
        settings = {key: value for key, value in attack.to_dict().items() if key != "reward_units"}
        return self._directory / f"poisoned-{hash_json([*self._source_key, '0.1.0', settings, seed])}.npz"

    def _is_unchanged_since_release_0_1(self, attack: AttackSettings) -> bool:
        """That release keyed a variant on neither code, action bounds nor critic, and has faults in the other cases."""
        clean = self._clean
        critic = create_critic_run(clean, attack.critic_algo, attack.critic_settings, attack.critic_steps, seed=0)
        return (
            ATTACK_REVISION == RELEASE_0_1_COMPATIBLE_REVISION
            and attack.method in RELEASE_0_1_METHODS
            and is_builtin(ATTACKS[attack.method].propose)
            and "rewards" not in attack.fields
            and clean.observations.dtype == clean.next_observations.dtype
            and self._has_registered_task
            and not (
                ATTACKS[attack.method].uses_critic and (critic.optional_record_fields or attack.critic_algo == "riql")
            )
        )

    @cached_property
    def _has_registered_task(self) -> bool:
        task = self._clean.task
        if task is None or describe_task(task):
            return False
        registered = find_task(task.env)
        return np.array_equal(self._clean.action_bounds, (registered.action_low, registered.action_high))
