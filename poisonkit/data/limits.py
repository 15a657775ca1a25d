"""Size limits on input files. Each is checked from the headers, before any array is read."""

import math
from collections.abc import Iterable

from poisonkit.data.layout import Column
from poisonkit.errors import PoisonkitError
from poisonkit.resources import get_total_memory

MAX_ROWS = 100_000_000
MAX_WIDTH = 4096
MAX_BYTES = 64 * 2**30
MAX_KEYS = 10_000
MAX_EPISODES = 1_000_000  # in a Minari dataset
MAX_RECORD_BYTES = 16 * 2**20  # a manifest, or Minari's metadata
# Deflate's maximum ratio is 1032, so arrays that exceed this multiple of the file size were never written.
MAX_EXPANSION = 1100
EXPANSION_EXEMPT_BYTES = 2**20
MEMORY_EXEMPT_BYTES = 2**20  # finding the machine's memory takes longer than reading a smaller file


def require_at_most(count: int, limit: int, unit: str, name: str) -> None:
    if count > limit:
        raise PoisonkitError(f"{name} has {count:,} {unit}, and the limit is {limit:,}. Use a smaller part of it.")


def count_bytes(columns: Iterable[Column]) -> int:
    return sum(math.prod(column.shape) * column.dtype.itemsize for column in columns)


def require_plausible_size(declared_bytes: int, file_bytes: int, name: str) -> None:
    if declared_bytes > EXPANSION_EXEMPT_BYTES + MAX_EXPANSION * file_bytes:
        raise PoisonkitError(
            f"{name} declares {declared_bytes:,} bytes of arrays in a file of {file_bytes:,} bytes, so they were "
            "never written. Export or download it again."
        )
    require_at_most(declared_bytes, MAX_BYTES, "bytes of arrays", name)


def require_memory_for(byte_count: int, name: str) -> None:
    if byte_count > MEMORY_EXEMPT_BYTES:
        require_at_most(byte_count, get_total_memory(), "bytes to hold in this machine's memory", name)
