"""Keeps a caller's process-wide PyTorch settings from changing or breaking a result."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

import torch


@contextmanager
def use_default_torch_settings() -> Iterator[None]:
    """A context or a decorator: exact float32 on the CPU by default, with gradients enabled."""
    with ExitStack() as stack:
        stack.callback(torch.set_default_dtype, torch.get_default_dtype())
        torch.set_default_dtype(torch.float32)
        for settings in (torch.backends.cuda.matmul, torch.backends.mkldnn.matmul):  # type: ignore[attr-defined]
            stack.callback(setattr, settings, "fp32_precision", settings.fp32_precision)
        with suppress(RuntimeError):  # the caller has set `fp32_precision` itself, which is restored above
            stack.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
        torch.set_float32_matmul_precision("highest")
        if torch.get_default_device().type != "cpu":  # this context slows every operator
            stack.enter_context(torch.device("cpu"))
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.enable_grad())
        for device_type in ("cpu", "cuda"):
            stack.enter_context(torch.autocast(device_type, enabled=False))
        yield
