"""The trigger of a backdoor, as a manifest records it."""

from typing import Annotated

import msgspec
import numpy as np

from poisonkit.data.dataset import Dataset
from poisonkit.data.sources.manifest import iterate_history
from poisonkit.errors import PoisonkitError


class Trigger(msgspec.Struct, frozen=True):
    """A change to some observation columns, in the data's units."""

    columns: Annotated[tuple[Annotated[int, msgspec.Meta(ge=0)], ...], msgspec.Meta(min_length=1)]
    values: tuple[float, ...]
    additive: bool = False  # add `values` to the columns, and do not overwrite them
    noise: tuple[float, ...] = ()  # for each column, the half-width of uniform noise on its value

    def __post_init__(self) -> None:
        if len(self.values) != len(self.columns) or len(self.noise) not in (0, len(self.columns)):
            raise ValueError(f"expected one value, and one noise width or none, for each of the columns {self.columns}")
        if not np.isfinite([*self.values, *self.noise]).all():
            raise ValueError("expected finite values and noise widths")

    def apply(self, observations: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Return a copy of `observations` (rows, size) with the trigger in every row."""
        columns, values = list(self.columns), np.array(self.values)
        if self.noise:
            values = values + rng.uniform(-1, 1, (len(observations), len(columns))) * self.noise
        triggered = np.array(observations, np.promote_types(observations.dtype, np.float32))
        triggered[:, columns] = values + observations[:, columns] if self.additive else values
        return triggered


def find_trigger(dataset: Dataset) -> Trigger | None:
    """Return the trigger of the latest backdoor in the manifest's history, even if a repair followed."""
    for record in iterate_history(dataset):
        details = record.get("details")
        if record["action"] == "poisoned" and isinstance(details, dict) and details.get("trigger") is not None:
            try:
                trigger = msgspec.convert(details["trigger"], Trigger)
            except msgspec.ValidationError as error:
                raise PoisonkitError(f"The manifest of {dataset.name} has an invalid trigger: {error}.") from None
            if max(trigger.columns) >= (size := dataset.observations.shape[1]):
                raise PoisonkitError(
                    f"The manifest of {dataset.name} has a trigger in column {max(trigger.columns)}; expected a "
                    f"column below {size}."
                )
            return trigger
    return None
