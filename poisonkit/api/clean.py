"""Write a repaired copy of a dataset."""

from collections.abc import Iterable, Mapping
from functools import cache
from pathlib import Path
from typing import Any

from poisonkit.api import audit as audit_api
from poisonkit.api.options import ColumnMapArgument, Source, extract_format_settings, list_input_paths
from poisonkit.audit.detector import Detector
from poisonkit.audit.results import Audit
from poisonkit.data.dataset import Dataset
from poisonkit.data.destination import check_destination
from poisonkit.data.sources.manifest import create_manifest
from poisonkit.data.sources.resolve import load, load_with_optional_map
from poisonkit.defences.base import DefenceContext, DefenceResult
from poisonkit.defences.changes import get_changes_path, is_own_changes
from poisonkit.defences.registry import DEFENCES, apply_defence
from poisonkit.defences.repair import RepairResult
from poisonkit.engine.backends.torch_settings import use_default_torch_settings
from poisonkit.engine.execution import find_device
from poisonkit.errors import PoisonkitError
from poisonkit.filesystem import check_not_input, check_output, write_outputs
from poisonkit.plugin_loader import PluginPaths, load_plugins
from poisonkit.progress import logger
from poisonkit.settings import Seed, parse_value


@use_default_torch_settings()
def clean(
    source: Source,
    *,
    defence: str = "clean",
    audit: Audit | None = None,
    suite: str | Path = "default",
    detectors: Iterable[Detector | str] = (),
    settings: Mapping[str, Any] | None = None,
    column_map: ColumnMapArgument = None,
    plugins: PluginPaths = (),
    reference: Source | None = None,
    env: str | None = None,
    seed: int = 0,
    device: str = "auto",
    out: str | Path | None = None,
    format: str | None = None,
    force: bool = False,
) -> DefenceResult:
    """Apply `defence` to a copy of `source`. The result has `dataset` and `summary`.

    The default applies the repair of each finding. Its result also has `kept` and `changes`, which `restore` takes, and
    it writes OUT.changes.npz. `audit` is a finished audit of the same data, which replaces a new one. `settings` has
    the defence's keys, "DETECTOR.KEY" and "format.KEY".
    """
    plugin_paths, detectors = load_plugins(plugins), audit_api.list_detectors(detectors)
    settings, read_settings, write_settings = extract_format_settings(settings, source, out, format, column_map)
    audit_settings = {key: settings.pop(key) for key in list(settings) if "." in key}
    config = DEFENCES.parse_config(defence, settings)
    if defence == "none":
        raise PoisonkitError("defence='none' changes nothing, so a copy called clean would mislead. Choose another.")
    has_audit_options = bool(suite != "default" or detectors or audit_settings or reference is not None)
    if audit and has_audit_options:
        raise PoisonkitError("suite, detectors, settings and reference configure a new audit. Give those or audit.")
    seed, torch_device = parse_value(seed, Seed, "seed"), find_device(device)
    inputs = list_input_paths(source, reference, suite, *plugin_paths, *audit_api.get_detector_files(detectors))
    destination = (
        None
        if out is None
        else check_destination(out, format, force=force, inputs=inputs, settings=write_settings, source=source)
    )
    changes_output = None
    if out is not None and defence == "clean":
        changes_output = check_output(get_changes_path(out), force=force, inputs=inputs, is_own_output=is_own_changes)
    dataset = load(source, env=env, settings=read_settings)
    reference_dataset = None if reference is None else load_with_optional_map(reference, column_map=column_map)
    if destination:
        destination.check_savable(dataset)
        check_not_input(destination.dataset_output.path, list_input_paths(reference_dataset))
    if audit and audit.report.content_hash != dataset.content_hash:
        raise PoisonkitError(f"That audit is not of {dataset.name}: their content hashes differ. Leave it out.")

    @cache
    def get_audit(data: Dataset) -> Audit:
        if audit and data is dataset:
            return audit
        return audit_api.audit(
            data,
            suite=suite,
            detectors=detectors,
            settings=audit_settings,
            reference=reference_dataset,
            env=env,
            seed=seed,
            device=device,
        )

    layout = dataset.layout
    whole_episodes = bool(
        destination and layout and layout.requires_whole_episodes and layout.format == destination.format
    )
    result = apply_defence(defence, dataset, DefenceContext(config, seed, torch_device, get_audit, whole_episodes))
    if has_audit_options and not get_audit.cache_info().currsize:
        logger.warning("The defence %s ran no audit, so the audit's options had no effect.", defence)
    if defence != "clean":  # which writes its own manifest
        result = _record_defence(result, dataset, {"defence": defence, "settings": config.to_dict(), "seed": seed})
    if destination and changes_output and isinstance(result, RepairResult):
        with write_outputs([changes_output]) as (temporary_path,):
            result.changes.save(temporary_path)
            destination.write_files(result.dataset)
    elif destination:
        destination.write_files(result.dataset)
    return result


def _record_defence(result: DefenceResult, source: Dataset, recipe: dict[str, Any]) -> DefenceResult:
    """Add the manifest, and restore the task of a dataset that the defence built from arrays."""
    details = recipe | {"rows": len(source), "rows_written": len(result.dataset), "details": dict(result.summary)}
    dataset = result.dataset if result.dataset.env == source.env else result.dataset.with_task_of(source)
    dataset = dataset.replace(name=f"{source.name}-clean", manifest=create_manifest("cleaned", source, details))
    return DefenceResult(dataset, {"source": source.name, "note": source.note, **details})
