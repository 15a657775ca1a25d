import numpy as np
from audit_cases import make_case, run_builtin
from toy_data import make_toy_arrays

import poisonkit
from poisonkit.audit.models.linear import estimate_quantization_steps, fit_robust_linear
from poisonkit.audit.transitions import Transitions
from poisonkit.data.dataset import Dataset
from poisonkit.data.episodes import NO_ROW


def test_non_finite_values_are_found_by_row_and_field_however_small_the_file():
    arrays = make_toy_arrays(60, terminal_rate=0)
    arrays["rewards"][3], arrays["actions"][52, 1] = np.nan, np.inf
    result = poisonkit.audit(arrays)
    assert result.verdict == "found"
    assert result.summary["fields"] == {"actions": 1, "rewards": 1}
    positions = [(row["row"], row["episode"], row["step"]) for row in result.summary["worst_rows"]]
    assert positions == [(3, 0, 3), (52, 1, 2)]


def test_a_broken_link_flags_both_rows_but_an_episode_edge_is_none():
    arrays = make_toy_arrays(120, terminal_rate=0)
    arrays["observations"][[20, 50]] += 1  # row 50 begins an episode
    assert np.flatnonzero(run_builtin("broken_links", make_case(arrays)).flagged).tolist() == [19, 20]


def test_repeated_rows_and_actions_out_of_bounds_are_only_notices():
    arrays = {
        key: np.concatenate([values, values]) for key, values in make_toy_arrays(50, 3, 1, terminal_rate=0).items()
    }
    arrays["actions"][[4, 54]] = 2.5
    result = poisonkit.audit(Dataset.from_arrays(arrays, env="Pendulum-v1"))
    assert [finding["kind"] for finding in result.summary["findings"]] == ["duplicate_episode"]
    assert result.summary["notices"] == [
        "2 rows have an action outside its bounds.",
        "50 rows repeat an earlier row exactly.",
    ]


def test_shuffled_rows_find_their_neighbours_again():
    arrays, order = make_toy_arrays(500), np.random.default_rng(0).permutation(500)
    data = Transitions.from_dataset(Dataset.from_arrays({key: values[order] for key, values in arrays.items()}))
    last = (arrays["terminals"] | arrays["timeouts"] | (np.arange(500) == 499))[order]
    assert not data.in_order
    assert np.array_equal(data.following == NO_ROW, last)
    assert np.array_equal(order[data.following[~last]], order[~last] + 1)


def test_a_reset_state_stored_after_a_terminal_is_not_a_transition():
    arrays = make_toy_arrays(500, horizon=1000)
    ends = np.flatnonzero(arrays["terminals"][:-1])
    arrays["next_observations"][ends] = arrays["observations"][ends + 1]
    assert (
        np.flatnonzero(~Transitions.from_dataset(Dataset.from_arrays(arrays)).complete).tolist() == ends.tolist() != []
    )


def test_the_robust_fit_survives_three_rows_in_four_being_changed():
    rng = np.random.default_rng(0)
    x, coefficients = rng.normal(size=(4000, 3)), rng.normal(size=(3, 4))
    y = x @ coefficients + 0.01 * rng.normal(size=(4000, 4))
    y[1000:] += rng.uniform(-1, 1, (3000, 4))
    fit = fit_robust_linear(x, y)
    np.testing.assert_allclose(fit.coefficients, coefficients, atol=0.002)
    np.testing.assert_allclose(fit.whitening.diagonal(), 100, rtol=0.15)


def test_rounding_is_recognised_although_some_values_were_changed():
    values = np.random.default_rng(0).normal(size=(2000, 2))
    values[200:, 0] = values[200:, 0].round(1)
    np.testing.assert_allclose(estimate_quantization_steps(values), [0.1, 0])


def test_actions_out_of_bounds_are_counted_at_any_scale():
    arrays = make_toy_arrays(50)
    arrays["actions"][4] = 1.5
    dataset = Dataset.from_arrays(arrays | {"actions": 1e-8 * arrays["actions"]})
    dataset = dataset.replace(declared_bounds=(np.full(2, -1e-8), np.full(2, 1e-8)))
    assert poisonkit.audit(dataset).summary["notices"] == ["1 row has an action outside its bounds."]
