"""Look for defects and poison in a dataset."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import msgspec

from poisonkit.api.options import ColumnMapArgument, Source, extract_format_settings, list_input_paths
from poisonkit.audit.detector import Detector
from poisonkit.audit.metrics import compute_detection_metrics
from poisonkit.audit.pipeline import run_audit
from poisonkit.audit.results import Audit, TruthSummary
from poisonkit.audit.suites import load_suite
from poisonkit.data.dataset import Dataset
from poisonkit.data.formats.npz import write_archive
from poisonkit.data.ground_truth import GroundTruth
from poisonkit.data.own_output import is_own_page, is_own_scores
from poisonkit.data.sources.resolve import check_source, load, load_with_optional_map
from poisonkit.engine.backends.torch_settings import use_default_torch_settings
from poisonkit.engine.execution import find_device
from poisonkit.errors import PoisonkitError
from poisonkit.filesystem import CheckedOutput, check_not_input, check_output, write_outputs
from poisonkit.plugin_loader import PluginPaths, load_plugins
from poisonkit.report.audit import build_next_command
from poisonkit.settings import Seed, parse_value


@use_default_torch_settings()
def audit(
    source: Source,
    *,
    suite: str | Path = "default",
    detectors: Iterable[Detector | str] = (),
    settings: Mapping[str, Any] | None = None,
    column_map: ColumnMapArgument = None,
    plugins: PluginPaths = (),
    reference: Source | None = None,
    truth: GroundTruth | str | Path | None = None,
    env: str | None = None,
    seed: int = 0,
    device: str = "auto",
    html: str | Path | None = None,
    scores: str | Path | None = None,
    force: bool = False,
) -> Audit:
    """Audit `source`. The result has `verdict`, `scores`, `flagged` and `summary`, which lists the findings.

    `detectors` adds functions, registered names or "FILE.py:FUNCTION". `settings` has keys "DETECTOR.KEY",
    "effort.KEY" and "format.KEY". Only a task given as `env` is simulated, never one that the data names.
    `truth` does not affect the verdict: it adds `summary["truth"]`, at the cost of a second audit.
    """
    plugin_paths, detectors = load_plugins(plugins), list_detectors(detectors)
    suite_settings, read_settings, _ = extract_format_settings(settings, source, column_map=column_map)
    loaded_suite = load_suite(suite, detectors, suite_settings)
    seed, torch_device = parse_value(seed, Seed, "seed"), find_device(device)
    inputs = list_input_paths(source, reference, truth, suite, *plugin_paths, *get_detector_files(detectors))
    outputs = _check_outputs(html, scores, force, inputs)
    if reference is not None:
        check_source(reference)
    ground_truth = GroundTruth.load(truth) if isinstance(truth, str | Path) else truth
    dataset = load(source, env=env, settings=read_settings)
    restored = ground_truth.restore_source(dataset) if ground_truth else None
    reference_dataset = None if reference is None else _load_reference(reference, dataset, column_map)
    for output in outputs.values():  # the file of a named dataset is known only after loading
        check_not_input(output.path, list_input_paths(dataset, reference_dataset))

    result = run_audit(dataset, loaded_suite, seed, torch_device, reference_dataset, env)
    if ground_truth and restored:
        control = run_audit(restored, loaded_suite, seed, torch_device, reference_dataset, env)
        metrics = compute_detection_metrics(result, ground_truth.touched, control)
        summary = TruthSummary(
            int(ground_truth.chosen.sum()), int(ground_truth.touched.sum()), control.verdict, metrics
        )
        result = msgspec.structs.replace(result, report=msgspec.structs.replace(result.report, truth=summary))
    with write_outputs(list(outputs.values())) as paths:
        temporary_paths = dict(zip(outputs, paths, strict=True))
        if "scores" in temporary_paths:
            ranking = {
                f"episode_{key}": values for key, values in msgspec.structs.asdict(result.episode_ranking).items()
            }
            write_archive(temporary_paths["scores"], (result.scores | {"flagged": result.flagged} | ranking).items())
        if "html" in temporary_paths:
            from poisonkit.report.audit_html import render_audit_page  # matplotlib is slow to import

            command = build_next_command(
                result.verdict, source, suite, detectors, reference, env, seed, settings, plugin_paths, column_map
            )
            page = render_audit_page(result, ground_truth.touched if ground_truth else None, command)
            temporary_paths["html"].write_text(page, encoding="utf-8")
    return result


def list_detectors(detectors: Iterable[Detector | str] | Detector | str) -> list[Detector | str]:
    return [detectors] if isinstance(detectors, str) or callable(detectors) else list(detectors)


def get_detector_files(detectors: Iterable[Detector | str]) -> list[str]:
    return [detector.rpartition(":")[0] for detector in detectors if isinstance(detector, str) and ":" in detector]


def _check_outputs(
    html: str | Path | None, scores: str | Path | None, force: bool, inputs: list[Path]
) -> dict[str, CheckedOutput]:
    if html is not None and scores is not None and Path(html).resolve() == Path(scores).resolve():
        raise PoisonkitError(f"The html and scores outputs both name {html}. Give each a file of its own.")
    return {
        name: check_output(path, force=force, inputs=inputs, is_own_output=is_own_output)
        for name, path, is_own_output in (("html", html, is_own_page), ("scores", scores, is_own_scores))
        if path is not None
    }


def _load_reference(reference: Source, dataset: Dataset, column_map: ColumnMapArgument) -> Dataset:
    reference_dataset = load_with_optional_map(reference, column_map=column_map)
    reference_dataset.require_finite()
    sizes = reference_dataset.schema.sizes, dataset.schema.sizes
    if sizes[0] != sizes[1]:
        raise PoisonkitError(
            f"The reference {reference_dataset.name} has {sizes[0][0]} observations and {sizes[0][1]} actions, but "
            f"{dataset.name} has {sizes[1][0]} and {sizes[1][1]}. Give trusted data from the same task."
        )
    return reference_dataset
