"""Runs the rules once, in an order in which each can leave out the rows that an earlier one explains."""

import dataclasses
from collections.abc import Iterable

import numpy as np

from poisonkit.audit.columns import Profiles, profile_columns
from poisonkit.audit.detector import Case
from poisonkit.audit.findings import Finding, mask_flagged_rows
from poisonkit.audit.rules.boundaries import check_boundaries, find_continued_ends
from poisonkit.audit.rules.constant_runs import find_constant_runs, mask_suspect_rows
from poisonkit.audit.rules.context import Outcome, RuleContext
from poisonkit.audit.rules.copied_columns import check_copied_columns
from poisonkit.audit.rules.duplicates import check_duplicates
from poisonkit.audit.rules.jump_scores import fit_jump_scorer
from poisonkit.audit.rules.jumps import check_jumps
from poisonkit.audit.rules.links import check_links
from poisonkit.audit.rules.ordering import restore_order
from poisonkit.audit.rules.ranges import check_ranges
from poisonkit.audit.rules.step_model import fit_step_model
from poisonkit.audit.rules.stuck_values import check_stuck_values
from poisonkit.audit.rules.timestamps import check_timestamps
from poisonkit.audit.steps import depends_on
from poisonkit.audit.transitions import Transitions


@depends_on(profile_columns)
def apply_rules(case: Case) -> dict[str, list[Outcome]]:
    """Return the findings and unchecked kinds of each rule, by the name of its detector."""
    data, order = restore_order(case.data)
    return {
        name: [_map_to_source_rows(outcome, order) for outcome in outcomes]
        for name, outcomes in _apply_to_ordered_rows(data, case.get_result(profile_columns)).items()
    }


def _map_to_source_rows(outcome: Outcome, order: np.ndarray) -> Outcome:
    if isinstance(outcome, Finding) and outcome.rows is not None:
        return dataclasses.replace(outcome, rows=np.sort(order[np.asarray(outcome.rows)]))
    return outcome


def mask_error_rows(data: Transitions, *outcome_lists: Iterable[Outcome]) -> np.ndarray:
    return mask_flagged_rows(
        (each for outcomes in outcome_lists for each in outcomes if isinstance(each, Finding)), data
    )


def _apply_to_ordered_rows(data: Transitions, profiles: Profiles) -> dict[str, list[Outcome]]:
    ranges = list(check_ranges(data, profiles))
    constant_runs = find_constant_runs(data, profiles)
    outlier_mask = mask_error_rows(data, ranges)
    fit_mask = ~outlier_mask & ~mask_suspect_rows(constant_runs, len(data))
    context = RuleContext(data, profiles, fit_step_model(data, profiles, fit_mask))
    wrong_action_mask = mask_error_rows(data, (each for each in ranges if each.field == "actions"))
    stuck_values = list(check_stuck_values(context, constant_runs, outlier_mask, wrong_action_mask))
    explained_mask = mask_error_rows(data, ranges, stuck_values)
    timestamps = list(check_timestamps(context))
    explained_mask |= mask_error_rows(data, timestamps)
    continued_mask = find_continued_ends(context)
    scorer = fit_jump_scorer(context, ~explained_mask) if data.in_order else None
    links = list(check_links(context, explained_mask))
    jumps = list(check_jumps(context, scorer, explained_mask | mask_error_rows(data, links), continued_mask))
    jump_mask = mask_error_rows(data, jumps) | explained_mask
    return {
        "ranges": ranges,
        "stuck_values": stuck_values,
        "copied_columns": list(check_copied_columns(context)),
        "duplicate_episodes": list(check_duplicates(context)),
        "end_flags": list(check_boundaries(context, continued_mask & ~jump_mask & ~np.roll(jump_mask, -1))),
        "jumps": timestamps + jumps,
        "broken_links": list(links),
    }
