"""Which backend computes at a given precision."""

from importlib.util import find_spec

import torch

from poisonkit.engine.backends.base import Backend
from poisonkit.engine.backends.pytorch import PyTorchBackend

MIN_TRITON_CAPABILITY = (8, 0)


def is_triton_supported(device: torch.device) -> bool:
    is_nvidia = device.type == "cuda" and torch.version.hip is None
    return is_nvidia and torch.cuda.get_device_capability(device) >= MIN_TRITON_CAPABILITY and bool(find_spec("triton"))


def create_backend(precision: str) -> Backend:
    if precision == "float16":
        from poisonkit.engine.backends.triton.backend import TritonBackend

        return TritonBackend()
    return PyTorchBackend(torch.bfloat16 if precision == "bfloat16" else None)
