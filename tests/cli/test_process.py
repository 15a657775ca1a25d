"""The command as a process: its pipes, its arguments' encoding and its threads."""

import os
import shutil
import subprocess
import sys

import pytest
from commands import TINY
from toy_data import make_toy_arrays

import poisonkit


@pytest.mark.parametrize(("arguments", "code"), [("audit bad.npz --suite quick.toml", 1), ("datasets --json", 0)])
def test_a_closed_pipe_keeps_the_exit_code(tmp_path, arguments, code):
    (tmp_path / "quick.toml").write_text('facts = ["broken_links"]')
    poisonkit.generate(make_toy_arrays(100), method="random", rate=0.05, per_transition=True, out=tmp_path / "bad.npz")
    read_end, write_end = os.pipe()
    os.close(read_end)
    with os.fdopen(write_end, "wb") as pipe:
        command = [sys.executable, "-m", "poisonkit", *arguments.split()]
        process = subprocess.run(command, cwd=tmp_path, stdout=pipe, stderr=subprocess.PIPE, check=False)
    assert (process.returncode, process.stderr) == (code, b"")


@pytest.mark.skipif(sys.platform != "linux", reason="other systems require Unicode file names")
def test_a_file_name_that_is_not_utf8(cli, tmp_path):
    source, out = os.fsdecode(b"caf\xe9.hdf5"), os.fsdecode(b"th\xe9.hdf5")
    shutil.copy("toy.hdf5", source)
    (tmp_path / "quick.toml").write_text('facts = ["broken_links"]')
    summary = cli.run_json("generate", source, "--method", "random", "--rate", 0.05, "--per-transition", "--out", out)
    assert (summary["source"], summary["out"]) == (source, out)
    assert cli.run_json("audit", out, "--suite", "quick.toml", "--html", "page.html", code=1)["source"] == out
    assert r"th\udce9" in cli("audit", out, "--suite", "quick.toml", code=1).out
    assert cli.run_json("clean", out, "--suite", "quick.toml")["source"] == out
    assert cli.run_json("pretrain", source, "--steps", 1, *TINY)["source"] == source


THREAD_PROBE = """
import atexit, os, sys, psutil
from poisonkit.cli.main import main

psutil.cpu_count = lambda logical: 64
atexit.register(lambda: print(os.environ["OMP_NUM_THREADS"], {"numpy", "torch"} & sys.modules.keys()))
main()
"""


def test_threads_are_capped_before_numpy_and_torch_are_imported(monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    monkeypatch.setenv("SLURM_CPUS_PER_TASK", "1")
    output = subprocess.check_output([sys.executable, "-c", THREAD_PROBE, "--version"], text=True)
    assert output.splitlines()[-1] == "1 set()"
