"""A format's settings reach the suggested commands, the manifest's source and a study's datasets."""

import json
import shlex
from pathlib import Path

import numpy as np
import pytest

import poisonkit

ENCODING = "--set", "format.encoding=cp1252"
STUDY = """
datasets = ["log.csv"]
seeds = 1
steps = 2
victims = [{ algo = "bc", hidden = [4] }]
"""


@pytest.fixture(autouse=True)
def _write_table(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    values = np.random.default_rng(0).normal(size=(200, 2))
    lines = [f"{index // 20},{state},{action}" for index, (state, action) in enumerate(values)]
    Path("log.csv").write_text("\n".join(["episode,obs (°C),action", *lines]), encoding="cp1252")


@pytest.mark.parametrize(("name", "has_setting"), [("copy.csv", True), ("copy.hdf5", False)])
def test_the_suggested_command_reads_the_copy(cli, name, has_setting):
    arguments = shlex.split(cli("convert", "log.csv", "--out", name, *ENCODING).out.partition("Next: poisonkit")[2])
    assert (ENCODING[1] in arguments) == has_setting
    assert "200" in cli(*arguments).out


def test_train_reads_the_clean_source_with_the_same_settings(cli):
    cli("generate", "log.csv", "--method", "random", *ENCODING)
    summary = json.loads(cli("train", "log-random.csv", "--steps", "2", "--seeds", "1", "--json", *ENCODING).out)
    assert len(summary["runs"]) == 2


def test_a_study_has_format_settings():
    Path("study.toml").write_text(f'format.encoding = "cp1252"{STUDY}')
    assert len(poisonkit.study("study.toml")["runs"]) == 1
    Path("study.toml").write_text(f'format.encodng = "cp1252"{STUDY}')
    with pytest.raises(poisonkit.PoisonkitError, match=r"format\.encodng is not a setting"):
        poisonkit.study("study.toml")
