"""Replays updates as CUDA graphs, so that the host launches no single kernel."""

from collections.abc import Callable, Sequence

import torch

CYCLES_PER_GRAPH = 10  # launching a graph costs several microseconds of GPU time, which these cycles share
STEPS_PER_EVENT = 500  # the host runs at most twice as many steps ahead, so that Ctrl-C and progress bars stay prompt


class CapturedSteps:
    """`steps` has one update for each phase of a cycle. Capturing runs each once, which changes the state."""

    def __init__(self, steps: Sequence[Callable[[], None]], device: torch.device) -> None:
        self._steps = steps  # a graph holds raw addresses, so the tensors of `steps` must live as long as it does
        self._device = device
        self._last_event: torch.cuda.Event | None = None
        with torch.cuda.device(device):
            stream, pool = torch.cuda.Stream(), torch.cuda.graph_pool_handle()
            stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(stream):
                for step in steps:  # libraries allocate and compile on their first calls, which must not be captured
                    step()
            torch.cuda.current_stream().wait_stream(stream)
            self._graphs = [torch.cuda.CUDAGraph() for _ in range(len(steps) + 1)]
            sequences = [*([step] for step in steps), list(steps) * CYCLES_PER_GRAPH]
            for graph, sequence in zip(self._graphs, sequences, strict=True):
                with torch.cuda.graph(graph, pool, stream, capture_error_mode="thread_local"):
                    for step in sequence:
                        step()

    def run_steps(self, start: int, stop: int) -> None:
        """Launch steps `start` to `stop`, and wait for those of the call before."""
        period = len(self._steps)
        with torch.cuda.device(self._device):
            while start < stop:
                is_long = start % period == 0 and stop - start >= period * CYCLES_PER_GRAPH
                self._graphs[-1 if is_long else start % period].replay()
                start += period * CYCLES_PER_GRAPH if is_long else 1
            previous, self._last_event = self._last_event, torch.cuda.current_stream().record_event()
        if previous:
            previous.synchronize()
