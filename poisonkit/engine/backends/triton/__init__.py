"""Triton kernels for NVIDIA GPUs: float16 matrix operands, with float32 accumulation, weights and optimizer."""
