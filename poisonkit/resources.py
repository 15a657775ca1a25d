"""The memory and cores that this process may use, within the limits of its cgroups and its Slurm job."""

import math
import os
from collections.abc import Iterator
from pathlib import Path

import psutil

CGROUP_ROOT = Path("/sys/fs/cgroup")
CGROUP_MEMBERSHIP = Path("/proc/self/cgroup")
# The limit's file, the usage's file, and the prefix of the keys in memory.stat: for cgroup v2, then v1.
CGROUP_MEMORY_FILES = (
    ("memory.max", "memory.current", ""),
    ("memory.high", "memory.current", ""),
    ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
)


def get_total_memory() -> int:
    return min(limit for limit, _ in _list_memory_limits())


def get_available_memory(process_limit: int | None = None) -> int:
    """In bytes. `process_limit` is a further limit on this process, such as a Dask worker's."""
    return max(0, min(limit - usage for limit, usage in _list_memory_limits(process_limit)))


def get_core_limit() -> int | None:
    """The smallest of the CPU quotas and Slurm's allocation, rounded up; None if there is neither."""
    limits = [_read_variable("SLURM_CPUS_PER_TASK") or _read_variable("SLURM_CPUS_ON_NODE")]
    for directory in _list_cgroups("cpu"):
        values = _read_words(directory / "cpu.max") or [
            *_read_words(directory / "cpu.cfs_quota_us"),
            *_read_words(directory / "cpu.cfs_period_us"),
        ]
        if len(values) == 2 and values[0].isdecimal():  # "max" and "-1" mean no quota
            limits.append(math.ceil(int(values[0]) / int(values[1])))
    return min(filter(None, limits), default=None)


def limit_thread_count() -> None:
    """Call before importing PyTorch or NumPy, which size their thread pools by the host's cores."""
    limit = get_core_limit()
    if limit and limit < (psutil.cpu_count(logical=False) or 1):
        os.environ.setdefault("OMP_NUM_THREADS", str(limit))


def _list_memory_limits(process_limit: int | None = None) -> Iterator[tuple[int, int]]:
    """Each limit with the usage that counts against it, in bytes."""
    host = psutil.virtual_memory()
    yield host.total, host.total - host.available
    slurm_mebibytes = _read_variable("SLURM_MEM_PER_NODE") or (
        _read_variable("SLURM_MEM_PER_CPU") * _read_variable("SLURM_CPUS_ON_NODE")
    )
    for limit in filter(None, (process_limit, slurm_mebibytes * 2**20)):
        yield limit, psutil.Process().memory_info().rss
    for directory in _list_cgroups("memory"):
        for limit_file, usage_file, prefix in CGROUP_MEMORY_FILES:
            if limit := _read_integer(directory / limit_file):
                words = _read_words(directory / "memory.stat")
                statistics = dict(zip(words[::2], words[1::2], strict=False))
                # Usage includes the page cache, which the kernel reclaims before it kills a process.
                cached = sum(int(statistics.get(f"{prefix}{key}", 0)) for key in ("active_file", "inactive_file"))
                yield limit, _read_integer(directory / usage_file) - cached


def _list_cgroups(controller: str) -> Iterator[Path]:
    """This process's cgroup and its ancestors, whose limits also apply. A container may mount only the root."""
    for line in _read_text(CGROUP_MEMBERSHIP).splitlines():
        _, controllers, name = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            mount, group = CGROUP_ROOT / (controllers and controller), Path(name.lstrip("/"))
            yield from (mount / path for path in (group, *group.parents))


def _read_text(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:  # which files exist depends on the system, the cgroup version and the enabled controllers
        return ""


def _read_words(path: Path) -> list[str]:
    return _read_text(path).split()


def _read_integer(path: Path) -> int:
    return _parse_integer(_read_text(path))


def _read_variable(name: str) -> int:
    return _parse_integer(os.environ.get(name, ""))


def _parse_integer(text: str) -> int:
    """0 for a value that is missing or unlimited."""
    return int(text) if text.strip().isdecimal() else 0
