"""Tile sizes. They depend on shapes alone, never on a timing, so that a resumed run rounds as before."""

from collections.abc import Callable
from typing import NamedTuple

MAX_BLOCK_SIZE = 128
MIN_LARGE_OUTPUT_COUNT = 2**20  # of one product, summed over networks
MAX_SPLITS_TIMES_NETWORKS = 32


class Tiling(NamedTuple):
    block_m: int
    block_n: int
    block_k: int
    warp_count: int
    stage_count: int

    def launch_kernel(self, kernel: Callable[..., object], *arguments: object) -> None:
        kernel(*arguments, num_warps=self.warp_count, num_stages=self.stage_count)


def select_layer_tiling(output_count: int) -> Tiling:
    return Tiling(128, 128, 32, 8, 3) if output_count >= MIN_LARGE_OUTPUT_COUNT else Tiling(64, 32, 128, 4, 2)


def select_weight_gradient_tiling(output_count: int) -> Tiling:
    return Tiling(128, 128, 64, 8, 3) if output_count >= MIN_LARGE_OUTPUT_COUNT else Tiling(64, 64, 64, 4, 4)


def select_split_count(network_count: int, row_count: int) -> int:
    """Slices of the batch whose weight gradients are computed apart: a long sum for few networks underfills a GPU."""
    return max(1, min(row_count // 512, MAX_SPLITS_TIMES_NETWORKS // network_count))
