"""Recomputes the statistics with which LeRobot normalises features."""

import re
from collections.abc import Mapping
from typing import Any

import numpy as np

_REDUCTIONS: dict[str, Any] = {"min": np.min, "max": np.max, "mean": np.mean, "std": np.std}


def update_statistics(old: Mapping[str, Any], values: np.ndarray) -> dict[str, Any]:
    """Return the statistics of `values` that `old` has, in the same shapes. An unknown one is kept."""
    values = values.reshape(len(values), -1)
    new: dict[str, Any] = {"count": np.array(len(values))}
    with np.errstate(invalid="ignore", over="ignore"):
        new |= {name: reduce(values.astype(float), axis=0) for name, reduce in _REDUCTIONS.items()}
        if names := [name for name in old if re.fullmatch(r"q[0-9]{2}", name)]:
            quantiles = np.quantile(values.astype(float), [int(name[1:]) / 100 for name in names], axis=0)
            new |= zip(names, quantiles, strict=True)
    for name in ("min", "max"):  # integers and booleans keep their type
        if name in old and np.asarray(old[name]).dtype.kind in "biu" and values.dtype.kind in "biu":
            new[name] = new[name].astype(np.asarray(old[name]).dtype)
    return {
        name: new[name].reshape(np.shape(value)).tolist() if name in new and new[name].size == np.size(value) else value
        for name, value in old.items()
    }
