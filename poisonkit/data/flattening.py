"""Flattens dict and tuple observations into one matrix, with a name for each column."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from poisonkit.data.arrays import iterate_blocks


@dataclass(frozen=True)
class Flattened:
    values: np.ndarray  # (rows, columns), floating point
    column_names: tuple[str, ...]  # such as `observation.state[left_wrist]`
    slices: dict[str, slice]  # the columns of each leaf, by its path such as "arm/joints"


def flatten_space(value: Any, name: str, element_names: Mapping[str, Sequence[str]] | None = None) -> Flattened:
    """Join the arrays of nested dicts (in sorted key order) and tuples, each of which has one entry per row.

    `name` prefixes the column names, unless it is empty. `element_names` names the columns of a leaf, by its path.
    """
    leaves = dict(_iterate_leaves(value, ()))
    column_names: list[str] = []
    slices = {}
    for path, values in leaves.items():
        key, start = "/".join(path), len(column_names)
        label = ".".join(filter(None, (name, *path)))
        column_names += build_column_names(label, math.prod(values.shape[1:]), (element_names or {}).get(key))
        slices[key] = slice(start, len(column_names))
    return Flattened(join_columns(list(leaves.values())), tuple(column_names), slices)


def build_column_names(label: str, width: int, element_names: Sequence[str] | None = None) -> list[str]:
    """Return `label[element]` for each column. Elements are indices unless there are `width` distinct names."""
    if element_names is None or not len(set(element_names)) == len(element_names) == width:
        element_names = [str(index) for index in range(width)]
    return [make_printable(f"{label}[{element}]") for element in element_names]


def make_printable(name: str) -> str:
    return name if name.isprintable() else repr(name)[1:-1]


def join_columns(arrays: Sequence[np.ndarray]) -> np.ndarray:
    """Return a new matrix of `arrays` side by side, in the narrowest float dtype that holds them all."""
    dtype = np.result_type(np.float32, *(values.dtype for values in arrays))
    matrices = [values.reshape(len(values), -1) for values in arrays]
    joined = np.empty((len(matrices[0]), sum(matrix.shape[1] for matrix in matrices)), dtype)
    for rows in iterate_blocks(joined):  # a block stays in the CPU cache while its columns are written
        np.concatenate([matrix[rows] for matrix in matrices], axis=1, out=joined[rows])
    return joined


def _iterate_leaves(value: Any, path: tuple[str, ...]) -> Iterator[tuple[tuple[str, ...], np.ndarray]]:
    if isinstance(value, Mapping | tuple):
        for key in sorted(value) if isinstance(value, Mapping) else range(len(value)):
            yield from _iterate_leaves(value[key], (*path, str(key)))
    else:
        yield path, np.asarray(value)
