"""Which library computes a CPU's float32 matrix products.

PyTorch gives them to MKL, which runs at half of oneDNN's speed on AMD's CPUs with AVX-512. Its only switch to oneDNN
is permission to round to bfloat16, which oneDNN takes up on AMX alone: elsewhere the products stay float32.
"""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache

import torch


def select_fastest_float32_matmul() -> AbstractContextManager[None]:
    return _use_onednn() if _is_onednn_full_precision() else nullcontext()


@contextmanager
def _use_onednn() -> Iterator[None]:
    settings = torch.backends.mkldnn.matmul  # type: ignore[attr-defined]
    before, settings.fp32_precision = settings.fp32_precision, "bf16"
    try:
        yield
    finally:
        settings.fp32_precision = before


@cache
def _is_onednn_full_precision() -> bool:
    if not torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported():
        return False
    # A later oneDNN may round on more CPUs, and would then lose this last bit.
    x = torch.full((2, 256, 256), 1 + torch.finfo(torch.float32).eps)
    with _use_onednn():
        return torch.equal(torch.bmm(x, torch.eye(256).repeat(2, 1, 1)), x)
