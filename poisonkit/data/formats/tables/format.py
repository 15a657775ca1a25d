"""The registry entries for tables. They import pyarrow only when a table is read or written."""

from pathlib import Path

from poisonkit.data.column_map import MapConfig
from poisonkit.data.dataset import Dataset
from poisonkit.data.formats.base import Format
from poisonkit.data.formats.encoding import check_flat_output, find_first_broken_link
from poisonkit.data.formats.signatures import read_first_bytes
from poisonkit.data.formats.tables import files
from poisonkit.data.formats.tables.config import TextConfig
from poisonkit.data.records import RECORD_KEYS
from poisonkit.errors import PoisonkitError
from poisonkit.progress import logger

_BINARY_SIGNATURES = (b"\x89HDF", b"PK\x03\x04", b"PAR1")


class TableFormat(Format):
    def check_dataset(self, dataset: Dataset, *, per_transition: bool) -> None:
        check_flat_output(dataset, per_transition=per_transition)
        has_final_rows = dataset.layout and getattr(dataset.layout.details, "final_rows", None) is not None
        if has_final_rows and (per_transition or find_first_broken_link(dataset) is not None):
            raise PoisonkitError(
                f"{dataset.name} stores each state once, so a next state cannot differ from the following row's state. "
                "Leave out --per-transition, or use --format hdf5."
            )

    def read_paths(self, path: Path, paths: list[Path], format_name: str, config: TextConfig) -> Dataset:
        from poisonkit.data.formats.tables.reader import read_table_files

        sidecar = files.read_sidecar(files.get_sidecar_path(path))
        if sidecar and path.is_file() and not files.is_unchanged_output(path):
            logger.warning(
                "%s was edited after poisonkit wrote it. If it now holds other data, delete %s.",
                path.name,
                files.get_sidecar_path(path).name,
            )
        return read_table_files(path, paths, format_name, config, sidecar.records if sidecar else {})


class TextFormat(TableFormat):
    config_type = TextConfig

    def __init__(self, name: str, delimiter: str, suffixes: tuple[str, ...]) -> None:
        """`delimiter` is for new files. That of an existing file is detected."""
        self.name, self.delimiter, self.suffixes = name, delimiter, suffixes

    def read(self, path: Path, config: TextConfig) -> Dataset:
        return self.read_paths(path, [path], self.name, config)

    def write(self, dataset: Dataset, path: Path, config: TextConfig) -> None:
        from poisonkit.data.formats.tables.writer import write_text_file

        write_text_file(dataset, path, self.name, self.delimiter, config.encoding)

    def can_read(self, path: Path) -> bool:
        return (
            self.is_output_name(path) and path.is_file() and not read_first_bytes(path).startswith(_BINARY_SIGNATURES)
        )

    def is_own_output(self, path: Path, config: TextConfig) -> bool:
        return files.is_unchanged_output(path)

    def get_sidecar_path(self, path: Path) -> Path:
        return files.get_sidecar_path(path)


class ParquetFormat(TableFormat):
    suffixes = files.PARQUET_SUFFIXES
    config_type = MapConfig

    def read(self, path: Path, config: MapConfig) -> Dataset:
        return self.read_paths(path, [path], "parquet", TextConfig(config.map))

    def write(self, dataset: Dataset, path: Path, config: MapConfig) -> None:
        from poisonkit.data.formats.tables.writer import write_parquet_file

        write_parquet_file(dataset, path)

    def can_read(self, path: Path) -> bool:
        return path.is_file() and files.has_parquet_signature(path)

    def is_own_output(self, path: Path, config: MapConfig) -> bool:
        import pyarrow.parquet

        return any(key.encode() in pyarrow.parquet.read_schema(path).metadata for key in RECORD_KEYS)


class TableDirectoryFormat(TableFormat):
    config_type = TextConfig
    is_directory = True

    def read(self, path: Path, config: TextConfig) -> Dataset:
        paths = files.list_table_files(path)
        files.require_one_file_type(paths, path.name)
        return self.read_paths(path, paths, "tables", config)

    def write(self, dataset: Dataset, path: Path, config: TextConfig) -> None:
        from poisonkit.data.formats.tables.writer import write_directory

        write_directory(dataset, path, config.encoding)

    def can_read(self, path: Path) -> bool:
        return path.is_dir() and bool(files.list_table_files(path))

    def is_own_output(self, path: Path, config: TextConfig) -> bool:
        return path.is_dir() and files.is_unchanged_output(path)

    def check_dataset(self, dataset: Dataset, *, per_transition: bool) -> None:
        if dataset.layout is None or dataset.layout.format != "tables":
            raise PoisonkitError(
                f"{dataset.name} was not read from a directory of tables. Use --format csv or parquet."
            )
        super().check_dataset(dataset, per_transition=per_transition)
