import pytest
import torch
from small_runs import make_small_run, run_training
from toy_data import make_toy_dataset

from poisonkit.engine.backends import cpu_matmul


@pytest.fixture
def cpu_with_bfloat16_and_no_amx(monkeypatch):
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: True)
    monkeypatch.setattr(torch.cpu, "_is_amx_tile_supported", lambda: False)
    cpu_matmul._is_onednn_full_precision.cache_clear()
    yield
    cpu_matmul._is_onednn_full_precision.cache_clear()


@pytest.mark.parametrize("shape", [(1, 256, 256, 256), (6, 256, 23, 256), (2, 1000, 256, 1), (2, 100, 750, 750)])
def test_matmul_keeps_float32_accuracy(shape):
    count, rows, inner, columns = shape
    generator = torch.Generator().manual_seed(0)
    a, b = (torch.randn(count, *size, generator=generator) for size in ((rows, inner), (inner, columns)))
    with cpu_matmul.select_fastest_float32_matmul():
        product = torch.bmm(a, b)
    # Factors rounded to bfloat16 would be off by 0.01 and more.
    torch.testing.assert_close(product.double(), a.double() @ b.double(), atol=5e-4, rtol=0)


def test_a_library_that_would_round_is_not_used(cpu_with_bfloat16_and_no_amx, monkeypatch):
    monkeypatch.setattr(torch, "bmm", lambda a, b: (a.bfloat16().double() @ b.bfloat16().double()).float())
    with cpu_matmul.select_fastest_float32_matmul():
        assert torch.backends.mkldnn.matmul.fp32_precision != "bf16"


def test_training_leaves_the_callers_precision_as_it_was():
    setting = torch.backends.mkldnn.matmul
    before, setting.fp32_precision = setting.fp32_precision, "ieee"
    try:
        run_training(make_small_run(make_toy_dataset(200)))
        assert setting.fp32_precision == "ieee"
    finally:
        setting.fp32_precision = before
