"""Each repair against the data before its defect was injected. Episodes have 50 rows."""

import numpy as np
import pytest
from fixed_findings import audit_with_findings, clean_with_findings
from toy_data import make_toy_arrays

import poisonkit
from poisonkit.audit import repairs
from poisonkit.audit.findings import Finding
from poisonkit.data.schema import FIELDS
from poisonkit.defences.repair import repair_dataset

TRUE = make_toy_arrays(300, terminal_rate=0, dtype=float)
with_and_without_next = pytest.mark.parametrize("stores_next", [True, False])


def copy_arrays(stores_next=True):
    return {key: values.copy() for key, values in TRUE.items() if stores_next or key != "next_observations"}


def make_finding(repair, kind="column_transform", **options):
    return Finding(kind, "A message.", repair=repair, **options)


def assert_true_transitions(result, tmp_path, dropped_rows=()):
    """The written file holds the true rows, and every next state in it is the true one."""
    assert np.flatnonzero(~result.kept).tolist() == list(dropped_rows)
    poisonkit.save(result.dataset, tmp_path / "clean.npz")
    written = poisonkit.load(tmp_path / "clean.npz")
    assert written.content_hash == result.dataset.content_hash
    for field in FIELDS:
        rows = written.has_next if field == "next_observations" else slice(None)
        np.testing.assert_allclose(getattr(written, field)[rows], TRUE[field][result.kept][rows], atol=1e-12)
    assert (written.linked | written.episode_ends).all()


@with_and_without_next
@pytest.mark.parametrize(("start", "stop"), [(50, 150), (60, 80), (60, 100)])
def test_an_affine_map_of_states_is_inverted_in_both_copies(tmp_path, stores_next, start, stop):
    arrays = copy_arrays(stores_next)
    arrays["observations"][start:stop, 1] = 57.3 * arrays["observations"][start:stop, 1] + 2
    if stores_next:
        rows = slice(start - (start % 50 > 0), stop - (stop % 50 > 0))
        arrays["next_observations"][rows, 1] = 57.3 * arrays["next_observations"][rows, 1] + 2
    finding = make_finding(
        repairs.InvertAffine((57.3,), (2,)), field="observations", columns=[1], rows=range(start, stop)
    )
    audit = audit_with_findings(arrays, finding)
    assert np.flatnonzero(audit.flagged).tolist() == list(range(start - (start % 50 > 0), stop))
    assert_true_transitions(poisonkit.clean(arrays, audit=audit), tmp_path)


@pytest.mark.parametrize("fields", [("observations",), ("observations", "next_observations")])
def test_a_map_that_broke_links_is_inverted_where_it_was_applied(tmp_path, fields):
    arrays = copy_arrays()
    for field in fields:
        arrays[field][60:120, 1] *= 57.3
    finding = make_finding(repairs.InvertAffine((57.3,), (0,)), field="observations", columns=[1], rows=range(60, 120))
    assert_true_transitions(clean_with_findings(arrays, finding), tmp_path)


def test_a_cycle_of_columns_is_undone(tmp_path):
    arrays = copy_arrays()
    for field in ("observations", "next_observations"):
        arrays[field][50:100, [0, 1, 3]] = arrays[field][50:100, [1, 3, 0]]
    finding = make_finding(repairs.PermuteColumns((3, 0, 1)), field="observations", columns=[0, 1, 3], episodes=[1])
    assert_true_transitions(clean_with_findings(arrays, finding), tmp_path)


@with_and_without_next
@pytest.mark.parametrize("field", ["observations", "actions", "rewards"])
@pytest.mark.parametrize(("lag", "dropped_rows"), [(2, [98, 99, 148, 149]), (-1, [50, 100])])
def test_a_shift_drops_only_the_rows_whose_value_is_lost(tmp_path, stores_next, field, lag, dropped_rows):
    arrays = copy_arrays(stores_next)
    for key in {field, f"next_{field}"} & arrays.keys():
        for rows in (slice(50, 100), slice(100, 150)):
            arrays[key][rows] = np.roll(arrays[key][rows], lag, axis=0)
    finding = make_finding(repairs.ShiftField(lag), "misalignment", field=field, episodes=[1, 2])
    assert_true_transitions(clean_with_findings(arrays, finding), tmp_path, dropped_rows)


def test_a_wrong_value_is_dropped_at_the_row_that_a_shift_moves_it_to():
    arrays = copy_arrays()
    arrays["rewards"][50:100] = np.roll(arrays["rewards"][50:100], 1)
    arrays["rewards"][70] = 50
    shift = make_finding(repairs.ShiftField(1), "misalignment", field="rewards", episodes=[1])
    result = clean_with_findings(
        arrays, shift, make_finding(repairs.Drop(), "out_of_range", field="rewards", rows=[70])
    )
    assert np.array_equal(result.dataset.rewards, TRUE["rewards"][result.kept])


def test_values_that_stay_extreme_after_an_inversion_are_dropped(tmp_path):
    arrays = copy_arrays()
    arrays["actions"][50:100] *= 100
    arrays["actions"][[60, 70], 0] = 1e9, np.nan
    scale = make_finding(repairs.InvertAffine((100, 100), (0, 0)), field="actions", episodes=[1])
    extreme = make_finding(repairs.Drop(), "out_of_range", field="actions", rows=range(50, 100))
    assert_true_transitions(clean_with_findings(arrays, scale, extreme), tmp_path, [60, 70])


@pytest.mark.parametrize(("next_states", "dropped_rows"), [("absent", []), ("true", []), ("reset", [49, 99])])
def test_a_missing_boundary_is_restored(tmp_path, next_states, dropped_rows):
    arrays = copy_arrays(next_states != "absent")
    arrays["timeouts"][[49, 99]] = False
    if next_states == "reset":
        arrays["next_observations"][[49, 99]] = arrays["observations"][[50, 100]]
    result = clean_with_findings(arrays, make_finding(repairs.InsertBoundary(), "discontinuity", rows=[49, 99]))
    assert_true_transitions(result, tmp_path, dropped_rows)
    assert len(result.dataset.episodes) == 6


def test_a_terminal_row_outlives_its_discarded_next_state():
    arrays = copy_arrays()
    arrays["terminals"][99], arrays["timeouts"][99] = True, False
    arrays["next_observations"][[49, 99]] = arrays["observations"][[50, 100]]
    result = clean_with_findings(arrays, make_finding(repairs.DiscardNextState(), "discontinuity", rows=[49, 99]))
    assert np.flatnonzero(~result.kept).tolist() == [49]
    assert result.dataset.terminals[98]
    assert np.array_equal(result.dataset.next_observations[98], arrays["observations"][99])


@with_and_without_next
def test_false_end_flags_are_removed_or_converted(tmp_path, stores_next):
    arrays = copy_arrays(stores_next)
    arrays["terminals"][[10, 49]], arrays["timeouts"][[20, 49]] = True, (True, False)
    removal = make_finding(repairs.RemoveEndFlags(), "false_boundary", rows=[10, 20])
    result = clean_with_findings(
        arrays, removal, make_finding(repairs.ConvertToTimeouts(), "false_boundary", rows=[49])
    )
    assert_true_transitions(result, tmp_path)
    assert not result.dataset.terminals.any()
    assert np.array_equal(result.dataset.timeouts, TRUE["timeouts"])
    assert result.dataset.has_next.sum() == (300 if stores_next else 294)


@with_and_without_next
def test_dropped_rows_create_no_transition(tmp_path, stores_next):
    rows = [0, 10, 11, 13, 49, 299]
    result = clean_with_findings(copy_arrays(stores_next), make_finding(repairs.Drop(), "stuck_value", rows=rows))
    assert_true_transitions(result, tmp_path, rows)


def test_a_warning_beside_an_error_is_not_repaired(tmp_path):
    warning = make_finding(repairs.ShiftField(1), "misalignment", field="actions", severity="warning")
    error = make_finding(repairs.Drop(), "stuck_value", rows=[7])
    assert_true_transitions(clean_with_findings(copy_arrays(), warning, error), tmp_path, [7])


def test_a_format_that_aligns_with_video_loses_whole_episodes(tmp_path):
    arrays = copy_arrays()
    arrays["actions"][200:250] *= -1
    findings = (
        make_finding(repairs.Drop(), "stuck_value", rows=[7]),
        make_finding(repairs.InsertBoundary(), "discontinuity", rows=[120]),
        make_finding(repairs.InvertAffine((-1, -1), (0, 0)), field="actions", episodes=[4]),
    )
    result = repair_dataset(poisonkit.load(arrays), audit_with_findings(arrays, *findings), whole_episodes=True)
    assert_true_transitions(result, tmp_path, [*range(50), *range(100, 150)])


def test_data_without_rewards_and_with_discrete_actions_is_repaired(tmp_path):
    arrays = copy_arrays() | {"actions": 1 + np.arange(300) % 3}
    del arrays["rewards"]
    source = poisonkit.load(arrays).with_categories(range(1, 4))
    shift = make_finding(repairs.ShiftField(1), "misalignment", field="actions", episodes=[0])
    clean_with_findings(source, shift, out=tmp_path / "clean.npz")
    with np.load(tmp_path / "clean.npz") as written:
        assert "rewards" not in written
        assert np.array_equal(written["actions"], arrays["actions"][1:])
