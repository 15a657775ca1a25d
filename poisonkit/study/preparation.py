"""Makes the datasets and audits that a study's cells need, or estimates the work that is left."""

import functools
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from weakref import WeakValueDictionary

import msgspec
import torch

from poisonkit.agents.registry import list_variants
from poisonkit.agents.run import hash_episode_ends
from poisonkit.attacks.registry import require_applicable
from poisonkit.data.dataset import Dataset
from poisonkit.data.sources.resolve import check_source
from poisonkit.data.task_fit import check_task_fit
from poisonkit.data.trigger import find_trigger
from poisonkit.errors import PoisonkitError
from poisonkit.progress import logger
from poisonkit.runs.holdout import choose_holdout, split_variants
from poisonkit.runs.jobs import Job
from poisonkit.runs.pipeline import create_jobs
from poisonkit.runs.store import Store
from poisonkit.study.cost import ASSUMED_ROW_COUNT, estimate_audit_cost, estimate_seconds
from poisonkit.study.grid import Study, StudyCell, StudyCondition, VariantId
from poisonkit.study.prepared import PreparedStudy
from poisonkit.study.study_file import NONE
from poisonkit.study.summary import StudyEstimate, VariantAudit
from poisonkit.study.variant_cache import DEFENCE_SUITE, VariantCache

AuditKey = tuple[VariantId, int, str]  # data, seed, suite


class StudyPreparer:
    """It visits one poisoned dataset at a time, so that only that one is in memory."""

    def __init__(self, study: Study, directory: Path, device: torch.device) -> None:
        self._study, self._directory, self._device = study, directory, device
        self._data_directory = directory / "data"
        self._caches = {
            name: VariantCache(source, study.file, self._data_directory, device)
            for name, source in study.sources.items()
        }
        self._file_names = {name for name, source in study.sources.items() if check_source(source) == "path"}
        self._get_holdout = functools.cache(lambda name: choose_holdout(self._caches[name].clean, study.file.holdout))
        self._splits: WeakValueDictionary[tuple[str, ...], Dataset] = WeakValueDictionary()
        self._cells: dict[tuple[VariantId, int], list[StudyCell]] = defaultdict(list)  # by undefended data and seed
        for cell in study.cells:
            self._cells[cell.condition.data._replace(defence=NONE), cell.seed].append(cell)

    def check_datasets(self, files_only: bool = False) -> None:
        """Read the datasets, to refuse a bad one before any work. `files_only` starts no simulation or download."""
        for name in self._study.sources:
            if not files_only or name in self._file_names:
                clean = self._caches[name].clean
                if clean.task is None:
                    logger.warning("No return is measured on %s: %s", name, clean.task_error)
                check_task_fit(clean)
                for attack in self._study.attacks.values():
                    require_applicable(attack, clean)
                conditions = (cell.condition for cell in self._study.cells)
                for victim in dict.fromkeys(each.victim for each in conditions if each.data.dataset == name):
                    _ = victim.create_run(clean, 0).agent  # which raises if the victim or a setting does not apply

    def prepare_jobs(self) -> PreparedStudy:
        """Run the attacks, audits and defences whose results are not cached."""
        self._data_directory.mkdir(exist_ok=True)
        prepared = PreparedStudy(
            {name: each.clean for name, each in self._caches.items()},
            {name: self._get_holdout(name) for name in self._caches},
        )
        for name, cache in self._caches.items():
            for (data, seed), cells in self._cells.items():
                if data.dataset == name:
                    undefended = self._load_dataset(data, seed)  # kept in memory, so that its patch is applied once
                    if trigger := find_trigger(undefended):
                        prepared.triggers |= dict.fromkeys(cells, trigger)
                    prepared.audits += self._run_audits(data, seed)
                    refusals = self._find_refusals(cells)
                    for refused, reason in refusals.items():
                        prepared.refusals.setdefault(refused, []).append(reason)
                    prepared.jobs |= self._create_jobs([cell for cell in cells if cell.condition.data not in refusals])
            cache.clear_audits()
        prepared.jobs = {cell: prepared.jobs[cell] for cell in self._study.cells if cell in prepared.jobs}
        return prepared

    def estimate_work(self) -> StudyEstimate:
        """Without running any attack, audit or defence, or training any victim."""
        unfinished: list[StudyCell] = []
        audits: set[AuditKey] = set()
        for (data, seed), cells in self._cells.items():
            _in_memory = self._is_cached(data, seed) and self._load_dataset(data, seed)
            unfinished += self._list_unfinished_cells(cells)
            audits.update(self._list_missing_audits(data, seed, cells))
        updates = sum(self._estimate_update_count(cell.condition) for cell in unfinished)
        updates += sum(estimate_audit_cost(self._estimate_row_count(data.dataset)) for data, *_ in audits)
        episodes = len(unfinished) * self._study.file.episodes
        return StudyEstimate(
            title=self._study.title,
            out=str(self._directory),
            runs=len(self._study.cells),
            runs_left=len(unfinished),
            audits_left=len(audits),
            seconds=estimate_seconds(self._device, self._study.execution, updates, episodes),
            device=str(self._device),
        )

    def _load_dataset(self, data: VariantId, seed: int) -> Dataset:
        cache = self._caches[data.dataset]
        if data.attack == NONE:
            return cache.clean
        poisoned = cache.get_poisoned(self._study.attacks[data.attack], seed)
        return poisoned if data.defence == NONE else cache.load_defended(poisoned, self._study.defences[data.defence])

    def _load_training_rows(self, data: VariantId, seed: int) -> Dataset:
        if (holdout := self._get_holdout(data.dataset)) is None:
            return self._load_dataset(data, seed)
        lineage = dict.fromkeys([VariantId(data.dataset), data._replace(defence=NONE), data])
        datasets = [self._load_dataset(each, seed) for each in lineage]
        key = (*data, datasets[-1].content_hash, hash_episode_ends(datasets[-1]))
        # Runs that get one object share its rows on the device.
        split = self._splits[key] = self._splits.get(key) or split_variants(datasets, holdout)[-1]
        return split

    def _create_jobs(self, cells: list[StudyCell]) -> dict[StudyCell, Job]:
        return create_jobs(cells, self._load_training_rows, self._study.execution)

    def _run_audits(self, data: VariantId, seed: int) -> Iterator[VariantAudit]:
        for name, suite in self._study.suites.items() if data.attack != NONE else ():
            stored = self._caches[data.dataset].get_graded_audit(self._study.attacks[data.attack], seed, suite)
            labels = {"dataset": data.dataset, "attack": data.attack, "seed": seed, "suite": name}
            yield msgspec.convert(labels | stored, VariantAudit)

    def _find_refusals(self, cells: list[StudyCell]) -> dict[VariantId, str]:
        """Run the defences. Return the reason for each variant that gets no run."""
        refusals = {}
        for data, seed in dict.fromkeys((cell.condition.data, cell.seed) for cell in cells):
            if data.defence != NONE:
                poisoned, defence = self._load_undefended(data, seed), self._study.defences[data.defence]
                if (reason := self._caches[data.dataset].run_defence(poisoned, defence)) is not None:
                    refusals[data] = reason
            elif data.attack != NONE:
                try:
                    self._load_dataset(data, seed).require_finite()
                except PoisonkitError:  # as after a `non_finite` fault
                    refusals[data] = "It has NaN, Inf or an invalid action, which no victim can train on."
        return refusals

    def _load_undefended(self, data: VariantId, seed: int) -> Dataset:
        return self._load_dataset(data._replace(defence=NONE), seed)

    def _is_cached(self, data: VariantId, seed: int) -> bool:
        if not self._data_directory.is_dir():
            return False
        if data.attack == NONE:
            return True
        cache, study = self._caches[data.dataset], self._study
        return cache.has_patch(study.attacks[data.attack], seed) and (
            data.defence == NONE or cache.has_defended(self._load_undefended(data, seed), study.defences[data.defence])
        )

    def _list_unfinished_cells(self, cells: list[StudyCell]) -> list[StudyCell]:
        store = Store(self._directory)
        cached = [cell for cell in cells if self._is_cached(cell.condition.data, cell.seed)]
        refusals = self._find_refusals(cached)  # only reads the cache
        jobs = self._create_jobs([cell for cell in cached if cell.condition.data not in refusals])
        finished = {cell for cell in cached if cell not in jobs or store.is_finished(jobs[cell].name)}
        return [cell for cell in cells if cell not in finished]

    def _list_missing_audits(self, data: VariantId, seed: int, cells: list[StudyCell]) -> Iterator[AuditKey]:
        """With repeats. Each graded audit needs one of the clean data, and each defence may need one."""
        if data.attack == NONE:
            return
        cache = self._caches[data.dataset]
        for name, suite in self._study.suites.items():
            if not (self._is_cached(data, seed) and cache.has_audit(self._load_dataset(data, seed), suite)):
                yield from ((data, seed, name), (VariantId(data.dataset), 0, name))
        variants = {cell.condition.data for cell in cells}
        if any(each.defence != NONE and not self._is_cached(each, seed) for each in variants):
            yield data, seed, DEFENCE_SUITE

    def _estimate_row_count(self, dataset_name: str) -> int:
        return len(self._caches[dataset_name].clean) if dataset_name in self._file_names else ASSUMED_ROW_COUNT

    def _estimate_update_count(self, condition: StudyCondition) -> float:
        """In IQL updates."""
        name, victim = condition.data.dataset, condition.victim
        is_discrete = bool(self._caches[name].clean.categories) if name in self._file_names else None
        return victim.steps * list_variants(victim.algo, is_discrete)[0].cost
