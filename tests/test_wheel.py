"""The wheel, installed away from the checkout, holds all that the commands need."""

import json
import os
import subprocess
import sys
from pathlib import Path

from commands import TINY
from toy_data import make_toy_dataset

import poisonkit

CHECKOUT = Path(__file__).parents[1]
SHIPPED = """
import poisonkit
from poisonkit.data.sources.builtin import BUILTINS
from poisonkit.data.sources.collection import collect_transitions
from poisonkit.package_data import get_shipped_directory

directory = get_shipped_directory("trained_critics")
for name, builtin in BUILTINS.items():
    assert poisonkit.load_policy(directory / f"{name}.safetensors").record["source"] == name
    assert len(collect_transitions(builtin.env, 20, replay=False, description="")["rewards"]) == 20
print(directory)
"""


def test_the_installed_wheel_generates_audits_and_trains(tmp_path):
    site = tmp_path / "site"

    def run_python(*arguments, code=0):
        environment = os.environ | {"PYTHONPATH": str(site)}
        command = [sys.executable, *map(str, arguments)]
        process = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
        assert process.returncode == code, process.stderr
        return process.stdout

    run_python("-m", "build", "--no-isolation", "--outdir", "dist", CHECKOUT)  # the wheel is built from the sdist
    run_python("-m", "pip", "install", "--no-deps", "--no-index", "--target", site, *tmp_path.glob("dist/*.whl"))
    assert not (site / "defenses").exists()
    assert Path(run_python("-c", SHIPPED).strip()).is_relative_to(site)

    poisonkit.save(make_toy_dataset(3000, 3, 1, env="Pendulum-v1"), tmp_path / "toy.hdf5")
    run_python("-m", "poisonkit", "generate", "toy.hdf5", "--method", "random")
    run_python("-m", "poisonkit", "audit", "toy-random.hdf5", "--html", "audit.html", code=1)
    assert "data:image/png" in (tmp_path / "audit.html").read_text(encoding="utf-8")
    trained = run_python("-m", "poisonkit", "train", "toy-random.hdf5", "--steps", 10, "--episodes", 1, "--json", *TINY)
    assert len(json.loads(trained)["runs"]) == 6
