"""A command's dataset output. The dataset and its ground-truth file are replaced in one transaction."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from poisonkit.data.dataset import Dataset
from poisonkit.data.formats.registry import FORMATS, resolve_format
from poisonkit.data.formats.saving import check_savable, write_dataset
from poisonkit.data.ground_truth import GroundTruth, get_truth_path
from poisonkit.data.own_output import is_own_truth
from poisonkit.data.sources.manifest import cache_source_path
from poisonkit.data.sources.resolve import load
from poisonkit.errors import PoisonkitError
from poisonkit.filesystem import CheckedOutput, check_output, write_outputs


@dataclass(frozen=True)
class Destination:
    format: str
    config: Any  # of the format
    dataset_output: CheckedOutput
    truth_output: CheckedOutput | None  # of the new truth, or else of the truth of the dataset that is replaced
    sidecar_output: CheckedOutput | None = None  # of the second file of a format that has one

    def check_savable(self, dataset: Dataset, per_transition: bool = False) -> None:
        check_savable(dataset, self.dataset_output.path, self.format, per_transition)

    def write_files(self, dataset: Dataset, truth: GroundTruth | None = None) -> None:
        """Without `truth`, the replaced dataset's truth file is deleted unless it matches `dataset` too."""
        self.check_savable(dataset)
        outputs, obsolete = [self.dataset_output], []
        if self.truth_output and truth:
            outputs.append(self.truth_output)
        elif self.truth_output and GroundTruth.load(self.truth_output.path).content_hash != dataset.content_hash:
            obsolete.append(self.truth_output)
        outputs += [self.sidecar_output] if self.sidecar_output else []
        with write_outputs(outputs, obsolete) as temporaries:
            sidecar_path = temporaries[-1] if self.sidecar_output else None
            write_dataset(dataset, temporaries[0], self.dataset_output.path, self.format, self.config, sidecar_path)
            if truth:
                truth.save(temporaries[1])
        cache_source_path(dataset)


def check_destination(
    path: str | Path,
    format: str | None,
    *,
    force: bool,
    inputs: Sequence[Path],
    with_truth: bool = False,
    settings: Mapping[str, Any] | None = None,
    source: object = None,
) -> Destination:
    """Run the checks that need no data. `settings` are those of the format, by default the format of `source`."""
    path = Path(path)
    format = resolve_format(path, format, source)
    entry, config = FORMATS[format], FORMATS.parse_config(format, settings or {})
    entry.check_output_path(path)
    is_own_dataset = partial(entry.is_own_output, config=config)
    dataset_output = check_output(
        path, force=force, inputs=inputs, is_directory=entry.is_directory, is_own_output=is_own_dataset
    )
    owners = _find_truth_owners(get_truth_path(path)) if with_truth or path.exists() else []
    other_owners = [owner for owner in owners if owner.name != path.name]
    if with_truth and other_owners:
        raise PoisonkitError(f"{get_truth_path(path)} is the truth of {other_owners[0]}. Choose another output name.")
    truth_output = None
    if with_truth or (owners and not other_owners):
        truth_output = check_output(get_truth_path(path), force=force, inputs=inputs, is_own_output=is_own_truth)
    sidecar_path = entry.get_sidecar_path(path)
    sidecar_output = check_output(sidecar_path, force=True, inputs=inputs) if sidecar_path else None
    return Destination(format, config, dataset_output, truth_output, sidecar_output)


def _find_truth_owners(path: Path) -> list[Path]:
    """Return the datasets that the truth file at `path` describes. NAME.hdf5 and NAME.npz have one truth path."""
    try:
        content_hash = GroundTruth.load(path).content_hash
    except PoisonkitError:
        return []
    candidates = [other for other in path.parent.iterdir() if get_truth_path(other) == path]
    return [candidate for candidate in candidates if _read_content_hash(candidate) == content_hash]


def _read_content_hash(path: Path) -> str | None:
    try:
        return load(path.absolute()).content_hash
    except PoisonkitError:
        return None
