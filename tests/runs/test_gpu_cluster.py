"""The local cluster for several GPUs, with workers that compute on the CPU."""

import os

import pytest
import torch

from poisonkit.errors import PoisonkitError
from poisonkit.runs.cluster import client, gpus

CUDA = torch.device("cuda")


@pytest.mark.parametrize(
    ("name", "gpu_count", "visible", "expected"),
    [
        ("auto", 2, "", ["0", "1"]),
        ("cuda", 2, "5, GPU-a1,-1", ["5", "GPU-a1"]),
        ("cuda:1", 2, "", []),
        ("auto", 1, "", []),
    ],
)
def test_each_visible_gpu_gets_a_worker(monkeypatch, name, gpu_count, visible, expected):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: gpu_count)
    monkeypatch.setattr(gpus, "find_spec", lambda name: True)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert gpus.list_parallel_gpus(name, CUDA) == expected


def test_without_dask_one_gpu_is_used_with_a_notice(monkeypatch, caplog):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    monkeypatch.setattr(gpus, "find_spec", lambda name: None)
    assert gpus.list_parallel_gpus("auto", CUDA) == []
    assert "one of 4 GPUs" in caplog.text


def test_workers_see_one_gpu_each_and_their_loss_is_an_error(monkeypatch):
    pytest.importorskip("distributed")
    pytest.importorskip("cryptography")
    monkeypatch.setattr(client, "WAIT_INTERVAL_SECONDS", 0.05)
    with gpus.start_gpu_cluster(["3", "7"], "cpu") as started:
        visible = started.client.run(os.getenv, "CUDA_VISIBLE_DEVICES")
        assert sorted(visible.values()) == ["3", "7"]
        assert all(address.startswith("tls://127.0.0.1:") for address in visible)
        started.client.retire_workers(list(visible), close_workers=True)
        with pytest.raises(PoisonkitError, match="no worker left"):
            started.run_task(os.getpid)
