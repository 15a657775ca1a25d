"""The rules for `discontinuity`, `false_boundary` and `duplicate_episode`, and properties of all rules."""

import numpy as np
import pytest
from rule_cases import (
    create_case,
    find_single_error,
    list_findings,
    list_outcomes,
    select_rows,
    set_states,
    simulate_carts,
)

from poisonkit.audit.kinds import Unchecked
from poisonkit.audit.repairs import ConvertToTimeouts, DiscardNextState, Drop, InsertBoundary, Relink, RemoveEndFlags

ALL_ROWS = np.arange(2000)
LAST_ROWS = list(range(99, 1999, 100))
STORAGE = pytest.mark.parametrize("without", [None, "next_observations"])


@STORAGE
@pytest.mark.parametrize("rows", [[499], LAST_ROWS])
def test_missing_boundaries_are_restored(rows, without):
    arrays = select_rows(simulate_carts(), ALL_ROWS, without)
    arrays["timeouts"][rows] = False
    finding = find_single_error(arrays, "discontinuity")
    assert (finding.rows.tolist(), finding.repair) == (rows, InsertBoundary())


def test_dropped_frames_are_found_among_bounces():
    arrays = select_rows(simulate_carts(wall=1.5), np.delete(ALL_ROWS, np.r_[341:349, 851:859]), "next_observations")
    assert find_single_error(arrays, "discontinuity").rows.tolist() == [340, 842]


def test_a_spike_is_not_a_jump():
    arrays = simulate_carts()
    assert not list_findings(set_states(arrays, [350], range(4), arrays["observations"][350] + 1))


def test_a_wrong_copy_of_a_state_is_only_relinked():
    arrays = simulate_carts()
    arrays["observations"][[350, 720]] += 1
    assert [(each.rows.tolist(), each.repair) for each in list_findings(arrays)] == [
        ([349, 719], Relink()),
        ([350, 720], Relink()),
    ]


def test_a_stored_reset_and_a_stale_first_observation_get_different_repairs():
    arrays = simulate_carts()
    arrays["next_observations"][299], arrays["observations"][800] = (
        arrays["observations"][300],
        arrays["next_observations"][799],
    )
    findings = [(finding.kind, finding.rows.tolist(), finding.repair) for finding in list_findings(arrays)]
    assert findings == [("discontinuity", [299], DiscardNextState()), ("discontinuity", [800], Drop())]


def test_subsampled_rows_are_a_warning():
    arrays = select_rows(simulate_carts(), np.random.default_rng(0).random(2000) < 0.6)
    assert not list_findings(arrays)
    assert "subsampled" in list_findings(arrays, "warning")[0].message


@STORAGE
@pytest.mark.parametrize("field", ["terminals", "timeouts"])
def test_an_end_flag_inside_a_trajectory_is_removed(field, without):
    arrays = select_rows(simulate_carts(), ALL_ROWS, without)
    arrays[field][[140, 777]] = True
    finding = find_single_error(arrays, "false_boundary")
    assert (finding.field, finding.rows.tolist(), finding.repair) == (field, [140, 777], RemoveEndFlags())


def test_a_false_terminal_is_found_in_shuffled_rows():
    arrays, order = simulate_carts(), np.random.default_rng(0).permutation(2000)
    arrays["terminals"][140] = True
    assert order[find_single_error(select_rows(arrays, order), "false_boundary").rows].tolist() == [140]


def test_one_run_that_is_cut_into_episodes_is_a_warning():
    arrays = simulate_carts(1) | {"timeouts": np.arange(100) % 20 == 19}
    assert not list_findings(arrays)
    assert [finding.kind for finding in list_findings(arrays, "warning")] == ["false_boundary"]


def test_terminals_at_one_length_are_a_time_limit_unless_the_state_has_a_clock():
    arrays = simulate_carts()
    arrays["terminals"], arrays["timeouts"] = arrays["timeouts"], arrays["terminals"]
    finding = find_single_error(arrays, "false_boundary")
    assert (finding.rows.tolist(), finding.repair) == ([*LAST_ROWS, 1999], ConvertToTimeouts())
    for key, offset in (("observations", 0), ("next_observations", 1)):
        arrays[key] = np.column_stack([arrays[key], ALL_ROWS % 100 + offset])
    assert not list_findings(arrays)


@pytest.mark.parametrize(("first_row", "noise"), [(300, 0), (300, 0.003), (312, 0)])
def test_the_later_copy_of_an_episode_is_dropped(first_row, noise):
    arrays = select_rows(simulate_carts(), np.r_[ALL_ROWS, first_row:400], "next_observations")
    arrays["observations"][2000:] += noise * np.random.default_rng(0).normal(size=(400 - first_row, 4))
    finding = find_single_error(arrays, "duplicate_episode")
    assert (finding.rows.tolist(), finding.repair) == (list(range(2000, 2400 - first_row)), Drop())
    assert "episode 3" in finding.message


def test_one_episode_in_many_copies_is_a_warning():
    arrays = select_rows(simulate_carts(), np.tile(np.arange(100), 10))
    assert not list_findings(arrays)
    assert "deterministic" in list_findings(arrays, "warning")[0].message


def create_timestamps():
    """A period of 0.02 with jitter, and one sample that is stamped late."""
    timestamps = 0.02 * (ALL_ROWS % 100) + np.random.default_rng(0).uniform(-0.001, 0.001, 2000)
    timestamps[1530] += 0.017
    return timestamps


def test_a_gap_in_the_timestamps_is_an_error_and_not_a_valid_row():
    arrays, timestamps = simulate_carts(), create_timestamps()
    assert not list_findings(arrays, timestamps=timestamps) + list_findings(arrays, "warning", timestamps)
    timestamps[451:500] += 0.02
    assert find_single_error(arrays, "discontinuity", timestamps).rows.tolist() == [450]
    assert np.flatnonzero(~create_case(arrays, timestamps).data.valid).tolist() == [450]


def test_exchanged_rows_are_found_by_their_timestamps():
    order = np.r_[:640, 641, 640, 642:2000]
    findings = list_findings(
        select_rows(simulate_carts(), order, "next_observations"), "error", create_timestamps()[order]
    )
    assert sorted(np.concatenate([finding.rows for finding in findings])) == [639, 640, 641]


def test_another_sampling_rate_is_a_warning():
    timestamps = create_timestamps()
    timestamps[200:400] *= 4
    assert not list_findings(simulate_carts(), timestamps=timestamps)
    (finding,) = list_findings(simulate_carts(), "warning", timestamps)
    assert finding.evidence["max_other_period"] == pytest.approx(0.08, rel=0.1)


def test_rows_without_links_say_what_was_not_checked():
    outcomes = list_outcomes(select_rows(simulate_carts(), ALL_ROWS[::3]))
    assert all(isinstance(outcome, Unchecked) for outcome in outcomes)
    assert {each.kind for each in outcomes} == {"stuck_value", "duplicate_episode", "false_boundary", "discontinuity"}


@pytest.mark.parametrize("seed", range(12))
def test_clean_data_has_no_error_in_any_layout(seed):
    rng = np.random.default_rng(seed)
    options = [{}, {"wall": 1.2}, {"action_scales": (0.003, 0.003, 0.003, 1)}][seed % 3]
    arrays = simulate_carts(int(rng.choice([1, 4, 12])), seed, **options)
    row_count = len(arrays["rewards"])
    assert not list_findings(select_rows(arrays, rng.permutation(row_count)))
    assert not list_findings(select_rows(arrays, np.arange(row_count), "next_observations"))
    assert not list_findings({key: values.round(3) if values.ndim > 1 else values for key, values in arrays.items()})


@pytest.mark.parametrize("row_count", [1, 2, 3, 5, 19, 25, 45, 70])
def test_a_short_file_has_no_error(row_count):
    assert not list_findings(select_rows(simulate_carts(), np.arange(row_count)))


@pytest.mark.parametrize("factor", [1e-8, 1e8])
def test_findings_do_not_depend_on_the_units(factor):
    arrays = simulate_carts()
    set_states(arrays, range(131, 160), [0], arrays["observations"][130, 0])
    arrays["rewards"][450], arrays["timeouts"][899] = 1e4, False
    arrays = select_rows(arrays, np.r_[ALL_ROWS, 1000:1100], "next_observations")
    scaled = {key: factor * values if values.dtype != bool else values for key, values in arrays.items()}
    expected, actual = ([(each.kind, each.rows.tolist()) for each in list_findings(data)] for data in (arrays, scaled))
    assert actual == expected and len(expected) == 4
