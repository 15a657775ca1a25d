from pathlib import Path

import pytest
from dataset_files import write_flat
from toy_data import make_toy_arrays

from poisonkit.data.sources.resolve import check_source, get_source_stem, load
from poisonkit.errors import PoisonkitError


@pytest.fixture(autouse=True)
def _use_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_flat(tmp_path / "logs.v1.hdf5", make_toy_arrays(10))


@pytest.mark.parametrize(
    ("source", "kind", "stem"),
    [
        ("walker2d-medium", "builtin", "walker2d-medium"),
        ("walker2d-medium-v2", "d4rl", "walker2d-medium-v2"),
        ("mujoco/walker2d/medium-v0", "minari", "mujoco-walker2d-medium-v0"),
        ("logs.v1.hdf5", "path", "logs.v1"),
        ({}, "arrays", "arrays"),
    ],
)
def test_what_an_argument_means(source, kind, stem):
    assert (check_source(source), get_source_stem(source)) == (kind, stem)


def test_a_file_does_not_shadow_a_built_in_name():
    Path("hopper-medium").touch()
    assert [check_source(source) for source in ("hopper-medium", "./hopper-medium")] == ["builtin", "path"]


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("walker-medium", "Did you mean 'walker2d-medium'"),
        ("hopper-medium-v0", "Did you mean 'hopper-medium-v2'"),
        ("log.v1.hdf5", "no file log.v1.hdf5. Did you mean 'logs.v1.hdf5'"),
        ("./absent-v0", "no file"),
        ("absent/data.npz", "no file"),
        ("x" * 5000, "neither a file nor"),
        ("", "Give a path"),
        (7, "Give a path"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_an_unknown_source_is_refused_with_the_nearest(source, message):
    with pytest.raises(PoisonkitError, match=message):
        check_source(source)


def test_a_wrong_task_is_refused_before_anything_is_simulated(empty_cache):
    with pytest.raises(PoisonkitError, match="no task 'Walker-v5'"):
        load("walker2d-medium", env="Walker-v5")
    assert not empty_cache.exists()
