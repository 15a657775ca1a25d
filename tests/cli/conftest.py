import pytest
from commands import Commands
from toy_data import make_toy_dataset

from poisonkit.data.formats.saving import save
from poisonkit.progress import logger


@pytest.fixture
def cli(tmp_path, monkeypatch, capsys):
    """The command line, in a directory that holds toy.hdf5, a small file of Pendulum's sizes."""
    monkeypatch.chdir(tmp_path)
    for name in ("handlers", "propagate"):
        monkeypatch.setattr(logger, name, getattr(logger, name))
    save(make_toy_dataset(400, 3, 1, env="Pendulum-v1"), "toy.hdf5")
    return Commands(capsys)
