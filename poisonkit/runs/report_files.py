"""Which reports each command writes in an output directory, and how another experiment's are preserved."""

from collections.abc import Mapping, Sequence
from itertools import count
from pathlib import Path
from typing import Any, Literal

from poisonkit.errors import PoisonkitError
from poisonkit.progress import logger
from poisonkit.runs.json_files import read_json, write_json

Command = Literal["train", "study"]

# The JSON summary is first.
REPORT_FILES: dict[Command, tuple[str, ...]] = {
    "train": ("summary.json", "runs.csv", "curves.csv", "curves.png"),
    "study": ("study.json", "results.csv", "audits.csv", "tables.md", "tables.tex", "report.html"),
}


def check_output_directory(directory: Path, command: Command) -> None:
    """It must be new, empty, or the output of the same command."""
    if directory.exists() and not directory.is_dir():
        raise PoisonkitError(f"{directory} is a file. Give a directory as the output.")
    if directory.is_dir() and any(directory.iterdir()) and not (directory / ".poisonkit").is_dir():
        raise PoisonkitError(f"{directory} holds other files. Give a new directory, or one that poisonkit made.")
    writers = [name for name, files in REPORT_FILES.items() if (directory / files[0]).exists()]
    if writers and command not in writers:
        raise PoisonkitError(f"{directory} is the output of `{writers[0]}`. Give `{command}` another directory.")


def write_summary(directory: Path, command: Command, document: Mapping[str, Any]) -> None:
    """Call it before writing the other reports."""
    _move_earlier_reports(directory, command, document["runs"])
    write_json(directory / REPORT_FILES[command][0], document)


def _move_earlier_reports(directory: Path, command: Command, runs: Sequence[Mapping[str, Any]]) -> None:
    """Move the existing reports to previous/N/, unless the new ones, of `runs`, cover every run that they list."""
    paths = [directory / name for name in REPORT_FILES[command]]
    if not paths[0].exists() or _collect_run_ids(read_json(paths[0])["runs"]) <= _collect_run_ids(runs):
        return
    archive = next(path for number in count(1) if not (path := directory / "previous" / str(number)).exists())
    archive.mkdir(parents=True)
    for path in reversed(paths):  # the summary last, so that an interrupted move is repeated
        if path.exists():
            path.rename(archive / path.name)
    logger.warning("The earlier reports in %s list other runs, so they were moved to %s.", directory, archive)


def _collect_run_ids(runs: Sequence[Mapping[str, Any]]) -> set[tuple[Any, ...]]:
    """A diverged run has no policy, whose directory would name it."""
    keys = ("data_hash", "algo", "sam", "seed", "steps")
    return {(*(run[key] for key in keys), run["policy"] and Path(run["policy"]).parent.name) for run in runs}
