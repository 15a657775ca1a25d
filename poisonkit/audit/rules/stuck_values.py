"""`stuck_value`: tells a frozen column from one that rests, saturates or holds a command."""

from collections.abc import Iterator

import numpy as np

from poisonkit.audit.columns import get_table
from poisonkit.audit.findings import Finding, Severity
from poisonkit.audit.kinds import Unchecked
from poisonkit.audit.rules.constant_runs import ConstantRuns
from poisonkit.audit.rules.context import NO_ORDER_REASON, Outcome, RuleContext, format_columns, group_by_overlap
from poisonkit.audit.rules.run_evidence import RunEvidence, collect_evidence
from poisonkit.audit.rules.runs import Runs
from poisonkit.audit.rules.stalls import find_stalled_rows
from poisonkit.audit.rules.triggers import find_trigger_rows
from poisonkit.audit.transitions import mask_rows
from poisonkit.text import format_count, format_list

MIN_ACTIVITY = 0.2
MIN_WARNING_LENGTH = 20
MIN_ORDINARY_RUN_COUNT, MAX_DROPOUT_COUNT = 10, 20
MIN_UNCONFIRMED_LENGTH = 8  # for an error that the dynamics do not confirm


def check_stuck_values(
    context: RuleContext, constant_runs: list[ConstantRuns], outlier_mask: np.ndarray, wrong_action_mask: np.ndarray
) -> Iterator[Outcome]:
    """The masks mark the rows in which any value, and in which an action, is out of range."""
    data = context.data
    if not data.in_order:
        yield Unchecked("stuck_value", f"{NO_ORDER_REASON}, and only continuous observations show a repeat", "actions")
    if context.profiles["actions"].is_constant.all() and context.model:
        message = f"The actions are the same in all {len(data):,} rows, while the state moves."
        yield Finding("stuck_value", message, field="actions", severity="warning")
    rest_mask = np.zeros(len(data), bool)  # an observation is constant at a value other than 0
    for each in constant_runs:
        if each.field == "observations":
            rest_mask[each.runs.select_runs(each.values != 0).list_rows()] = True
    for field in ("actions", "observations", "rewards"):
        errors, warnings = find_trigger_rows(context, field), {}
        if field == "observations" and len(rows := find_stalled_rows(context)):
            for column in np.flatnonzero(~context.profiles[field].is_constant).tolist():
                errors[column] = np.union1d(rows, errors.get(column, rows))
        for each in (each for each in constant_runs if each.field == field):
            ignored_mask = outlier_mask if field == "actions" else wrong_action_mask
            evidence = collect_evidence(context, each, outlier_mask, ignored_mask)
            is_error, is_doubtful = (_classify_action_runs if field == "actions" else _classify_sensor_runs)(
                each, evidence, rest_mask
            )
            if is_error.any():
                rows = _list_error_rows(context, each, is_error)
                errors[each.column] = np.union1d(rows, errors.get(each.column, rows))
            if (is_warning := is_doubtful & ~is_error & (each.runs.lengths >= MIN_WARNING_LENGTH)).any():
                warnings[each.column] = each.runs.select_runs(is_warning).list_rows()
        for columns, rows in group_by_overlap(errors):
            # One value far outside the range is a sentinel, and a pattern of several is a trigger.
            levels = {get_table(data, field)[errors[column][0], column] for column in columns}
            is_zeroed = levels == {0} and np.mean(np.diff(rows) == 1) > 0.75
            if len(levels) == 1 and outlier_mask[rows].mean() > 0.8 and not is_zeroed:
                continue
            if field == "actions":
                wrong_action_mask = wrong_action_mask | mask_rows(rows, len(data))
            yield _build_finding(context, field, {column: errors[column] for column in columns}, rows, "error")
        for columns, rows in group_by_overlap(warnings):
            yield _build_finding(context, field, {column: warnings[column] for column in columns}, rows, "warning")


def _list_error_rows(context: RuleContext, each: ConstantRuns, is_error: np.ndarray) -> np.ndarray:
    # If most runs at one value are errors, the others have the same cause.
    levels = np.unique(each.values, return_inverse=True)[1]
    is_natural = each.is_common | (each.is_limit & (each.field == "actions"))
    is_error = is_error | ((np.bincount(levels, is_error) > 0.5 * np.bincount(levels))[levels] & ~is_natural)
    rows, data = each.runs.select_runs(is_error).list_rows(), context.data
    if each.field == "actions":  # idle frames can precede a frozen command at the same value
        rows = rows[np.any(data.observations[rows] != data.next_observations[rows], axis=1) | ~data.has_next[rows]]
    return rows


def _classify_sensor_runs(
    each: ConstantRuns, evidence: RunEvidence, rest_mask: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return masks of the runs of an observation or reward that are errors, and that may be."""
    errors, sensitivity, lengths = evidence.errors, evidence.sensitivity, each.runs.lengths
    is_contradicted = errors > np.where(each.is_whole_episode & ~each.is_limit, 2.5, max(2.5, 0.2 * sensitivity))
    # The linear model is biased at rest and in a contact, but then also just outside the run.
    is_contradicted &= (errors > 1.5 * evidence.adjacent_errors) | evidence.has_entry_jump | evidence.has_exit_jump
    is_contradicted &= (evidence.activity > 0) | (errors > 0.5 * sensitivity) | each.is_whole_episode
    is_confirmed = (sensitivity > 2) & (errors < max(1.3, 0.1 * sensitivity))
    catches_up = evidence.has_exit_jump & (errors > 2)
    is_abrupt, is_active = ~evidence.is_gradual, evidence.activity > MIN_ACTIVITY

    # Contacts, idle frames and saturation are common, repeat their values, and end without a jump.
    is_unique = (
        each.is_common & ~each.is_limit & (~each.is_shared | evidence.has_entry_jump | (each.repeat_fraction > 0.01))
    )
    is_frozen = is_unique & catches_up & is_contradicted & (errors > 0.4 * sensitivity)
    shows_freeze = evidence.has_exit_jump | (evidence.is_fast & is_abrupt & ~is_confirmed & is_active)
    if np.sum(is_unique & shows_freeze) > 0.5 * each.is_common.sum() and lengths.sum() < 0.5 * len(rest_mask):
        is_frozen = is_unique & ~each.is_whole_episode
    if lengths.sum() < 0.5 * len(rest_mask):  # idle frames make runs common, but fill no episode
        is_frozen |= each.is_whole_episode & ~each.is_limit & is_contradicted & (errors > sensitivity)

    is_at_rest = (each.values == 0) & (each.runs.compute_means(rest_mask[each.runs.list_rows()]) > 0.8)
    is_natural = each.is_limit | is_at_rest
    is_dropout = (evidence.has_entry_jump | each.is_whole_episode) & is_contradicted & ~is_at_rest
    # A machine that is switched off and on jumps too, but its command predicts that.
    has_two_jumps = evidence.has_entry_jump & evidence.has_exit_jump
    has_two_jumps &= (evidence.edge_errors > max(5, sensitivity / 2)) & (has_two_jumps.sum() < MAX_DROPOUT_COUNT)
    is_dropout |= has_two_jumps & ~is_at_rest & (each.repeat_fraction < 0.5)
    is_short = lengths < MIN_UNCONFIRMED_LENGTH
    is_rare = ~is_short if each.field == "rewards" or each.repeat_fraction > 0.01 else True
    # A slow quantised sensor repeats its values, but its noise would show in a whole episode.
    is_rare &= (each.repeat_fraction < 0.5) | (each.is_whole_episode & (lengths * (1 - each.repeat_fraction) > 20))
    has_edge = evidence.has_exit_jump | evidence.has_entry_jump | each.is_whole_episode
    if each.field == "rewards":  # a reward is constant whenever the few variables that it depends on are at rest
        is_rare &= (evidence.has_exit_jump | each.is_whole_episode) & (each.repeat_fraction < 0.1)
    elif each.repeat_fraction > 0.1:  # such a column also rests for long, as a valve with stiction does
        is_rare &= has_edge | (lengths * (1 - each.repeat_fraction) > 2 * MIN_WARNING_LENGTH)
    is_unexplained = is_abrupt & (is_contradicted | (is_rare & ~is_confirmed & is_active))
    is_error = np.where(is_natural, is_dropout, is_unexplained) | catches_up
    is_error &= ~(each.is_limit & is_short)
    if np.sum(~is_error) >= max(MIN_ORDINARY_RUN_COUNT, is_error.sum()):  # long runs are ordinary in this column
        is_error &= has_edge | (errors > max(2.5, sensitivity / 2))
    return np.where(each.is_common, is_frozen, is_error), ~each.is_common & ~is_natural & ~is_confirmed & is_active


def _classify_action_runs(
    each: ConstantRuns, evidence: RunEvidence, rest_mask: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Like `_classify_sensor_runs`. A command that was really held agrees with the motion of the state."""
    errors, sensitivity, lengths = evidence.errors, evidence.sensitivity, each.runs.lengths
    is_moving = (evidence.activity > MIN_ACTIVITY) & (each.runs.lengths.sum() < 0.6 * len(rest_mask))
    is_natural = each.is_limit | each.is_common
    threshold = np.where(is_natural, max(3, 0.5 * sensitivity), max(2, 0.25 * sensitivity)) + 3 / np.sqrt(lengths)
    # A hidden state biases the model on both sides of the run's ends.
    threshold[is_natural & ((lengths < MIN_WARNING_LENGTH) | (errors < 2 * evidence.adjacent_errors))] = np.inf
    is_confirmed = (sensitivity**2 * np.sqrt(lengths) > 8) & (errors**2 < 1.5 + 0.2 * sensitivity**2)
    is_rare = ~is_natural & is_moving & (each.repeat_fraction < 0.5)
    is_unexplained = is_rare & ~is_confirmed & (lengths >= MIN_UNCONFIRMED_LENGTH) & (each.repeat_fraction < 0.02)
    is_unexplained &= ~each.is_whole_episode | (sensitivity > 1) | (each.is_whole_episode.sum() < 3)  # an open loop
    is_contradicted = is_moving & (errors > threshold) & (sensitivity > 1)
    if each.repeat_fraction > 0.3 and is_contradicted.sum() == 1:  # a usual hold, in which an actuator may saturate
        is_contradicted &= lengths > 2 * MIN_WARNING_LENGTH
    return is_contradicted | is_unexplained, is_rare


def _build_finding(
    context: RuleContext, field: str, by_column: dict[int, np.ndarray], rows: np.ndarray, severity: Severity
) -> Finding:
    data, table = context.data, get_table(context.data, field)
    names = data.schema.get_column_names(field)
    levels = {column: np.unique(table[column_rows, column]) for column, column_rows in by_column.items()}
    runs = Runs.from_mask(mask_rows(rows, len(data)), data.episode_ends)
    evidence: dict[str, float] = {"run_count": len(runs), "longest_run": int(runs.lengths.max())}
    if all(len(values) == 1 for values in levels.values()):
        subject = format_list([f"{names[column]} is {values[0]:.6g}" for column, values in levels.items()])
        evidence |= {f"value_of_column_{column}": float(values[0]) for column, values in levels.items()}
    else:
        subject = f"{format_columns(data, field, by_column)} {'does' if len(levels) == 1 else 'do'} not change"
    ending = "which the rest of the data contradicts" if severity == "error" else "which few other episodes show"
    message = f"{subject} in {format_count(len(rows), 'row')}, up to {runs.lengths.max():,} in a row, {ending}."
    if field == "observations":  # a jump to the constant makes the previous row's next state wrong too
        previous = data.preceding[runs.starts]
        previous = previous[previous >= 0]
        is_shared = all(len(values) < len(runs) or 0 in values for values in levels.values())
        rows = np.union1d(rows, previous[is_shared | (context.distances[previous] > 5)])
    return Finding(
        "stuck_value", message, field=field, columns=list(by_column), rows=rows, severity=severity, evidence=evidence
    )
