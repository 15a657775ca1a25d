"""Blockwise array operations, which allocate no full-size temporary array."""

import hashlib
import math
from collections.abc import Iterator

import numpy as np

BLOCK_VALUES = 2**17  # small enough to stay in the CPU cache as float64


def iterate_blocks(values: np.ndarray) -> Iterator[slice]:
    step = max(1, BLOCK_VALUES // max(1, math.prod(values.shape[1:])))
    return (slice(start, start + step) for start in range(0, len(values), step))


def find_differing_rows(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return a mask of the rows whose values differ. NaN equals NaN."""
    differing = np.zeros(len(first), bool)
    for rows in iterate_blocks(first):
        a, b = first[rows], second[rows]
        unequal = a != b
        if unequal.any():
            differing[rows] = (unequal & ((a == a) | (b == b))).reshape(len(a), -1).any(axis=1)
    return differing


def find_differing_states(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Like `find_differing_rows`, at the lower precision of the two, so a state equals its cast to float32."""
    dtype = get_narrower_dtype(first, second)
    differing = np.zeros(len(first), bool)
    with np.errstate(over="ignore"):
        for rows in iterate_blocks(first):
            differing[rows] = find_differing_rows(*(each[rows].astype(dtype, copy=False) for each in (first, second)))
    return differing


def get_narrower_dtype(first: np.ndarray, second: np.ndarray) -> np.dtype:
    return min(first.dtype, second.dtype, key=lambda dtype: dtype.itemsize)


def find_finite_rows(values: np.ndarray) -> np.ndarray:
    table = values.reshape(len(values), -1)
    return np.concatenate([np.isfinite(table[rows]).all(axis=1) for rows in iterate_blocks(table)])


def freeze_array(values: np.ndarray) -> np.ndarray:
    """Make an array that nothing else refers to read-only, so that a Dataset takes it without a copy."""
    values.flags.writeable = False
    return values


def is_representable(values: np.ndarray, dtype: np.dtype | type) -> bool:
    """Return whether casting `values` to `dtype` is lossless."""
    if values.dtype == dtype:
        return True
    with np.errstate(over="ignore", invalid="ignore"):
        return not any(
            find_differing_rows(values[rows].astype(dtype), values[rows]).any() for rows in iterate_blocks(values)
        )


def hash_values(values: np.ndarray, row_mask: np.ndarray | None = None) -> bytes:
    """Return the SHA-256 of `values`, independent of their dtype. With `row_mask`, only those rows count."""
    dtype = np.dtype(bool if values.dtype == bool else "<f4" if is_representable(values, np.float32) else "<f8")
    hasher = hashlib.sha256(f"{values.shape}{dtype.str}".encode())
    for rows in iterate_blocks(values):
        block = values[rows] if row_mask is None or row_mask[rows].all() else values[rows][row_mask[rows]]
        hasher.update(np.ascontiguousarray(block, dtype).data)
    return hasher.digest()


def hash_rows(*arrays: np.ndarray) -> np.ndarray:
    """Return a 64-bit hash of each row's values in `arrays`."""
    hashes = np.zeros(len(arrays[0]), np.uint64)
    for index, values in enumerate(arrays):
        table = values.reshape(len(values), -1)
        multipliers = np.random.default_rng(index).integers(2**63, size=table.shape[1], dtype=np.uint64) * 2 + 1
        for rows in iterate_blocks(table):
            bits = (table[rows].astype(float) + 0.0).view(np.uint64)  # adding zero turns -0.0 into 0.0
            bits = (bits ^ (bits >> 32)) * multipliers
            hashes[rows] += ((bits ^ (bits >> 29)) * multipliers).sum(axis=1)
    return hashes


def compute_moments(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the mean and standard deviation of each column in float64. A constant column has exactly 0."""
    table = values.reshape(len(values), -1)
    count, mean, squares = 0, np.zeros(table.shape[1]), np.zeros(table.shape[1])
    # Subtracting the first row makes a constant column exactly zero.
    origin = table[0].astype(float)
    with np.errstate(over="ignore", invalid="ignore"):
        for rows in iterate_blocks(table):
            block = table[rows] - origin
            block_mean = np.einsum("ij->j", block) / len(block)
            block -= block_mean
            shift, fraction = block_mean - mean, len(block) / (count + len(block))
            squares += np.einsum("ij,ij->j", block, block) + shift**2 * count * fraction
            mean += shift * fraction
            count += len(block)
    return (origin + mean).reshape(values.shape[1:]), np.sqrt(squares / count).reshape(values.shape[1:])
