"""Distinguishes a changed action from a true command that the actuator ignored."""

import numpy as np
from torch import Tensor

from poisonkit.audit.detector import Case
from poisonkit.audit.models.features import Features
from poisonkit.audit.transitions import sample_rows
from poisonkit.data.episodes import NO_ROW

SAMPLE_SIZE = 1000
MAX_DISTANCE_RATIO = 0.5


def describe_lost_commands(
    case: Case, features: Features, rows: np.ndarray, applied_actions: Tensor, trusted_mask: np.ndarray
) -> str:
    """Return why the commands at the row indices `rows` seem lost, or "" if they do not.

    The true action of a perturbed row is distributed like the other rows' actions. After a lost command, the estimated
    `applied_actions` are instead one constant, or the previous command.
    """
    data = case.data
    trusted_rows = sample_rows(trusted_mask, SAMPLE_SIZE, case.create_rng("trusted actions"))
    if not len(trusted_rows):
        return ""

    def get_actions(indices: np.ndarray) -> Tensor:
        return features.build_batch(data, indices)["actions"]

    def get_previous_actions(indices: np.ndarray) -> Tensor:
        return get_actions(np.where(data.preceding[indices] == NO_ROW, indices, data.preceding[indices]))

    constant = applied_actions.median(dim=0).values
    hypotheses = {
        "one constant action": (constant, constant),
        "the previous action": (get_previous_actions(rows), get_previous_actions(trusted_rows)),
    }
    for name, (expected, trusted_expected) in hypotheses.items():
        distances = (applied_actions - expected).norm(dim=1).nan_to_num()
        trusted_distances = (get_actions(trusted_rows) - trusted_expected).norm(dim=1).nan_to_num()
        limit = trusted_distances.quantile(0.75)
        if distances.clamp(max=limit).mean() < MAX_DISTANCE_RATIO * trusted_distances.clamp(max=limit).mean():
            return f"the system responded as to {name}, as it does if a command is lost"
    return ""
