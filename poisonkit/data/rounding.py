"""Distinguishes a column that varies from one that holds a constant plus floating-point rounding error."""

import numpy as np

from poisonkit.data.arrays import compute_moments, is_representable

# The largest range that is rounding error, relative to the values. float32 has fewer digits, so its margin is smaller.
FLOAT32_TOLERANCE = 4 * float(np.finfo(np.float32).eps)
FLOAT64_TOLERANCE = 256 * float(np.finfo(np.float64).eps)
CANCELLATION_BITS = 8  # the significant bits that a difference of equal quantities may keep


def is_rounding_error(low: float, high: float, column: np.ndarray) -> bool:
    """Return whether `low` and `high` are equal at the precision of `column`.

    The precision is inferred from the values, because datasets with equal values and different dtypes must give equal
    results. Integers are exact, even if float32 holds them.
    """
    difference, magnitude = float(high) - float(low), min(abs(float(low)), abs(float(high)))
    if difference <= FLOAT64_TOLERANCE * magnitude:
        return True
    if difference <= FLOAT32_TOLERANCE * magnitude:
        return is_representable(column, np.float32) and bool(np.any(column % 1))
    return max(abs(low), abs(high)) <= FLOAT32_TOLERANCE and _is_cancellation_error(column)


def _is_cancellation_error(column: np.ndarray) -> bool:
    """Return whether all values are small multiples of one power of 2, as those of `cos(x)**2 + sin(x)**2 - 1` are."""
    _, exponent = np.frexp(np.abs(column).max())
    return not np.any(np.ldexp(column, CANCELLATION_BITS - exponent) % 1)


def compute_mean_and_std(*arrays: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Pool equally long `arrays` by column, in float64. The std is 0 where the only variation is rounding error."""
    tables = [values.reshape(len(values), -1) for values in arrays]
    means, stds = np.array([compute_moments(table) for table in tables]).swapaxes(0, 1)
    with np.errstate(over="ignore", invalid="ignore"):
        mean, std = means.mean(axis=0), np.sqrt(np.square(stds).mean(axis=0) + means.var(axis=0))
    for index in np.flatnonzero((std > 0) & (std <= FLOAT32_TOLERANCE * np.maximum(np.abs(mean), 1))):
        column = np.concatenate([table[:, index] for table in tables])
        if is_rounding_error(column.min(), column.max(), column):
            std[index] = 0
    return mean.reshape(arrays[0].shape[1:]), std.reshape(arrays[0].shape[1:])
