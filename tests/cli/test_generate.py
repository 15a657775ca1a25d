import subprocess
import sys
from pathlib import Path

import h5py
import numpy as np
import pytest
from commands import TINY

import poisonkit
from poisonkit.api import generate as api
from poisonkit.data.ground_truth import GroundTruth


def read_files():
    return {path.name: path.read_bytes() for path in Path().iterdir()}


def test_pretrain_then_generate(cli):
    assert "Next: poisonkit generate toy.hdf5 --critic" in cli("pretrain", "toy.hdf5", "--steps", 20, *TINY).out
    text = cli("generate", "toy.hdf5", "--critic", "toy-iql-critic.safetensors", "--rate", 0.1).out
    assert "40 (10.00%) chosen" in text
    assert "10 proposed" in text
    assert "Next: poisonkit audit toy-global.hdf5" in text
    with h5py.File("toy.hdf5") as clean, h5py.File("toy-global.hdf5") as poisoned:
        changed = (clean["observations"][:] != poisoned["observations"][:]).any(axis=1)
    assert np.array_equal(changed, GroundTruth.load("toy-global.truth.npz").chosen)
    assert poisonkit.load("toy-global.hdf5").manifest["action"] == "poisoned"


def test_a_seed_gives_one_file(cli):
    for name, seed in (("a", 1), ("b", 1), ("c", 2)):
        summary = cli.run_json("generate", "toy.hdf5", "--method", "random", "--seed", seed, "--out", f"{name}.hdf5")
        assert summary["rows_chosen"] == 120
    written = read_files()
    assert written["a.hdf5"] == written["b.hdf5"] != written["c.hdf5"]
    assert written["a.truth.npz"] == written["b.truth.npz"]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("missing.hdf5", "missing.hdf5"),
        ("walker2d-medum", "walker2d-medium"),
        ("walker2d-medium --method globl", "Did you mean 'global'"),
        ("walker2d-medium --budge 1", "--budget"),
        ("walker2d-medium --rate 30", "rate cannot be 30"),
        ("walker2d-medium --rate much", "--rate"),
        ("walker2d-medium --budget -1", "budget cannot be"),
        ("walker2d-medium --budget nan", "budget cannot be"),
        ("walker2d-medium --budget 1 --total-energy 5", "Give one"),
        ("walker2d-medium --method pgd --total-energy 5", "no effect on pgd"),
        ("walker2d-medium --fields obs", "observations"),
        ("walker2d-medium --fields observations,next_observations", "--per-transition"),
        ("walker2d-medium --set nrom=linf", "Did you mean 'norm'"),
        ("walker2d-medium --set norm", "KEY=VALUE"),
        ("walker2d-medium --seed -1", "seed cannot be"),
        ("walker2d-medium --device tpu", "Unknown device"),
        ("walker2d-medium --critic toy.hdf5", "not a policy"),
        ("walker2d-medium --critic none.safetensors", "no file none.safetensors"),
        ("walker2d-medium --out toy.hdf5", "--force"),
        ("walker2d-medium --out nowhere/a.hdf5", "nowhere"),
        ("walker2d-medium --env Hoper-v5", "Hoper-v5"),
        ("walker2d-medium --format minari --out plain", "-v"),
        ("toy.hdf5 --out toy.hdf5 --force", "input"),
    ],
)
def test_mistakes_are_refused_before_any_work(cli, empty_cache, monkeypatch, arguments, cause):
    monkeypatch.setattr(
        "poisonkit.data.sources.builtin.load_cached", lambda *_: pytest.fail("the dataset was collected")
    )
    before = read_files()
    assert cause in cli.run_expecting_error("generate", *arguments.split())
    assert read_files() == before


def test_an_interruption_leaves_nothing_new_and_keeps_what_was_there(cli, monkeypatch):
    cli("generate", "toy.hdf5", "--method", "random")
    before = read_files()

    def raise_interrupt(dataset, path):
        path.write_bytes(b"half a file")
        raise KeyboardInterrupt

    monkeypatch.setattr("poisonkit.data.formats.hdf5.write_hdf5", raise_interrupt)
    cli("generate", "toy.hdf5", "--method", "random", "--seed", 1, "--force", code=130)
    assert read_files() == before


def test_an_interrupted_critic_is_not_cached(cli, empty_cache, monkeypatch):
    def raise_interrupt(*_, **__):
        raise KeyboardInterrupt

    monkeypatch.setattr("poisonkit.engine.population.Population.train", raise_interrupt)
    cli("generate", "toy.hdf5", code=130)
    assert not list(empty_cache.rglob("*.safetensors"))
    assert not list(Path().glob("*global*"))


def test_an_unexpected_exception_is_exit_2(cli, monkeypatch):
    monkeypatch.setattr(api, "poison_dataset", lambda *_: 1 / 0)
    assert "Unexpected ZeroDivisionError" in cli("generate", "toy.hdf5", code=2).err


@pytest.mark.parametrize("arguments", ["--help", "--version", "generate --help", "train --help"])
def test_help_does_not_import_torch(arguments):
    command = [sys.executable, "-X", "importtime", "-m", "poisonkit", *arguments.split()]
    process = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "poisonkit" in process.stdout
    assert "typer" in process.stderr
    assert " torch" not in process.stderr


def test_force_never_takes_another_files_truth(cli):
    cli("generate", "toy.hdf5", "--method", "random", "--out", "x.hdf5")
    assert "truth of x.hdf5" in cli.run_expecting_error(
        "generate", "toy.hdf5", "--method", "random", "--out", "x.npz", "--force"
    )
