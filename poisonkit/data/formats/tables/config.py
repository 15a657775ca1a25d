"""The settings of the table formats."""

import codecs
from typing import Literal

from poisonkit.data.column_map import MapConfig
from poisonkit.errors import PoisonkitError


class TextConfig(MapConfig, frozen=True):
    encoding: str = "utf-8"
    decimal: Literal[".", ","] | None = None  # None: detected

    def __post_init__(self) -> None:
        try:
            codecs.lookup(self.encoding)
        except LookupError:
            raise PoisonkitError(f"encoding cannot be {self.encoding!r}: give one such as cp1252 or utf-16.") from None
