"""The reward model, fitted on the rows that the state search and the action search leave unflagged."""

import numpy as np

from poisonkit.audit.detector import Case, NotApplicable
from poisonkit.audit.models.scaling import mask_safe_rows
from poisonkit.audit.models.transition import RewardModel, fit_rewards
from poisonkit.audit.searches.actions import get_state_search, search_actions
from poisonkit.audit.steps import depends_on
from poisonkit.data.arrays import freeze_array


@depends_on(get_state_search, search_actions)
def mask_consistent_rows(case: Case) -> np.ndarray:
    """Return a mask of the safe rows in which no state or action is flagged."""
    flagged_states, flagged_actions = (
        case.get_result(step).flagged_mask for step in (get_state_search, search_actions)
    )
    return freeze_array(mask_safe_rows(case) & ~case.data.mask_adjacent_rows(flagged_states) & ~flagged_actions)


@depends_on(mask_consistent_rows)
def fit_consistent_rewards(case: Case) -> RewardModel:
    if "rewards" not in case.data.schema.fields:
        raise NotApplicable("no rewards are stored")
    return fit_rewards(case, case.fitted(mask_consistent_rows))
