"""Run a whole grid of experiments from one file."""

from contextlib import ExitStack
from pathlib import Path
from typing import Any

import msgspec

from poisonkit.engine.backends.torch_settings import use_default_torch_settings
from poisonkit.engine.execution import find_device
from poisonkit.plugin_loader import PluginPaths, load_plugins
from poisonkit.report.study.output import write_study
from poisonkit.runs.cluster.client import open_cluster
from poisonkit.runs.cluster.gpus import list_parallel_gpus, start_gpu_cluster
from poisonkit.runs.jobs import release_device_memory
from poisonkit.runs.pipeline import run_grid
from poisonkit.runs.report_files import check_output_directory, write_summary
from poisonkit.runs.store import open_store
from poisonkit.study.grid import load_study
from poisonkit.study.preparation import StudyPreparer
from poisonkit.study.results import summarize_study


@use_default_torch_settings()
def study(
    file: str | Path,
    *,
    out: str | Path | None = None,
    reduced: bool = False,
    scheduler: str | None = None,
    dry_run: bool = False,
    device: str = "auto",
    plugins: PluginPaths = (),
) -> dict[str, Any]:
    """Compute the results that `out` lacks, write the reports, and return the content of study.json.

    `reduced` applies the file's [reduced] table. `dry_run` returns the number of runs and an estimate of the time
    instead. `plugins` are Python files that register the methods that the study file names.
    """
    load_plugins(plugins)
    config = load_study(Path(file), reduced)
    directory = Path(out or f"{Path(file).stem}{'-reduced' * reduced}-study")
    check_output_directory(directory, "study")
    # With a scheduler, `device` is the workers'. Attacks, audits and defences run in this process.
    local_device = find_device("auto" if scheduler and device.startswith("cuda") else device)
    preparer = StudyPreparer(config, directory, local_device)
    if dry_run:
        preparer.check_datasets(files_only=True)
        return msgspec.to_builtins(preparer.estimate_work())

    with ExitStack() as stack:
        cluster = stack.enter_context(open_cluster(scheduler, device)) if scheduler else None
        preparer.check_datasets()
        with open_store(directory) as store:
            prepared = preparer.prepare_jobs()
            is_finished = all(store.is_finished(job.name) for job in prepared.jobs.values())
            if not (cluster or is_finished) and (gpus := list_parallel_gpus(device, local_device)):
                release_device_memory()  # of attacks and audits, which share the first GPU with a worker
                cluster = stack.enter_context(start_gpu_cluster(gpus, local_device.type))
            grid = run_grid(store, prepared.jobs, cluster or local_device, config.execution, config.file.episodes)
            prepared.add_metrics(config, store, grid)
            summary = summarize_study(config, prepared, grid, directory)
            document = summary.to_document()
            write_summary(directory, "study", document)
            write_study(summary, directory)
    return document
