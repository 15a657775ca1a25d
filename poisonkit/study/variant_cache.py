"""A study's poisoned datasets, audits and defended datasets. Each is stored under its inputs' digest."""

from collections.abc import Callable
from functools import cached_property, partial
from pathlib import Path
from typing import Any
from weakref import WeakValueDictionary

import msgspec
import torch

from poisonkit.agents.run import hash_episode_ends
from poisonkit.attacks.attack import AttackSettings
from poisonkit.attacks.poisoning import poison_dataset
from poisonkit.audit.metrics import compute_detection_metrics
from poisonkit.audit.pipeline import run_audit
from poisonkit.audit.results import Audit
from poisonkit.audit.suites import Suite, load_suite
from poisonkit.data.dataset import Dataset
from poisonkit.data.formats.saving import save
from poisonkit.data.patch import Patch
from poisonkit.data.sources.resolve import load, load_with_optional_map, select_format_settings
from poisonkit.defences.base import DefenceContext, DefenceRefusedError
from poisonkit.defences.registry import apply_defence
from poisonkit.errors import NoChangeError
from poisonkit.progress import logger
from poisonkit.runs.json_files import read_json, write_json
from poisonkit.study.grid import ConfiguredDefence
from poisonkit.study.study_file import StudyFile
from poisonkit.study.variant_keys import VariantKeys

# Of every audit and defence: equal data is then processed once, and the clean data's audit is every attack's control.
DEFENDER_SEED = 0
DEFENCE_SUITE = "default"


class VariantCache:
    """Of one source. A poisoned dataset is stored as a patch, and stays in memory only while it is referenced."""

    def __init__(self, source: str | Path, file: StudyFile, directory: Path, device: torch.device) -> None:
        self._source, self._file, self._directory, self._device = source, file, directory, device
        self._loaded: WeakValueDictionary[Path, Dataset] = WeakValueDictionary()
        self._clean_audits: dict[str, Audit] = {}
        self._latest_audits: dict[tuple[str, str], Audit] = {}

    @cached_property
    def clean(self) -> Dataset:
        settings = select_format_settings(self._file.format or {}, self._source)
        dataset = load_with_optional_map(self._source, column_map=self._file.map, env=self._file.env, settings=settings)
        dataset.require_finite()
        if dataset.task is None:  # so that a variant's outlying action does not rescale its policy
            dataset = dataset.replace(declared_bounds=dataset.action_bounds)
        return dataset.with_task_of(dataset)  # as `train` does: it applies the task's time limit

    def has_patch(self, attack: AttackSettings, seed: int) -> bool:
        return self._keys.get_patch_path(attack, seed).exists()

    def has_audit(self, poisoned: Dataset, suite: Suite) -> bool:
        return self._keys.get_audit_path(poisoned, suite).exists()

    def has_defended(self, poisoned: Dataset, defence: ConfiguredDefence) -> bool:
        """Whether the defence's dataset, or its refusal, is stored."""
        return any(path.exists() for path in self._get_defended_paths(poisoned, defence))

    def get_poisoned(self, attack: AttackSettings, seed: int) -> Dataset:
        path = self._keys.get_patch_path(attack, seed)
        if not path.exists():
            dataset, summary = self._run_attack(attack, seed)
            write_json(path.with_suffix(".json"), {"summary": summary, "manifest": dataset.manifest})
            Patch.from_datasets(self.clean, dataset).save(path)

        def apply_patch() -> Dataset:
            manifest, name = read_json(path.with_suffix(".json"))["manifest"], f"{self.clean.name}-{attack.method}"
            return Patch.load(path).apply(self.clean).replace(manifest=manifest, name=name)

        return self._load_once(path, apply_patch)

    def get_graded_audit(self, attack: AttackSettings, seed: int, suite: Suite) -> dict[str, Any]:
        """The fields of `VariantAudit` that depend on the data. Scores are graded against the patch's rows."""
        poisoned = self.get_poisoned(attack, seed)
        path = self._keys.get_audit_path(poisoned, suite)
        if not path.exists():
            if (key := self._keys.hash_suite(suite)) not in self._clean_audits:
                self._clean_audits[key] = self._run_audit(self.clean, suite)
            audit, control = self._run_audit(poisoned, suite), self._clean_audits[key]
            changed_mask = Patch.load(self._keys.get_patch_path(attack, seed)).mask_changed_rows(len(poisoned))
            grades = msgspec.to_builtins(compute_detection_metrics(audit, changed_mask, control))
            write_json(path, {"verdict": audit.verdict, "clean_verdict": control.verdict, "grades": grades})
        return read_json(path) | {"data_hash": poisoned.content_hash}

    def run_defence(self, poisoned: Dataset, defence: ConfiguredDefence) -> str | None:
        """Store the defended dataset unless it exists. Returns the reason if the defence refuses."""
        path, refusal_path = self._get_defended_paths(poisoned, defence)
        if not self.has_defended(poisoned, defence):
            logger.info("Applying the defence %s to %s.", defence.method, poisoned.name)
            audit = partial(self._run_audit, suite=self._defence_suite)
            context = DefenceContext(defence.config, DEFENDER_SEED, self._device, audit)
            try:
                save(apply_defence(defence.method, poisoned, context).dataset, path)
            except DefenceRefusedError as error:
                write_json(refusal_path, {"reason": str(error)})
        return None if path.exists() else read_json(refusal_path)["reason"]

    def load_defended(self, poisoned: Dataset, defence: ConfiguredDefence) -> Dataset:
        """After `run_defence`. The file's own task record may be older than the source's."""
        path, name = self._get_defended_paths(poisoned, defence)[0], f"{poisoned.name}-{defence.method}"
        return self._load_once(path, lambda: load(path).with_task_of(self.clean).replace(name=name))

    def clear_audits(self) -> None:
        """From memory."""
        self._clean_audits, self._latest_audits = {}, {}

    def _run_audit(self, dataset: Dataset, suite: Suite) -> Audit:
        """Memoised for the latest dataset, so that its detection metrics and its defences share one audit."""
        key = dataset.content_hash + hash_episode_ends(dataset), self._keys.hash_suite(suite)
        self._latest_audits = {old: audit for old, audit in self._latest_audits.items() if old[0] == key[0]}
        if key not in self._latest_audits:
            logger.info("Auditing %s with the %s suite.", dataset.name, suite.name)
            self._latest_audits[key] = run_audit(dataset, suite, DEFENDER_SEED, self._device, None, None)
        return self._latest_audits[key]

    def _run_attack(self, attack: AttackSettings, seed: int) -> tuple[Dataset, dict[str, Any] | None]:
        """The poisoned dataset and its summary. A sweep may include a rate or a budget that changes nothing."""
        size = f"rate {attack.rate:g}, " + ("" if attack.budget is None else f"budget {attack.budget:g}, ")
        logger.info("Poisoning %s with %s, %sseed %d.", self.clean.name, attack.method, size, seed)
        try:
            result = poison_dataset(self.clean, attack, seed, self._device)
        except NoChangeError:
            return self.clean, None
        return result.dataset, result.summary

    def _load_once(self, path: Path, load_dataset: Callable[[], Dataset]) -> Dataset:
        dataset = self._loaded[path] = self._loaded.get(path) or load_dataset()
        return dataset

    @cached_property
    def _keys(self) -> VariantKeys:
        return VariantKeys(self.clean, self._directory)

    @cached_property
    def _defence_suite(self) -> Suite:
        return load_suite(DEFENCE_SUITE)

    def _get_defended_paths(self, poisoned: Dataset, defence: ConfiguredDefence) -> tuple[Path, Path]:
        """Of the dataset, and of the refusal that is stored in its absence."""
        path = self._keys.get_defended_path(poisoned, defence, self._defence_suite)
        return path, path.with_suffix(".refused.json")
