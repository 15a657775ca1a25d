"""Minari ids: from the user's Minari root if they are there, else downloaded into the cache."""

from functools import partial
from pathlib import Path

from poisonkit.data.column_map import MapConfig
from poisonkit.data.dataset import Dataset
from poisonkit.data.formats.minari.format import MinariFormat
from poisonkit.data.formats.minari.storage import get_metadata_path, get_minari_root
from poisonkit.data.sources.cache import get_cache_root, load_cached
from poisonkit.errors import PoisonkitError
from poisonkit.filesystem import remove_path
from poisonkit.progress import logger


def find_local_minari(name: str) -> Path | None:
    return next(
        (path for path in (get_minari_root() / name, get_cache_root() / _get_cache_name(name)) if path.is_dir()), None
    )


def load_minari(name: str) -> Dataset:
    directory = get_minari_root() / name
    dataset = (
        _read_directory(directory)
        if directory.is_dir()
        else load_cached(_get_cache_name(name), partial(_download_dataset, name), _read_directory)
    )
    return dataset.replace(name=name, kind="minari")


def _get_cache_name(name: str) -> str:
    return f"minari/{name}"


def _read_directory(directory: Path) -> Dataset:
    return MinariFormat().read(directory, MapConfig())


def _download_dataset(name: str, directory: Path) -> None:
    """Not `minari.download_dataset`: it does not write atomically, and fetches whatever else the metadata names."""
    from minari.storage import remotes

    remedy = f"Put the dataset at {get_minari_root() / name}, or give the path of its directory."
    logger.info("Downloading the Minari dataset %s.", name)
    root = directory / "download"
    root.mkdir(parents=True)
    try:
        remotes.get_cloud_storage().download_dataset(name, root)
    except Exception as error:  # each remote's client has errors of its own
        cause = str(error).strip().split("\n")[0][:200].rstrip(".")
        raise PoisonkitError(f"{name} is not on this machine and cannot be downloaded: {cause}.\n{remedy}") from error
    if not get_metadata_path(root / name).is_file():
        raise PoisonkitError(f"{name} is neither on this machine nor on Minari's remote. Check the id.\n{remedy}")
    (root / name / "data").rename(directory / "data")
    remove_path(root)
