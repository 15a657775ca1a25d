"""Plug-in victims and formats in `train` and `surface`."""

from pathlib import Path

import pytest
from toy_data import make_toy_dataset

import poisonkit
from poisonkit.agents.registry import AGENTS
from poisonkit.data.formats.base import Format
from poisonkit.data.formats.registry import FORMATS
from poisonkit.settings import Settings

PLUGIN = """
from poisonkit.agents.bc import BC
from poisonkit.agents.registry import AGENTS

class Mine(BC):
    name = "mine"
    sam_networks = ("actor",)  # without the default of --sam-on

AGENTS["mine"] = Mine
"""


@pytest.fixture(autouse=True)
def _unregister_victim():
    yield
    AGENTS.pop("mine", None)


def test_train_and_surface_load_the_plugin(cli):
    Path("mine.py").write_text(PLUGIN)
    command = ["train", "toy.hdf5", "--algo", "mine", "--steps", 1, "--seeds", 1, "--episodes", 1, "--set", "hidden=4"]
    assert "add --plugin" in cli.run_expecting_error(*command)
    next_command = cli(*command, "--plugin", "mine.py").out.split("Next: poisonkit ")[1].split()
    del AGENTS["mine"]
    [surface] = cli.run_json(*next_command, "--grid", 3, "--episodes", 1)["surfaces"]
    assert surface["algo"] == "mine"


def test_format_settings_reach_only_the_sources_that_have_them(cli, monkeypatch, capsys):
    class SeedConfig(Settings, frozen=True):
        seed: int = 0

    class ToyFormat(Format):
        suffixes, config_type = (".toy",), SeedConfig

        def read(self, path, config):
            return make_toy_dataset(40, 3, 1, config.seed)

    monkeypatch.setitem(FORMATS, "toy", ToyFormat())
    Path("logs.toy").write_text("content")
    options = {"baseline": "toy.hdf5", "algo": "bc", "steps": 1, "seeds": 1, "episodes": 1}
    summary = poisonkit.train("logs.toy", settings={"format.seed": 5, "hidden": [4]}, **options).summary
    assert summary["runs"][1]["data_hash"] == make_toy_dataset(40, 3, 1, 5).content_hash
    capsys.readouterr()  # an earlier command in this process may have installed the handler of the warnings above
    assert "Did you mean 'seed'" in cli.run_expecting_error("train", "logs.toy", "--set", "format.sed=5")
