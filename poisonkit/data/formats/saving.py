"""Writes a Dataset in its source's layout, or refuses if the format would lose part of it."""

from pathlib import Path
from typing import Any

import numpy as np

from poisonkit.data.dataset import Dataset
from poisonkit.data.formats.registry import FORMATS, resolve_format
from poisonkit.data.notices import capture_notices
from poisonkit.data.read_errors import translate_read_errors
from poisonkit.errors import PoisonkitError
from poisonkit.filesystem import check_output, remove_path, write_atomically


def check_savable(dataset: Dataset, path: str | Path, format: str | None = None, per_transition: bool = False) -> None:
    """Raise now what writing `dataset` to `path` would raise after the work."""
    entry = FORMATS[resolve_format(Path(path), format, dataset)]
    entry.check_output_path(Path(path))
    check_output(path, force=True, inputs=[dataset.path], is_directory=entry.is_directory)
    layout = dataset.layout
    if layout and (layout.file or layout.extra_arrays) and len(dataset) != layout.kept_row_count:
        raise PoisonkitError(
            f"{dataset.name} has {len(dataset)} rows, but its extra keys have {layout.kept_row_count}. "
            "Drop rows with `select_rows`."
        )
    entry.check_dataset(dataset, per_transition=per_transition)


def save(dataset: Dataset, path: str | Path, *, format: str | None = None) -> None:
    """Write atomically, over anything but the dataset's own source. Without `format`, the name of `path` decides."""
    path = Path(path)
    format = resolve_format(path, format, dataset)
    check_savable(dataset, path, format)
    with write_atomically(path) as temporary_path:
        sidecar_path = FORMATS[format].get_sidecar_path(path)
        write_dataset(dataset, temporary_path, path, format, FORMATS.parse_config(format, {}), sidecar_path)


def write_dataset(
    dataset: Dataset, temporary_path: Path, final_path: Path, format: str, config: Any, sidecar_path: Path | None = None
) -> None:
    """Write at `temporary_path` what will be renamed to `final_path`. A sidecar is moved to `sidecar_path`."""
    entry = FORMATS[format]
    written_sidecar = entry.get_sidecar_path(temporary_path) if sidecar_path else None
    try:
        entry.write(dataset, temporary_path, config)
        entry.record_final_path(temporary_path, final_path)
        if entry.verify_after_write:
            _verify_copy(dataset, temporary_path, final_path, format, config)
        if written_sidecar and sidecar_path:
            written_sidecar.replace(sidecar_path)
    finally:
        if written_sidecar:
            remove_path(written_sidecar)


def _verify_copy(dataset: Dataset, temporary_path: Path, final_path: Path, format: str, config: Any) -> None:
    with translate_read_errors(final_path), capture_notices():  # which would name a temporary file
        copy = FORMATS[format].read(temporary_path, config)
    if differences := _list_differences(dataset, copy):
        raise PoisonkitError(
            f"The format {format!r} does not preserve the {' or '.join(differences)} of {dataset.name}, so "
            f"{final_path} was not written. Its `read` must return what its `write` was given. Use --format hdf5."
        )


def _list_differences(dataset: Dataset, copy: Dataset) -> list[str]:
    is_equal = {
        "transition values": copy.content_hash == dataset.content_hash,
        "episode ends": np.array_equal(copy.episode_ends, dataset.episode_ends),
        "manifest": copy.manifest == dataset.manifest,
        "task": (copy.env, copy.env_config) == (dataset.env, dataset.env_config),
    }
    return [part for part in is_equal if not is_equal[part]]
