"""The line protocol between the training benchmark and the processes that it times. Needs only the standard library.

A worker gets its request as JSON in its only argument, and replies once it has started up. Each line of its input is
then a duration in seconds, to which it replies with its rate over a window of about that length.
"""

import json
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from queue import Empty, SimpleQueue
from types import SimpleNamespace
from typing import Any

REPLY_PREFIX = "benchmark-reply "  # peers log to standard output too


def read_request() -> SimpleNamespace:
    return SimpleNamespace(**json.loads(sys.argv[1]))


def serve_windows(run_calls: Callable[[int], object], steps_per_call: int, description: Mapping[str, Any]) -> None:
    """`run_calls(n)` must start n calls and wait for the device. `steps_per_call` is summed over members."""
    _send_reply(description)
    for line in sys.stdin:
        _send_reply(measure_call_rate(run_calls, float(line)) * steps_per_call)


def measure_call_rate(run_calls: Callable[[int], object], seconds: float) -> float:
    """Calls per second. The first call sizes the rest, which run with no synchronization between them."""
    started = time.perf_counter()
    run_calls(1)
    call_count = max(1, round(seconds / (time.perf_counter() - started)))
    if call_count > 1:
        run_calls(call_count - 1)
    return call_count / (time.perf_counter() - started)


def _send_reply(value: object) -> None:
    print(REPLY_PREFIX + json.dumps(value), flush=True)


class Worker:
    """A process that calls `serve_windows`. After a failure it has an `error`, and every reply is None."""

    def __init__(self, command: list[str], environment: Mapping[str, str] | None, timeout: float) -> None:
        self.error: str | None = None
        self.description: dict[str, Any] | None = None
        self._timeout, self._start_up_deadline = timeout, time.monotonic() + timeout
        self._replies: SimpleQueue[str | None] = SimpleQueue()
        self._process = subprocess.Popen(
            command, env=environment, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, errors="replace"
        )
        threading.Thread(target=self._read_replies, daemon=True).start()

    def wait_until_ready(self) -> None:
        if self.description is None:
            self.description = self._read_reply(max(0, self._start_up_deadline - time.monotonic()))

    def measure_rate(self, seconds: float) -> float | None:
        if self.error is None:
            with suppress(BrokenPipeError):  # `_read_reply` reports the exit status
                print(seconds, file=self._process.stdin, flush=True)
        return self._read_reply(seconds + self._timeout)

    def record_failure(self, error: str) -> None:
        self.error = error
        self.stop_process()

    def stop_process(self) -> None:
        self._process.kill()
        self._process.wait()
        with suppress(BrokenPipeError):
            self._process.stdin.close()

    def _read_replies(self) -> None:
        with self._process.stdout as output:
            for line in output:
                if line.startswith(REPLY_PREFIX):
                    self._replies.put(line.removeprefix(REPLY_PREFIX))
        self._replies.put(None)

    def _read_reply(self, timeout: float) -> Any:
        if self.error is not None:
            return None
        try:
            reply = self._replies.get(timeout=timeout)
        except Empty:
            return self.record_failure(f"no reply within the timeout of {self._timeout:g} seconds")
        return self.record_failure(f"exit status {self._process.wait()}") if reply is None else json.loads(reply)
