"""The interface of a dataset file format."""

from abc import ABC, abstractmethod
from pathlib import Path
from typing import Any

from poisonkit.data.dataset import Dataset
from poisonkit.data.formats.encoding import check_flat_output
from poisonkit.settings import Settings


class Format(ABC):
    """Subclass this, set `suffixes`, implement `read` and `write`, and register `FORMATS[name] = MyFormat()`.

    Each `config` is an instance of `config_type`. A format without `write` is read-only.
    """

    suffixes: tuple[str, ...] = ()  # lower case, with the dot; default output names get the first
    config_type: type[Settings] = Settings
    is_directory = False
    verify_after_write = True  # read each output back, and refuse it if the transitions or the records differ

    @abstractmethod
    def read(self, path: Path, config: Any) -> Dataset:
        """Typically `Dataset.from_arrays(arrays | records, name=path.name)`. It must never run code from the file."""

    def write(self, dataset: Dataset, path: Path, config: Any) -> None:
        """Store `export_arrays(dataset)` and `dataset.encode_records()` at `path`, which is renamed afterwards."""
        raise NotImplementedError

    @property
    def is_writable(self) -> bool:
        return type(self).write is not Format.write

    @property
    def default_suffix(self) -> str:
        return self.suffixes[0] if self.suffixes else ""

    def is_output_name(self, path: Path) -> bool:
        """Return whether an output named `path` has this format by default."""
        return path.name.lower().endswith(self.suffixes)

    def can_read(self, path: Path) -> bool:
        """Return whether the existing `path` is in this format. Override it if the format has a signature."""
        return self.is_output_name(path)

    def is_own_output(self, path: Path, config: Any) -> bool:
        """Return whether poisonkit wrote `path`: `force` replaces nothing else. An exception counts as False."""
        return bool(self.read(path, config).encode_records())

    def check_output_path(self, path: Path) -> None:
        """Raise PoisonkitError if `path` cannot be an output of this format. It is called before any work."""
        return

    def check_dataset(self, dataset: Dataset, *, per_transition: bool) -> None:
        """Raise PoisonkitError if `write` would lose part of `dataset`, or of a `per_transition` attack on it."""
        check_flat_output(dataset, per_transition=per_transition)

    def get_sidecar_path(self, path: Path) -> Path | None:
        """Return the second file that `write` creates for `path`, if any. The two are renamed in one transaction."""
        return None

    def record_final_path(self, path: Path, final_path: Path) -> None:
        """For a format that stores its own name. It is called after `write`, before the rename to `final_path`."""
        return
