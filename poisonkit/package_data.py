"""Locates the directories that are at the top of a checkout, and inside the package in a wheel."""

from importlib.resources import files
from pathlib import Path


def get_shipped_directory(name: str) -> Path:
    package_directory = Path(str(files("poisonkit")))
    installed_directory = package_directory / "_shipped" / name
    return installed_directory if installed_directory.is_dir() else package_directory.parent / name
