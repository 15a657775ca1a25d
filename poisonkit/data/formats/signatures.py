"""Identifies a file by its first bytes, and explains those that are often mistaken for a dataset."""

from pathlib import Path

import h5py

from poisonkit.data.read_errors import translate_read_errors
from poisonkit.errors import PoisonkitError

_DIAGNOSES_BY_SIGNATURE = {
    b"version https://git-lfs": "is a Git LFS pointer, not the data. Run `git lfs pull` in its repository.",
    b"<": "is an HTML or XML page, probably from a failed download. Download the file again.",
    b"\x80": "looks like a pickle, which can run code and is never read. Save its arrays with numpy.savez.",
    b"\x93numpy": "is a single .npy array. Save all the arrays in one file with numpy.savez.",
    b"\x1f\x8b": "is a gzip archive. Unpack it first.",
}


def read_first_bytes(path: Path) -> bytes:
    with translate_read_errors(path), path.open("rb") as stream:
        return stream.read(512)


def has_hdf5_signature(path: Path) -> bool:
    return read_first_bytes(path).startswith(b"\x89HDF") or h5py.is_hdf5(path)  # the latter skips a user block


def require_hdf5_signature(path: Path) -> None:
    if not has_hdf5_signature(path):
        raise diagnose_content(path, "is not an HDF5 file. Copy or download it again.")


def diagnose_content(path: Path, default_diagnosis: str) -> PoisonkitError:
    """Return the error for a file that has no expected signature."""
    first_bytes = read_first_bytes(path)
    if not first_bytes:
        return PoisonkitError(f"{path} is empty. Copy or download it again.")
    text = first_bytes.removeprefix(b"\xef\xbb\xbf").lstrip().lower()
    diagnoses = (diagnosis for signature, diagnosis in _DIAGNOSES_BY_SIGNATURE.items() if text.startswith(signature))
    return PoisonkitError(f"{path} {next(diagnoses, default_diagnosis)}")
