"""A study on a Dask cluster with Dask's default settings."""

import multiprocessing
from pathlib import Path

import gymnasium
import pytest
import torch
from gymnasium.envs.registration import EnvSpec
from toy_data import make_toy_dataset

import poisonkit
from poisonkit.agents.bc import BC
from poisonkit.agents.registry import AGENTS
from poisonkit.errors import PoisonkitError
from poisonkit.plugin_loader import load_plugins
from poisonkit.runs.cluster import client as cluster_client
from poisonkit.sim.workers import get_worker_count

distributed = pytest.importorskip("distributed")

STUDY = """
datasets = ["toy.npz"]
env = "Mine-v0"
seeds = 2
steps = 4
episodes = 1
victims = [{ vary.algo = ["mine", "from-file"], hidden = [4] }]
"""
PLUGIN = """
from poisonkit.agents.bc import BC
from poisonkit.agents.registry import AGENTS

class FromFile(BC):
    name = "from-file"

AGENTS["from-file"] = FromFile
"""
OPTIONS = {"host": "127.0.0.1", "dashboard_address": None, "scheduler_kwargs": {"dashboard_address": "127.0.0.1:0"}}


@pytest.fixture(autouse=True)
def _register_in_client(tmp_path, monkeypatch):
    class Mine(BC):
        name = "mine"

        def objectives(self, batch, step):
            if len(batch.s) > 1:
                raise torch.OutOfMemoryError
            return super().objectives(batch, step)

    monkeypatch.chdir(tmp_path)
    spec = EnvSpec("Mine-v0", gymnasium.spec("Pendulum-v1").entry_point, max_episode_steps=9)
    monkeypatch.setitem(gymnasium.registry, "Mine-v0", spec)
    monkeypatch.setitem(AGENTS, "mine", Mine)
    poisonkit.save(make_toy_dataset(50, 3, 1), "toy.npz")
    Path("study.toml").write_text(STUDY)
    Path("plugin.py").write_text(PLUGIN)
    load_plugins("plugin.py")
    Path("plugin.py").unlink()  # a worker may not see the client's files
    yield
    del AGENTS["from-file"]


def test_worker_trains_the_clients_plug_ins_and_splits_on_a_memory_error():
    expected = [run["return"] for run in poisonkit.study("study.toml", out="local")["runs"]]
    with (
        distributed.LocalCluster(n_workers=1, threads_per_worker=2, **OPTIONS) as local,
        distributed.Client(local, set_as_default=False) as client,
    ):
        runs = poisonkit.study("study.toml", scheduler=local.scheduler_address)["runs"]
        assert [run["return"] for run in runs] == pytest.approx(expected)
        assert not client.submit(lambda: multiprocessing.current_process().daemon).result()
    assert poisonkit.load_policy(runs[0]["policy"]).record["execution"]["threads"] == min(2, get_worker_count())


def test_cluster_without_workers_times_out(monkeypatch):
    monkeypatch.setattr(cluster_client, "WORKER_TIMEOUT_SECONDS", 0)
    with distributed.LocalCluster(n_workers=0, **OPTIONS) as local, pytest.raises(PoisonkitError, match="no worker"):
        poisonkit.study("study.toml", scheduler=local.scheduler_address)


def test_scheduler_without_poisonkit_is_refused_before_any_work(monkeypatch):
    def raise_import_error(payload):
        raise ModuleNotFoundError("No module named 'poisonkit'")

    with distributed.LocalCluster(n_workers=0, **OPTIONS) as local:
        monkeypatch.setitem(local.scheduler.handlers, "run_function", lambda **message: raise_import_error(message))
        with pytest.raises(PoisonkitError, match="cannot import poisonkit"):
            poisonkit.study("study.toml", scheduler=local.scheduler_address)
    assert not Path("study-study").exists()
