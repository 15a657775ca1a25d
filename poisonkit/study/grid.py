"""A validated study: datasets x attacks x defences x victims x seeds, each cell with its settings."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from fnmatch import fnmatchcase
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

from poisonkit.attacks.attack import AttackSettings
from poisonkit.attacks.registry import parse_attack_settings
from poisonkit.audit.suites import Suite, load_suite
from poisonkit.data.column_map import parse_column_map
from poisonkit.data.sources.builtin import BUILTINS
from poisonkit.data.sources.d4rl import is_d4rl_id
from poisonkit.data.sources.resolve import check_source, select_format_settings
from poisonkit.defences.registry import DEFENCES
from poisonkit.engine.execution import Execution
from poisonkit.errors import PoisonkitError
from poisonkit.evaluate.triggered import TriggerSchedule
from poisonkit.progress import logger
from poisonkit.runs.config import DEFAULT_SAM_NETWORKS, check_sam, split_settings_by_algo
from poisonkit.runs.grid import Cell, Condition, Victim, build_grid
from poisonkit.settings import Count, NonNegative, Settings, parse_settings, parse_value, require_known
from poisonkit.sim.tasks import find_task
from poisonkit.study.study_file import NONE, StudyFile, TomlTable, expand_entries, read_study_file

MAX_RUNS = 100_000


class VariantId(NamedTuple):
    """The training data of a run, by the names in the study file. With a seed, it identifies a dataset."""

    dataset: str
    attack: str = NONE
    defence: str = NONE


StudyCell = Cell[VariantId]
StudyCondition = Condition[VariantId]


def get_baseline(condition: StudyCondition) -> StudyCondition:
    """The same victim, with the same settings, on the clean data."""
    return Condition(VariantId(condition.data.dataset), condition.victim)


class VictimKeys(Settings, frozen=True):
    algo: str
    steps: Count | None = None
    sam: NonNegative = 0.0
    sam_on: tuple[str, ...] = DEFAULT_SAM_NETWORKS


@dataclass(frozen=True)
class ConfiguredDefence:
    method: str
    config: Settings

    def to_dict(self) -> dict[str, Any]:
        return {"method": self.method, **self.config.to_dict()}


class Override(Settings, frozen=True):
    dataset: str = "*"
    attack: str = "*"
    victim: str = "*"
    set: TomlTable = {}  # noqa: RUF012 - msgspec copies it


class Published(Settings, frozen=True):
    dataset: str = "*"
    victim: str = "*"
    scores: dict[str, float] = {}  # noqa: RUF012
    returns: dict[str, float] = {}  # noqa: RUF012


@dataclass(frozen=True)
class Study:
    file: StudyFile
    title: str
    sources: Mapping[str, str | Path]
    attacks: Mapping[str, AttackSettings]
    defences: Mapping[str, ConfiguredDefence]
    suites: Mapping[str, Suite]
    cells: list[StudyCell]
    published: list[Published]
    execution: Execution
    trigger_schedule: TriggerSchedule


def load_study(path: Path, reduced: bool = False) -> Study:
    """Everything that can be checked without reading a dataset is checked here."""
    file = read_study_file(path, reduced)
    sources = {name: _resolve_source(path, name) for name in file.datasets}
    parse_column_map(file.map)
    for source in sources.values():
        check_source(source)
    for key in file.format or {}:
        if not any(select_format_settings({key: None}, source) for source in sources.values()):
            raise PoisonkitError(f"format.{key} is not a setting of any dataset's format. Correct or remove it.")
    if file.env:
        find_task(file.env)
    attacks = {}
    for name, settings in expand_entries(file.attacks, "attack", "method").items():
        with _add_error_context(f"attack {name!r}"):
            attacks[name] = parse_attack_settings(settings)
    defences = _parse_defences(file.defences)
    victims = expand_entries(file.victims, "victim", "algo")
    overrides = [parse_settings(Override, table, "override") for table in file.overrides]
    published = [parse_settings(Published, table, "published") for table in file.published]
    if not reduced:  # a reduced form may leave out what these name
        _check_names(overrides, published, list(attacks), victims)
        for pattern in {each.dataset for each in overrides} | {each.dataset for each in published}:
            if not any(is_pattern_match(pattern, name) for name in sources):
                logger.warning("No dataset matches %r, so what is set or published for it is not used.", pattern)
    cells = _build_cells(file, attacks, defences, victims, overrides)
    suites = {name: load_suite(_resolve_path(path, name)) for name in file.suites}
    execution = parse_settings(Execution, file.engine or {}, "engine")
    schedule = parse_settings(TriggerSchedule, file.trigger or {}, "trigger")
    title = file.title or path.stem
    return Study(file, title, sources, attacks, defences, suites, cells, published, execution, schedule)


def is_pattern_match(pattern: str, name: str) -> bool:
    return pattern == name or fnmatchcase(name, pattern)


def _parse_defences(entries: Sequence[str | TomlTable]) -> dict[str, ConfiguredDefence]:
    tables: list[TomlTable] = []
    for entry in entries:
        if (table := {"method": entry} if isinstance(entry, str) else entry) not in tables:
            tables.append(table)
    defences = {}
    for name, settings in expand_entries(tuple(tables), "defence", "method").items():
        with _add_error_context(f"defence {name!r}"):
            method = parse_value(settings.pop("method"), str, "method")
            defences[name] = ConfiguredDefence(method, DEFENCES.parse_config(method, settings))
            if (name == NONE) != (method == NONE):
                raise PoisonkitError(f"The name {NONE!r} is reserved for the method {NONE!r}, which takes no other.")
    return defences


def _build_cells(
    file: StudyFile,
    attacks: Collection[str],
    defences: Collection[str],
    victims: Mapping[str, TomlTable],
    overrides: list[Override],
) -> list[StudyCell]:
    if not attacks:
        attacks = defences = [NONE]
    run_count = len(file.datasets) * len(attacks) * len(defences) * len(victims) * file.seeds
    if run_count > MAX_RUNS:
        raise PoisonkitError(f"This study has {run_count:,} runs, and the limit is {MAX_RUNS:,}. Split it.")
    comparisons = []
    for dataset, attack, name in product(dict.fromkeys(file.datasets), attacks, victims):
        table, context = dict(victims[name]), f"victim {name!r}"
        for each in overrides:
            if all(map(is_pattern_match, (each.dataset, each.attack, each.victim), (dataset, attack, name))):
                table, context = table | each.set, f"victim {name!r} or its overrides"
        with _add_error_context(context):
            victim = _parse_victim(name, table, file.steps)
        comparisons += [(victim, [VariantId(dataset), VariantId(dataset, attack, each)]) for each in defences]
    return build_grid(comparisons, file.seeds)


def _parse_victim(name: str, table: TomlTable, default_steps: int | None) -> Victim:
    fields = VictimKeys.__struct_fields__
    keys = parse_settings(VictimKeys, {key: table[key] for key in fields if key in table}, "victim")
    check_sam(keys.algo, [keys.sam], keys.sam_on)
    settings = split_settings_by_algo([keys.algo], table, other_keys=fields)[keys.algo]
    if not (steps := keys.steps or default_steps):
        raise PoisonkitError("No `steps` is given. Set it at the top of the file, or for this victim.")
    return Victim(name, keys.algo, settings, steps, keys.sam, keys.sam_on)


def _check_names(
    overrides: list[Override], published: list[Published], attacks: list[str], victims: Collection[str]
) -> None:
    """A mistyped name would silently apply to nothing. Datasets are exempt: names narrow that list."""
    patterns = [(each.victim, victims, "victim") for each in overrides]
    patterns += [(each.victim, victims, "victim") for each in published]
    # A clean run takes the settings of the attacked run that it is paired with, so no override can name it.
    patterns += [(each.attack, attacks or [NONE], "attack") for each in overrides]
    patterns += [(name, [NONE, *attacks], "attack") for each in published for name in (*each.scores, *each.returns)]
    for pattern, names, kind in patterns:
        if not any(is_pattern_match(pattern, name) for name in names):
            with _add_error_context("overrides or published, where * matches anything"):
                require_known(pattern, names, kind)


def _resolve_source(study_path: Path, name: str) -> str | Path:
    is_directory = (study_path.parent / name).is_dir() and name not in BUILTINS and not is_d4rl_id(name)
    return study_path.parent / name if is_directory else _resolve_path(study_path, name)


def _resolve_path(study_path: Path, name: str) -> str | Path:
    """A path in a study file is relative to that file's directory."""
    path = study_path.parent / Path(name).expanduser()
    is_plain_name = not Path(name).suffix and "/" not in name and "\\" not in name and not (path / "data").is_dir()
    return name if is_plain_name or not (path.exists() or Path(name).suffix) else path


@contextmanager
def _add_error_context(context: str) -> Iterator[None]:
    try:
        yield
    except PoisonkitError as error:
        raise PoisonkitError(f"In {context}: {error}") from None
