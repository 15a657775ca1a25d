"""The rules for `out_of_range`, `stuck_value` and `copied_column`."""

import numpy as np
import pytest
from audit_cases import run_builtin
from rule_cases import create_case, find_single_error, list_findings, select_rows, set_states, simulate_carts

from poisonkit.audit.repairs import Drop, Impute, Keep


@pytest.mark.parametrize("field", ["actions", "rewards"])
def test_one_huge_value_is_imputed(field):
    arrays = simulate_carts()
    arrays[field][450] = 1e6
    finding = find_single_error(arrays, "out_of_range")
    assert (finding.field, finding.rows.tolist(), finding.repair) == (field, [450], Impute())
    assert "is 1,000,000 in 1 row" in finding.message


def test_garbage_in_four_episodes_of_ten_is_dropped():
    arrays = simulate_carts()
    arrays["actions"][:800, 1] = 300 * np.random.default_rng(0).normal(size=800)
    finding = find_single_error(arrays, "out_of_range")
    assert (finding.columns, finding.repair) == ([1], Drop())
    assert finding.rows.max() < 800 and len(finding.rows) > 790


@pytest.mark.parametrize("episode_count", [1, 3, 20])
def test_a_sentinel_in_every_episode_is_out_of_range(episode_count):
    rows = np.arange(7, 100 * episode_count, 20)
    findings = list_findings(set_states(simulate_carts(episode_count), rows, [2], -999))
    assert [(finding.kind, finding.field, finding.rows.tolist()) for finding in findings] in (
        [("out_of_range", "observations", rows.tolist()), ("out_of_range", "next_observations", (rows - 1).tolist())],
        [("out_of_range", "observations", sorted([*rows, *rows - 1]))],
    )


def test_a_bonus_that_the_state_predicts_is_ordinary_and_hides_no_fault():
    arrays = simulate_carts()
    bonus_mask = arrays["next_observations"][:, 2] > np.quantile(arrays["next_observations"][:, 2], 0.96)
    assert list_findings(
        arrays | {"rewards": arrays["rewards"] + 500 * np.random.default_rng(0).permutation(bonus_mask)}
    )
    arrays["rewards"] += 500 * bonus_mask
    assert not list_findings(arrays)
    arrays["rewards"][[130, 940]] = 1e6
    assert find_single_error(arrays, "out_of_range").rows.tolist() == [130, 940]


def test_non_finite_values_name_their_columns():
    arrays = simulate_carts(3)
    arrays["actions"][[5, 9], 1] = np.nan, np.inf
    (finding,) = run_builtin("non_finite", create_case(arrays)).findings
    assert (finding.message, finding.rows.tolist()) == ("actions[1] has NaN or Inf in 2 rows.", [5, 9])


def test_an_index_beyond_the_choices_is_out_of_range():
    case = create_case(simulate_carts(3) | {"actions": np.arange(300) % 3})
    actions = case.data.actions.copy()
    actions[40] = 1.5
    vars(case.data)["actions"] = actions
    assert np.flatnonzero(run_builtin("ranges", case).flagged).tolist() == [40]


@pytest.mark.parametrize("columns", [[0], [3], [0, 1, 2, 3]])
@pytest.mark.parametrize("episode_count", [2, 20])
def test_a_frozen_sensor_is_found_with_its_rows(columns, episode_count):
    arrays = simulate_carts(episode_count)
    set_states(arrays, range(131, 160), columns, arrays["observations"][130, columns])
    finding = find_single_error(arrays, "stuck_value")
    assert (finding.columns, finding.rows.tolist()) == (columns, list(range(130, 160)))


def test_a_sensor_that_freezes_in_every_episode_is_found():
    arrays = simulate_carts()
    for start in range(30, 2000, 100):
        set_states(arrays, range(start + 1, start + 25), [1], arrays["observations"][start, 1])
    rows = find_single_error(arrays, "stuck_value").rows
    assert len(rows) >= 450 and set(rows % 100) <= set(range(29, 55))


def test_a_held_command_is_a_warning_and_a_frozen_record_of_it_an_error():
    arrays = simulate_carts(held_rows=range(320, 360))
    assert not list_findings(arrays)
    assert [finding.kind for finding in list_findings(arrays, "warning")] == ["stuck_value"]
    arrays = simulate_carts()
    arrays["actions"][320:360] = arrays["actions"][320]
    assert find_single_error(arrays, "stuck_value").rows.tolist() == list(range(320, 360))


@pytest.mark.parametrize("values", [(0.125, -0.5), (40.0, -30.0)])
def test_a_scattered_trigger_is_named_with_its_values(values):
    rows = np.arange(13, 2000, 50)
    findings = list_findings(set_states(simulate_carts(), rows, [1, 3], values))
    (finding,) = (finding for finding in findings if finding.kind == "stuck_value")
    assert finding.message.startswith(f"observations[1] is {values[0]:g} and observations[3] is {values[1]:g} in 40 ")
    assert finding.rows.tolist() == sorted([*rows, *rows - 1])


def test_a_stalled_logger_is_found_in_shuffled_rows():
    arrays, order = simulate_carts(), np.random.default_rng(0).permutation(2000)
    set_states(arrays, range(131, 150), range(4), arrays["observations"][130])
    assert sorted(order[find_single_error(select_rows(arrays, order), "stuck_value").rows]) == list(range(130, 150))


@pytest.mark.parametrize(("rows", "repair"), [(range(2000), Keep()), (range(300, 500), Drop())])
def test_actions_that_copy_observations_are_found_after_rounding(rows, repair):
    arrays = simulate_carts()
    arrays["actions"][rows] = arrays["observations"][rows, 2:].round(4)
    finding = find_single_error(arrays, "copied_column")
    assert (finding.field, finding.rows.tolist(), finding.repair) == ("actions", list(rows), repair)
    assert "actions[0] and actions[1] equal observations[2] and observations[3]" in finding.message


def test_a_redundant_observation_is_a_warning_and_the_previous_action_is_ordinary():
    arrays = simulate_carts()
    previous_actions = np.where(np.arange(2000)[:, None] % 100, np.roll(arrays["actions"], 1, axis=0), 0)
    for key, actions in (("observations", previous_actions), ("next_observations", arrays["actions"])):
        arrays[key] = np.hstack([arrays[key], arrays[key][:, :1], actions])
    assert not list_findings(arrays)
    assert [(finding.kind, finding.columns) for finding in list_findings(arrays, "warning")] == [("copied_column", [4])]


def test_levels_of_a_quantised_column_are_no_trigger_beside_interpolated_episodes():
    arrays, rng = simulate_carts(), np.random.default_rng(0)
    levels = 10.0 * rng.integers(5, size=len(arrays["rewards"]) + 1)
    levels[:200] = rng.uniform(0, 40, 200)
    for key, values in ("observations", levels[:-1]), ("next_observations", levels[1:]):
        arrays[key] = np.column_stack([arrays[key], values])
    assert list_findings(arrays) == []


def test_heading_across_north_is_in_range():
    arrays = simulate_carts()
    headings = np.repeat(np.r_[np.linspace(335, 359, 17), 1, 4, 9], 100)
    for key in "observations", "next_observations":
        arrays[key] = np.column_stack([arrays[key], headings + 0.01 * arrays[key][:, 0]])
    assert list_findings(arrays) == []
