import dataclasses
from pathlib import Path

import pytest
from commands import Commands
from toy_data import make_toy_dataset

import poisonkit
from poisonkit import plugins
from poisonkit.data.sources.builtin import BUILTINS
from poisonkit.progress import logger
from poisonkit.registry import Registry


@pytest.fixture(autouse=True)
def _restore_registries(monkeypatch):
    for registry in vars(plugins).values():
        if isinstance(registry, Registry):
            for attribute in ("_entries", "_origins"):
                monkeypatch.setattr(registry, attribute, dict(getattr(registry, attribute)))


@pytest.fixture
def cli(tmp_path, monkeypatch, capsys):
    """The command line, in a directory that holds toy.hdf5, with Pendulum's sizes."""
    monkeypatch.chdir(tmp_path)
    for name in ("handlers", "propagate"):
        monkeypatch.setattr(logger, name, getattr(logger, name))
    poisonkit.save(make_toy_dataset(400, 3, 1, env="Pendulum-v1"), "toy.hdf5")
    return Commands(capsys)


@pytest.fixture
def repository():
    return Path(__file__).parents[2]


@pytest.fixture
def small_builtins(empty_cache, monkeypatch):
    monkeypatch.setenv("POISONKIT_WORKERS", "1")
    for name, builtin in BUILTINS.items():
        monkeypatch.setitem(BUILTINS, name, dataclasses.replace(builtin, rows=2000))
