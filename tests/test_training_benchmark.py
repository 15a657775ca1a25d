"""The training benchmark's protocol and arithmetic, with small scripts in place of the peers."""

import json
import sys
from contextlib import ExitStack

import pytest
import torch

from benchmarks import peer_protocol, training
from benchmarks.measure import Options
from benchmarks.peer_protocol import REPLY_PREFIX, Worker
from benchmarks.training_cases import Case, select_cases

BC_PARAMETER_COUNT = 18 * 256 + 257 * 256 + 257 * 6


def build_script(*replies, ending="sys.stdin.read()"):
    output = "\n".join(["a log line", *(REPLY_PREFIX + json.dumps(reply) for reply in replies)])
    return f"import sys; print({output!r}, flush=True); {ending}"


def measure_scripts(**scripts):
    with ExitStack() as stack:
        workers = {name: Worker([sys.executable, "-c", script], None, 120) for name, script in scripts.items()}
        for worker in workers.values():
            stack.callback(worker.stop_process)
            worker.wait_until_ready()
        return training.measure_case(Case("bc", 1), workers, 1)


def test_ratios_are_paired_by_window_with_the_faster_jax_peer():
    row = training.summarize_rates({"poisonkit": [60, 40, 90], "unifloral": [10, 99, 10], "jax_corl": [20, 20, 15]})
    assert (row["steps_per_second"], row["faster_jax_peer"], row["d3rlpy_ratio"]) == (60, "jax_corl", None)
    assert (row["jax_ratio"], row["jax_ratio_min"], row["jax_ratio_max"]) == (3, 2, 6)


def test_call_rate_counts_every_call(monkeypatch):
    call_counts = []
    monkeypatch.setattr(peer_protocol.time, "perf_counter", lambda: sum(call_counts) / 8)
    assert peer_protocol.measure_call_rate(call_counts.append, 2) == 8
    assert call_counts == [1, 15]


@pytest.mark.parametrize(
    ("script", "expected_error"),
    [
        (build_script(ending="sys.exit(3)"), "exit status 3"),
        (build_script({}, 999, ending="sys.exit(4)"), "exit status 4"),
        (build_script({"parameter_count": 5}), f"5 parameters, expected {BC_PARAMETER_COUNT}"),
    ],
    ids=["at start-up", "between windows", "other network"],
)
def test_failed_peer_is_reported_and_other_rates_are_kept(script, expected_error):
    row = measure_scripts(
        poisonkit=build_script({}, *[30] * 5),
        unifloral=script,
        jax_corl=build_script({"parameter_count": BC_PARAMETER_COUNT}, *[10] * 5),
    )
    assert row["errors"] == f"unifloral: {expected_error}"
    assert (row["unifloral_steps_per_second"], row["jax_ratio"]) == (None, 3)


def test_unresponsive_worker_fails_after_the_timeout():
    worker = Worker([sys.executable, "-c", build_script()], None, 0.01)
    worker.wait_until_ready()
    assert worker.error == "no reply within the timeout of 0.01 seconds"
    assert worker.measure_rate(1) is None


def test_unifloral_cql_is_compared_only_at_its_own_sample_count():
    cases = select_cases(Options(torch.device("cpu"), 1, algos=["cql"], members=[8]))
    assert {case.variant: case.list_peers() for case in cases} == {
        "default": ["jax_corl"],
        "one-sample": ["unifloral", "jax_corl"],
    }
