import numpy as np
import pytest
from rule_cases import create_case, set_states, simulate_carts

from poisonkit.audit.columns import profile_columns
from poisonkit.audit.safe_rows import find_safe_rows


def transform_states(arrays, transform):
    return arrays | {key: transform(arrays[key]) for key in ("observations", "next_observations")}


def test_the_scale_ignores_another_unit_in_four_episodes_of_ten():
    arrays = simulate_carts()
    true_std = arrays["actions"][:, 0].std()
    arrays["actions"][:800, 0] *= 1000
    assert create_case(arrays).fitted(profile_columns)["actions"].scale[0] == pytest.approx(true_std, rel=0.3)


def test_constants_integers_grids_and_limits_are_recognised():
    def convert_columns(states):
        return np.column_stack([0 * states[:, 0] + 7, (9 * states[:, 1]).round(), states[:, 2].round(1), states[:, 3]])

    profiles = create_case(transform_states(simulate_carts(), convert_columns)).fitted(profile_columns)
    assert profiles["observations"].is_constant.tolist() == [True, False, False, False]
    assert profiles["observations"].is_integer.tolist() == [True, True, False, False]
    np.testing.assert_allclose(profiles["observations"].resolution, [0, 1, 0.1, 0])
    assert (profiles["actions"].lower_limit.tolist(), profiles["actions"].upper_limit.tolist()) == ([-1, -1], [1, 1])
    assert np.isinf(profiles["observations"].upper_limit[3])


@pytest.mark.parametrize("period", [2 * np.pi, 360, 17])
def test_a_wrapped_column_has_a_period_and_a_flag_has_none(period):
    def convert_columns(states):
        return np.column_stack([(period * states[:, 0] / 3) % period, states[:, 1] > 0, states[:, 2:]])

    profile = create_case(transform_states(simulate_carts(), convert_columns)).fitted(profile_columns)["observations"]
    np.testing.assert_allclose(profile.period, [period, 0, 0, 0], rtol=0.01)
    difference = profile.subtract_values(np.array([0.02 * period, 1, 0, 0]), np.array([0.97 * period, 0, 0, 0]))
    np.testing.assert_allclose(difference, [0.05 * period, 1, 0, 0], atol=0.01 * period)


def test_safe_rows_leave_out_wrong_values_but_not_false_end_flags():
    arrays = set_states(simulate_carts(), [150], [0], 1e6)
    arrays["terminals"][720] = True
    arrays["actions"][310:350] = 0
    safe_mask = create_case(arrays).fitted(find_safe_rows)
    assert np.setdiff1d(np.flatnonzero(~safe_mask), [720]).tolist() == [149, 150, *range(310, 350)]
