import os
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
from toy_data import make_toy_dataset

import poisonkit
from poisonkit.attacks.registry import ATTACKS

EXAMPLES = Path(__file__).parents[1] / "examples"


def test_poison_arrays(capsys):
    runpy.run_path(EXAMPLES / "poison_arrays.py")
    assert "100 states changed, by at most 0.50" in capsys.readouterr().out


def test_add_an_attack(tmp_path, monkeypatch, capsys):
    poisonkit.save(make_toy_dataset(400), tmp_path / "toy.npz")
    monkeypatch.setattr(sys, "argv", ["", str(tmp_path / "toy.npz")])
    monkeypatch.setitem(ATTACKS, "reverse-best", ATTACKS["random"])  # so that it is removed afterwards
    runpy.run_path(str(EXAMPLES / "add_an_attack.py"))
    assert "20 rows, the largest change 0.50" in capsys.readouterr().out


@pytest.mark.skipif("D3RLPY_PYTHON" not in os.environ, reason="set D3RLPY_PYTHON to a Python that has d3rlpy")
def test_train_in_d3rlpy(tmp_path):
    poisonkit.generate(make_toy_dataset(400, terminal_rate=0), method="random", out=tmp_path / "bad.hdf5")
    command = [os.environ["D3RLPY_PYTHON"], EXAMPLES / "train_in_d3rlpy.py", "bad.hdf5"]
    process = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True)
    assert "trained for 50 steps on 8 episodes" in process.stdout
