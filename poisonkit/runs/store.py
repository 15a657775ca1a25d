"""The files of finished runs in the output directory of `train` or `study`.

runs/NAME/result.json          written last: the run is finished once it exists
runs/NAME/policy.safetensors
runs/NAME/KEY-VALUE.json       an evaluator's metrics, for other parameters than those in result.json
pending/                       see plans.py
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from poisonkit.agents.policy import Policy
from poisonkit.errors import PoisonkitError
from poisonkit.evaluate.base import Metrics
from poisonkit.filesystem import acquire_lock
from poisonkit.runs.json_files import read_json, report_damaged_file, write_json
from poisonkit.runs.results import RunResult


@contextmanager
def open_store(directory: Path) -> Iterator[Store]:
    """Create and lock `directory`."""
    try:
        for part in (".poisonkit", "runs", "pending"):
            (directory / part).mkdir(parents=True, exist_ok=True)
        lock = acquire_lock(directory / ".poisonkit" / "lock", timeout=0)
    except TimeoutError:
        marker = directory / ".poisonkit" / "lock.soft"
        remedy = f" If that process has ended, delete {marker}." if marker.exists() else ""
        raise PoisonkitError(
            f"Another process has locked {directory}. Wait for it, or give another output directory.{remedy}"
        ) from None
    except OSError as error:
        raise PoisonkitError(f"Cannot write in {directory}: {error.strerror}. Give another output directory.") from None
    with lock:
        yield Store(directory)


@dataclass(frozen=True)
class Store:
    directory: Path

    @property
    def pending_directory(self) -> Path:
        return self.directory / "pending"

    def is_finished(self, run_name: str) -> bool:
        return self._get_result_path(run_name).exists() and (
            self.get_policy_path(run_name).exists() or self.load_result(run_name).diverged
        )

    def get_policy_path(self, run_name: str) -> Path:
        return self._get_result_path(run_name).with_name("policy.safetensors")

    def save_result(self, run_name: str, result: RunResult, policy: Policy | None) -> None:
        path = self._get_result_path(run_name)
        path.parent.mkdir(exist_ok=True)
        for stale_path in path.parent.glob("*.json"):  # of a policy that was deleted
            stale_path.unlink()
        if policy:
            policy.save(self.get_policy_path(run_name))
        write_json(path, {key: value for key, value in result.to_document().items() if key != "policy"})

    def load_result(self, run_name: str) -> RunResult:
        path = self._get_result_path(run_name)
        document = read_json(path)
        policy_path = None if document.get("diverged") else str(self.get_policy_path(run_name))
        with report_damaged_file(path):
            return RunResult.from_document(document | {"policy": policy_path})

    def save_metrics(self, run_name: str, parameters: Mapping[str, int | str], metrics: Metrics) -> None:
        write_json(self._get_metrics_path(run_name, parameters), metrics)

    def load_metrics(self, run_name: str, parameters: Mapping[str, int | str]) -> Metrics | None:
        path = self._get_metrics_path(run_name, parameters)
        return read_json(path) if path.exists() else None

    def _get_metrics_path(self, run_name: str, parameters: Mapping[str, int | str]) -> Path:
        stem = "-".join(f"{key}-{value}" for key, value in parameters.items())
        return self._get_result_path(run_name).with_name(f"{stem}.json")

    def _get_result_path(self, run_name: str) -> Path:
        return self.directory / "runs" / run_name / "result.json"
