import os

import pytest

from poisonkit import resources
from poisonkit.data.limits import require_memory_for
from poisonkit.errors import PoisonkitError
from poisonkit.sim.workers import get_worker_count

MIB = 2**20
CGROUP_V2 = {
    "membership": "0::/job/step",
    "job/memory.max": 100 * MIB,
    "job/memory.current": 70 * MIB,
    "job/memory.stat": f"anon {40 * MIB}\nactive_file {10 * MIB}\ninactive_file {20 * MIB}",
    "job/cpu.max": "50000 100000",
    "job/step/memory.max": "max",
    "job/step/cpu.max": "max 100000",
}
# As in Docker, where the container's cgroup is mounted as the root.
CGROUP_V1 = {
    "membership": "4:memory:/docker/abc\n2:cpu,cpuacct:/docker/abc",
    "memory/memory.limit_in_bytes": 100 * MIB,
    "memory/memory.usage_in_bytes": 70 * MIB,
    "memory/memory.stat": f"inactive_file 0\ntotal_active_file {10 * MIB}\ntotal_inactive_file {20 * MIB}",
    "cpu/cpu.cfs_quota_us": 50_000,
    "cpu/cpu.cfs_period_us": 100_000,
}


@pytest.fixture
def cgroup_root(tmp_path, monkeypatch):
    monkeypatch.setattr(resources, "CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(resources, "CGROUP_MEMBERSHIP", tmp_path / "membership")
    environment = {key: value for key, value in os.environ.items() if not key.startswith(("SLURM_", "OMP_"))}
    monkeypatch.setattr(os, "environ", environment)
    return tmp_path


@pytest.mark.parametrize("files", [CGROUP_V1, CGROUP_V2])
def test_cgroup_limits_bound_memory_and_cores(cgroup_root, files):
    for name, content in files.items():
        (cgroup_root / name).parent.mkdir(parents=True, exist_ok=True)
        (cgroup_root / name).write_text(f"{content}\n")
    assert (resources.get_total_memory(), resources.get_available_memory()) == (100 * MIB, 60 * MIB)
    assert resources.get_core_limit() == get_worker_count() == 1
    with pytest.raises(PoisonkitError, match="memory"):
        require_memory_for(101 * MIB, "logs")


@pytest.mark.parametrize("memory", [{"SLURM_MEM_PER_NODE": "6"}, {"SLURM_MEM_PER_CPU": "2"}])
def test_slurm_limits_bound_memory_and_threads(cgroup_root, monkeypatch, memory):
    monkeypatch.setattr(resources.psutil, "cpu_count", lambda logical: 64)
    resources.limit_thread_count()
    assert "OMP_NUM_THREADS" not in os.environ
    os.environ.update(memory, SLURM_CPUS_ON_NODE="3")
    resources.limit_thread_count()
    assert (resources.get_total_memory(), os.environ["OMP_NUM_THREADS"]) == (6 * MIB, "3")


def test_process_limit_counts_resident_memory(cgroup_root):
    assert resources.get_available_memory(MIB) == 0 < resources.get_available_memory()
