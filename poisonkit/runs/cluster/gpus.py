"""A Dask cluster on this machine, with one worker process for each GPU."""

import os
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from importlib.util import find_spec

import psutil
import torch

from poisonkit.progress import logger
from poisonkit.resources import get_available_memory
from poisonkit.runs.cluster.client import Cluster
from poisonkit.sim.workers import get_worker_count

HOST = "127.0.0.1"
STARTUP_TIMEOUT_SECONDS = 60.0


def list_parallel_gpus(device_name: str, device: torch.device) -> list[str]:
    """The value of CUDA_VISIBLE_DEVICES for each worker; empty if the study trains in this process."""
    gpu_count = torch.cuda.device_count() if device_name in ("auto", "cuda") and device.type == "cuda" else 0
    if gpu_count < 2:
        return []
    if not (find_spec("distributed") and find_spec("cryptography")):
        logger.warning("Using one of %d GPUs. To use all, install poisonkit with its `cluster` extra.", gpu_count)
        return []
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    return [name.strip() for name in visible.split(",")][:gpu_count] if visible else list(map(str, range(gpu_count)))


@contextmanager
def start_gpu_cluster(gpus: Sequence[str], device_name: str) -> Iterator[Cluster]:
    """Workers are plain subprocesses: Dask's own launcher would import the caller's script again in each."""
    import dask
    from distributed import Client, LocalCluster, Security

    logger.info("Starting a Dask worker for each of %d GPUs.", len(gpus))
    security = Security.temporary()  # without TLS, any user of this machine could run code through the scheduler
    credentials = {"CA_FILE": security.tls_ca_file, "WORKER__CERT": security.tls_worker_cert}
    credentials |= {"WORKER__KEY": security.tls_worker_key}
    environment = os.environ | {f"DASK_DISTRIBUTED__COMM__TLS__{key}": value for key, value in credentials.items()}
    environment |= {"DASK_LOGGING__DISTRIBUTED": "error", "PYTHONPATH": os.pathsep.join(sys.path)}
    # Nothing restarts these workers, so none may be dropped or paused while it compiles or holds a large dataset.
    environment |= {"DASK_DISTRIBUTED__WORKER__MEMORY__PAUSE": "False"}
    options = {"nthreads": max(1, get_worker_count() // len(gpus)), "memory-limit": get_available_memory() // len(gpus)}
    options_text = [f"--{key}={value}" for key, value in options.items()]
    with ExitStack() as stack:
        stack.enter_context(dask.config.set({"distributed.scheduler.worker-ttl": None}))
        scheduler_options = {"dashboard": False, "dashboard_address": f"{HOST}:0"}
        local = stack.enter_context(
            LocalCluster(n_workers=0, host=HOST, protocol="tls", security=security, scheduler_kwargs=scheduler_options)
        )
        client = stack.enter_context(Client(local, set_as_default=False))
        command = [sys.executable, "-m", "distributed.cli.dask_worker", local.scheduler_address, *options_text]
        command += ["--no-nanny", "--no-dashboard", f"--host={HOST}", f"--dashboard-address={HOST}:0"]
        command += [f"--death-timeout={STARTUP_TIMEOUT_SECONDS}"]
        processes: list[subprocess.Popen[bytes]] = []
        stack.callback(_stop_workers, processes)
        processes.extend(subprocess.Popen(command, env=environment | {"CUDA_VISIBLE_DEVICES": gpu}) for gpu in gpus)
        cluster = Cluster(client, device_name, lambda: bool(_count_running(processes)))
        deadline = time.monotonic() + STARTUP_TIMEOUT_SECONDS
        while cluster.count_workers() < _count_running(processes) and time.monotonic() < deadline:
            time.sleep(0.1)  # populations are sized by the number of workers
        yield cluster


def _count_running(processes: Sequence[subprocess.Popen[bytes]]) -> int:
    return sum(process.poll() is None for process in processes)


def _stop_workers(processes: Sequence[subprocess.Popen[bytes]]) -> None:
    """With their rollout processes. A worker's graceful exit would wait for the population that it is training."""
    for process in processes:
        if process.poll() is None:
            with suppress(psutil.NoSuchProcess):
                for child in psutil.Process(process.pid).children(recursive=True):
                    child.terminate()
            process.kill()
            process.wait()
