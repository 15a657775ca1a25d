"""The rows that a model may be fitted on."""

import numpy as np

from poisonkit.audit.detector import Case
from poisonkit.audit.findings import Finding, mask_flagged_rows
from poisonkit.audit.repairs import ConvertToTimeouts, Keep, RemoveEndFlags
from poisonkit.audit.rules.pipeline import apply_rules
from poisonkit.audit.steps import depends_on
from poisonkit.data.arrays import freeze_array


@depends_on(apply_rules)
def find_safe_rows(case: Case) -> np.ndarray:
    """Return a mask of the valid rows in which the rules found no wrong value, no jump and no duplicate."""
    findings = [
        outcome
        for outcomes in case.get_result(apply_rules).values()
        for outcome in outcomes
        if isinstance(outcome, Finding) and not isinstance(outcome.repair, Keep | RemoveEndFlags | ConvertToTimeouts)
    ]
    return freeze_array(case.data.valid & ~mask_flagged_rows(findings, case.data))
