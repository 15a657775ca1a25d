"""Fork and join of CUDA streams. Under graph capture they become parallel branches."""

from collections.abc import Callable, Sequence

import torch


def run_concurrently(tasks: Sequence[Callable[[], None]], device: torch.device) -> None:
    """Run each task on a stream of its own. The tasks must not allocate or free tensors."""
    if device.type != "cuda":  # Triton's interpreter
        for task in tasks:
            task()
        return
    with torch.cuda.device(device):
        current = torch.cuda.current_stream()
        others = [torch.cuda.Stream() for _ in tasks[1:]]
        for stream in others:
            stream.wait_stream(current)
        for stream, task in zip([current, *others], tasks, strict=True):
            with torch.cuda.stream(stream):
                task()
        for stream in others:
            current.wait_stream(stream)
