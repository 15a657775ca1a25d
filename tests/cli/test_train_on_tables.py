import csv
from pathlib import Path

import numpy as np

MAP = ["--map", "observations=angle,speed", "--map", "actions=torque"]


def write_episode_files(directory):
    """Ten episodes with no rewards, in columns that have no usual name."""
    directory.mkdir(parents=True)
    for episode, states in enumerate(np.random.default_rng(0).normal(size=(10, 30, 2))):
        rows = np.column_stack([states, 500 + 40 * states[:, 0]])
        np.savetxt(directory / f"{episode}.csv", rows, delimiter=",", header="angle,speed,torque", comments="")


def test_train_clones_mapped_tables_without_rewards(cli):
    write_episode_files(Path("logs"))
    output = cli("train", "logs", *MAP, "--steps", 150, "--seeds", 1, "--set", "hidden=16", "--set", "actor_lr=0.02")
    assert "Held out from training: 1 episode (30 rows)" in " ".join(output.out.split())
    [run] = csv.DictReader(Path("logs-bc/runs.csv").read_text().splitlines())
    assert float(run["held_out_error"]) < 0.2
    assert "no rewards" in cli("pretrain", "logs", *MAP, code=2).err


def test_a_study_reads_a_mapped_directory_beside_its_file(cli):
    write_episode_files(Path("project/logs"))
    text = """
        datasets = ["logs"]
        map = { observations = "angle,speed", actions = ["torque"] }
        seeds = 1
        steps = 1
        suites = []
        attacks = [{ method = "random" }]
        victims = [{ algo = "bc", hidden = [4] }]
    """
    Path("project/study.toml").write_text(text.replace("random", "pgd"))
    assert "critic from rewards" in cli("study", "project/study.toml", code=2).err
    assert not Path("study-study").exists()
    Path("project/study.toml").write_text(text)
    output = cli("study", "project/study.toml")
    assert "held-out action error" in output.out
    assert "audit project/logs --map" in " ".join((output.out + output.err).split())
