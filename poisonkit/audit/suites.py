"""Which detectors an audit runs, and their settings. A suite file holds names and values, and loads no code."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, get_args

import msgspec

from poisonkit.audit.detector import Detector, ModelConfig
from poisonkit.audit.registry import DETECTORS, validate_detector
from poisonkit.audit.results import DetectorMode
from poisonkit.errors import PoisonkitError
from poisonkit.package_data import get_shipped_directory
from poisonkit.plugin_loader import load_plugin_file
from poisonkit.registry import get_config_type
from poisonkit.settings import Settings, parse_settings, read_toml, require_known

UNKNOWN_DETECTOR_HINT = "Load your own with --plugin FILE.py or --detector FILE.py:FUNCTION (plugins= or detectors=)."


class SuiteFile(Settings, frozen=True):
    facts: tuple[str, ...] = ()  # exact checks: they determine the verdict, but not the detection limit
    decide: tuple[str, ...] = ()  # their findings determine the verdict
    rank: tuple[str, ...] = ()  # only their scores are reported
    effort: ModelConfig = ModelConfig()
    settings: dict[str, dict[str, Any]] = msgspec.field(default_factory=dict)  # by detector


@dataclass(frozen=True)
class Suite:
    name: str
    detectors: Mapping[str, Detector]
    modes: Mapping[str, DetectorMode]  # by detector
    effort: ModelConfig
    configs: Mapping[str, Settings]  # by detector


def list_shipped_suites() -> dict[str, Path]:
    return {path.stem: path for path in sorted(get_shipped_directory("defenses").glob("*.toml"))}


def load_suite(
    name_or_path: str | Path, extra: Iterable[Detector | str] = (), settings: Mapping[str, Any] | None = None
) -> Suite:
    """`extra` adds functions, registered names or "FILE.py:FUNCTION"; each decides unless the suite lists it.

    `settings` has keys "DETECTOR.KEY" and "effort.KEY", and overrides the file.
    """
    file, extra_detectors = _read_suite_file(name_or_path), _resolve_detectors(extra)
    listed = [(name, mode) for mode in get_args(DetectorMode) for name in getattr(file, mode)]
    modes = dict(listed)
    if len(modes) < len(listed):
        raise PoisonkitError(f"The suite {name_or_path} lists a detector twice. List each once.")
    modes |= {name: "decide" for name in extra_detectors if name not in modes}
    if not modes:
        raise PoisonkitError(f"The suite {name_or_path} lists no detector. Name some under `decide`.")
    available = {**DETECTORS, **extra_detectors}
    for name in modes:
        require_known(name, available, "detector", UNKNOWN_DETECTOR_HINT)
    detectors = {name: available[name] for name in modes}

    tables = _merge_settings(file, settings or {}, modes)
    configs = {name: parse_settings(get_config_type(detectors[name]), tables[name], name) for name in detectors}
    effort = parse_settings(ModelConfig, tables["effort"], "effort")
    return Suite(Path(name_or_path).stem, detectors, modes, effort, configs)


def _merge_settings(file: SuiteFile, overrides: Mapping[str, Any], names: Iterable[str]) -> dict[str, dict[str, Any]]:
    """Return the unparsed settings of each detector in `names`, and of "effort"."""
    tables: dict[str, dict[str, Any]] = {name: {} for name in names} | {"effort": file.effort.to_dict()}
    entries = [(name, key, value) for name, table in file.settings.items() for key, value in table.items()]
    for dotted_key, value in overrides.items():
        name, _, key = dotted_key.partition(".")
        if not key:
            raise PoisonkitError(f"The audit setting {dotted_key!r} is invalid; expected DETECTOR.KEY or effort.KEY.")
        entries.append((name, key, value))
    for name, key, value in entries:
        if name not in tables:
            raise PoisonkitError(f"{name}.{key} is set, but the suite has no {name!r}. It has: {', '.join(tables)}.")
        tables[name][key] = value
    return tables


def _read_suite_file(name_or_path: str | Path) -> SuiteFile:
    shipped, path = list_shipped_suites(), Path(name_or_path)
    if isinstance(name_or_path, str) and not path.suffix and len(path.parts) <= 1:
        require_known(name_or_path, shipped, "suite")
        path = shipped[name_or_path]
    if not path.is_file():
        raise PoisonkitError(f"There is no suite file {path}. Give a TOML file, or one of: {', '.join(shipped)}.")
    return parse_settings(SuiteFile, read_toml(path), "suite")


def _resolve_detectors(specs: Iterable[Detector | str]) -> dict[str, Detector]:
    detectors: dict[str, Detector] = {}
    for spec in specs:
        if isinstance(spec, str) and ":" not in spec:
            require_known(spec, DETECTORS, "detector", UNKNOWN_DETECTOR_HINT)
            name, detector = spec, DETECTORS[spec]
        else:
            detector = _import_detector(spec) if isinstance(spec, str) else spec
            name = getattr(detector, "__name__", type(detector).__name__)
            validate_detector(name, detector)
        if name in detectors or DETECTORS.get(name, detector) is not detector:
            raise PoisonkitError(f"Two detectors have the name {name!r}. Rename one, or give it once.")
        detectors[name] = detector
    return detectors


def _import_detector(spec: str) -> Detector:
    path, _, function_name = spec.rpartition(":")
    if not Path(path).expanduser().is_file():
        raise PoisonkitError(f"Cannot find the detector {spec!r}. Give it as FILE.py:FUNCTION.")
    module = load_plugin_file(path)
    if not hasattr(module, function_name):
        raise PoisonkitError(f"{path} defines no {function_name!r}. Give the detector as FILE.py:FUNCTION.")
    return getattr(module, function_name)
