"""Whether a learning curve is still rising at its end, so that a comparison would change with more steps."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import msgspec
import numpy as np

MIN_RELATIVE_RISE = 0.1


class FinalRise(msgspec.Struct, frozen=True):
    """The mean returns at the start and the end of the last two evaluation intervals."""

    from_step: int
    from_return: float
    to_return: float


def find_final_rise(curves: Iterable[Sequence[Mapping[str, Any]]], min_return: float) -> FinalRise | None:
    """A rise must hold for most `curves`, and exceed `MIN_RELATIVE_RISE` of |final return - `min_return`|."""
    evaluated = [[point for point in curve if point.get("return") is not None] for curve in curves]
    evaluated = [curve for curve in evaluated if len(curve) >= 3]
    if not evaluated:
        return None
    earlier, final = (np.array([curve[index]["return"] for curve in evaluated]) for index in (-3, -1))
    threshold = MIN_RELATIVE_RISE * abs(final.mean() - min_return)
    if (final > earlier).mean() <= 0.5 or (final - earlier).mean() <= threshold:
        return None
    return FinalRise(evaluated[0][-3]["step"], float(earlier.mean()), float(final.mean()))
