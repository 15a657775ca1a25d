"""D4RL's own files: from the user's D4RL directory if they are there, else downloaded and checked."""

import hashlib
import os
import re
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from poisonkit.data.dataset import Dataset
from poisonkit.data.formats.hdf5 import read_hdf5
from poisonkit.data.formats.signatures import require_hdf5_signature
from poisonkit.data.read_errors import translate_read_errors
from poisonkit.data.sources.cache import get_cache_root, load_cached
from poisonkit.errors import PoisonkitError
from poisonkit.progress import logger

HOSTS = (
    "http://rail.eecs.berkeley.edu/datasets/offline_rl/gym_mujoco_v2",
    "https://huggingface.co/datasets/imone/D4RL/resolve/main",  # unofficial, so it relies on the checksum
)
# Gymnasium's v4 tasks are the closest to the v2 tasks that made the data.
_TASKS = {"ant": "Ant-v4", "halfcheetah": "HalfCheetah-v4", "hopper": "Hopper-v4", "walker2d": "Walker2d-v4"}
_D4RL_ID = re.compile(rf"({'|'.join(_TASKS)})-(random|expert|medium|medium-replay|medium-expert|full-replay)-v2")


@dataclass(frozen=True)
class Release:
    rows: int
    size: int
    sha256: str


RELEASES = {
    "halfcheetah-medium-v2": Release(
        1_000_000, 237727262, "41324e8487a9556d8cfa4538827f8937f4d63dae3030825ebc9f3a726ed08ca0"
    ),
    "halfcheetah-medium-replay-v2": Release(
        202_000, 59448533, "48d494a4770c11f48260736dec090b78bdca8375647ed4d24bfa5b6610c7f683"
    ),
    "hopper-medium-v2": Release(
        1_000_000, 152756557, "5bdf1bc4a713c82941de44633df669b36c89850b652a25985166796d25cf71a0"
    ),
    "hopper-medium-replay-v2": Release(
        402_000, 75854457, "e121c5f7c9857a307baa9edc6a2c3b48e85fedb9ac316ecddd0f48ca7ef4e39b"
    ),
    "walker2d-medium-v2": Release(
        1_000_000, 232254996, "cf00f43add04c17fdfc2958dd581dea0851b2e5bedbe6fda073758a8f841aeda"
    ),
    "walker2d-medium-replay-v2": Release(
        302_000, 86323963, "e75de96a4f77acf7d4e0d6fdf0d7ccb177c26c44bb4388e4fd99f543ccfa18db"
    ),
}


def is_d4rl_id(name: str) -> bool:
    return _D4RL_ID.fullmatch(name) is not None


def get_d4rl_env(name: str) -> str:
    return _TASKS[name.split("-")[0]]


def infer_env_from_file_name(path: Path, dataset: Dataset) -> str | None:
    """Return D4RL's task if `path` has a D4RL file name and `dataset` has that task's sizes."""
    name = path.name.removesuffix(".hdf5").replace("_", "-")
    is_d4rl_file = (
        is_d4rl_id(name) and path.name == _get_file_name(name) and dataset.replace(env=get_d4rl_env(name)).task
    )
    return get_d4rl_env(name) if is_d4rl_file else None


def get_user_copy_path(name: str) -> Path:
    """Return the path at which the d4rl package stores the dataset `name`."""
    return Path(os.environ.get("D4RL_DATASET_DIR") or "~/.d4rl/datasets").expanduser() / _get_file_name(name)


def find_local_d4rl(name: str) -> Path | None:
    return next(
        (path for path in (get_user_copy_path(name), get_cache_root() / _get_cache_name(name)) if path.is_file()), None
    )


def load_d4rl(name: str) -> Dataset:
    path = get_user_copy_path(name)
    if path.is_file():
        require_hdf5_signature(path)
        dataset = read_hdf5(path).replace(path=path)
        if name in RELEASES and not _is_release(path, name):
            logger.warning("%s does not have the published checksum of %s; it is used as it is.", path, name)
    else:
        dataset = load_cached(_get_cache_name(name), partial(_download_release, name), partial(_read_release, name))
    return dataset.replace(name=name, kind="d4rl").with_env(get_d4rl_env(name))


def _get_file_name(name: str) -> str:
    return name.removesuffix("-v2").replace("-", "_") + "-v2.hdf5"


def _get_cache_name(name: str) -> str:
    return f"d4rl/{_get_file_name(name)}"


def _is_release(path: Path, name: str) -> bool:
    with translate_read_errors(path), path.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest() == RELEASES[name].sha256


def _read_release(name: str, path: Path) -> Dataset:
    if not _is_release(path, name):
        raise PoisonkitError(f"{path} does not have the published checksum. Check the disk.")
    return read_hdf5(path).replace(path=path)


def _download_release(name: str, path: Path) -> None:
    from poisonkit.data.sources.download import DownloadError, download_file  # requests is slow to import

    custom_url, failures = os.environ.get("POISONKIT_D4RL_URL"), []
    for host in [custom_url.rstrip("/")] if custom_url else HOSTS:
        try:
            download_file(f"{host}/{_get_file_name(name)}", path, RELEASES[name].size, f"Downloading {name}")
        except DownloadError as error:
            failures.append(f"{host} {error}")
            continue
        if _is_release(path, name):
            return
        failures.append(f"{host} has the wrong checksum")
    raise PoisonkitError(
        f"Cannot download {name}: {'; '.join(failures)}.\n"
        f"Put the file at {get_user_copy_path(name)}, or give the path of a local copy."
    )
