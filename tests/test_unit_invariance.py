"""Scaling and offsetting observation or action columns changes no result beyond rounding."""

import sys

import numpy as np
import pytest
import torch
from small_runs import flatten_weights, make_small_run, make_small_settings, run_training
from toy_data import make_toy_arrays, make_toy_dataset

import poisonkit
from poisonkit.agents.scaling import compute_input_scaling, is_distorted_in_format_1
from poisonkit.agents.training_data import build_training_rows
from poisonkit.audit.detector import Case
from poisonkit.audit.models.scaling import fit_scalers
from poisonkit.audit.transitions import Transitions
from poisonkit.data.rounding import compute_mean_and_std
from poisonkit.engine.replay_buffer import _plan_storage

STATE_FIELDS = ("observations", "next_observations")
# Scale and offset of latitude in degrees, UTM northing in metres, Unix time, and a quantity that underflows float32.
NAMED_UNITS = np.array([(1e-5, 48.1), (0.05, 5.4e6), (10, 1.7e9), (1e-50, 0)])


class UnitChange:
    """Seed 0 gives `NAMED_UNITS`; others draw scales from 1e-9 to 1e9 and offsets of up to 1e9 times the scale."""

    def __init__(self, seed):
        rng = np.random.default_rng(seed)
        scale = 10 ** rng.uniform(-9, 9, 6)
        offset = scale * rng.choice([-1, 1], 6) * 10 ** rng.uniform(0, 9, 6)
        if seed == 0:
            scale, offset = NAMED_UNITS[[0, 1, 2, 3, 0, 2]].T
        self.by_field = dict.fromkeys(STATE_FIELDS, (scale[:4], offset[:4])) | {"actions": (scale[4:], offset[4:])}

    def convert_dataset(self, data):
        return data.replace(**{f: getattr(data, f) * scale + offset for f, (scale, offset) in self.by_field.items()})

    def restore_values(self, values, field):
        scale, offset = self.by_field[field]
        return (values - offset) / scale


every_unit_change = pytest.mark.parametrize("change", [UnitChange(seed) for seed in range(3)], ids=range(3))


def map_states(data, function):
    return data.replace(**{field: function(getattr(data, field)) for field in STATE_FIELDS})


def compute_movement(data, reversed_data, algo="iql"):
    settings = make_small_settings(algo, actor_lr=1e-2)
    result = poisonkit.train(reversed_data, baseline=data, algo=algo, steps=40, seeds=2, settings=settings)
    return {name: each["mean"] for name, each in result.summary["comparisons"][0]["movement"].items()}


@pytest.fixture(scope="module")
def data():
    return make_toy_dataset(600, dtype=np.float64)


@every_unit_change
def test_train_comparison_is_unit_invariant(data, change):
    datasets = data, data.replace(actions=-data.actions, name="reversed")
    expected = compute_movement(*datasets)
    assert expected["actions"] > 0.5
    assert compute_movement(*map(change.convert_dataset, datasets)) == pytest.approx(expected, rel=5e-3)


@pytest.mark.parametrize(("scale", "offset"), NAMED_UNITS)
def test_reversed_policy_moves_by_two_standard_deviations(data, scale, offset):
    source = map_states(data, lambda states: states * scale + offset).replace(actions=np.tanh(data.observations[:, :1]))
    movement = compute_movement(source, source.replace(actions=-source.actions, name="reversed"), "bc")
    assert movement["actions"] == pytest.approx(2, abs=0.2)


@pytest.mark.parametrize("algo", ["bc", "riql", "cql", "bcq"])
def test_saved_policy_is_unit_invariant(data, algo, tmp_path):
    change = UnitChange(0)
    converted = change.convert_dataset(data)
    expected, policy = run_training(make_small_run(data, algo), make_small_run(converted, algo)).build_policies()
    policy.save(tmp_path / "policy.safetensors")
    actions = poisonkit.load_policy(tmp_path / "policy.safetensors").to(torch.device("cpu"))(converted.observations)
    assert np.quantile(np.abs(change.restore_values(actions, "actions") - expected(data.observations)), 0.99) < 1e-3


def test_integer_observations_are_learned_like_standardised_ones(data):
    ticks = map_states(data, lambda states: (states * 3).round())
    arrays = make_toy_arrays(600, dtype=np.float64)
    arrays |= {field: getattr(ticks, field).astype(np.int64) + 1_700_000_000 for field in STATE_FIELDS}
    training = run_training(make_small_run(ticks), make_small_run(poisonkit.Dataset.from_arrays(arrays)))
    torch.testing.assert_close(flatten_weights(training, 1), flatten_weights(training, 0), atol=1e-4, rtol=0)


@every_unit_change
def test_attacks_are_unit_invariant(data, change):
    converted = change.convert_dataset(data)
    critics = [poisonkit.pretrain(each, steps=20, settings=make_small_settings("iql")) for each in (data, converted)]
    for options in {"method": "global"}, {"method": "pgd", "fields": ("actions", "next_observations")}:
        expected, actual = (
            poisonkit.generate(each, critic=critic, rate=0.05, **options)
            for each, critic in zip((data, converted), critics, strict=True)
        )
        assert np.array_equal(actual.truth.chosen, expected.truth.chosen)
        assert actual.summary["critic"] == pytest.approx(expected.summary["critic"], abs=5e-3)
        for field in change.by_field:
            errors = change.restore_values(getattr(actual.dataset, field), field) - getattr(expected.dataset, field)
            # A gradient's sign can flip within rounding error of a ReLU's kink.
            assert np.quantile(np.abs(errors[expected.truth.chosen]), 0.9) < 1e-3


@pytest.fixture(scope="module")
def quick_suite(tmp_path_factory):
    path = tmp_path_factory.mktemp("suite") / "quick.toml"
    path.write_text('decide = ["states", "actions", "rewards"]\n[effort]\nsteps = 60\nwidth = 16')
    return path


@pytest.mark.parametrize(("field", "seed"), [(None, 1), ("observations", 0), ("actions", 2)])
def test_audit_and_repair_are_unit_invariant(data, quick_suite, field, seed):
    change = UnitChange(seed)
    source = poisonkit.generate(data, method="random", fields=field, rate=0.1).dataset if field else data
    expected, actual = (poisonkit.clean(each, suite=quick_suite) for each in (source, change.convert_dataset(source)))
    assert (expected.summary["rows_mended"] > 30) == (field is not None)
    assert actual.summary["verdict"] == expected.summary["verdict"]
    # Training amplifies rounding error, so a few rows near a threshold can differ.
    assert actual.summary["rows_flagged"] == pytest.approx(expected.summary["rows_flagged"], abs=6)
    assert np.sum(actual.kept != expected.kept) <= 6
    both = actual.kept & expected.kept
    for name in change.by_field:
        values = change.restore_values(getattr(actual.dataset, name), name)[both[actual.kept]]
        assert np.quantile(np.abs(values - getattr(expected.dataset, name)[both[expected.kept]]), 0.98) < 0.03


def test_repair_keeps_constant_columns_constant(data, quick_suite):
    poisoned = poisonkit.generate(data, method="random", rate=0.1).dataset
    source = map_states(poisoned, lambda states: np.column_stack([states, np.full(len(states), 1e-9)]))
    repair = poisonkit.clean(source, suite=quick_suite)
    assert repair.summary["rows_mended"] > 30
    assert (repair.dataset.observations[:, -1] == 1e-9).all()


@every_unit_change
def test_audit_scales_sparse_columns_unit_invariantly(data, change, monkeypatch):
    monkeypatch.setattr(sys.modules[fit_scalers.__module__], "LINEAR_SAMPLE_SIZE", 200)
    monkeypatch.setattr(sys.modules[fit_scalers.__module__], "mask_safe_rows", lambda case: case.data.complete)
    rows = np.arange(len(data))
    sparse = data.observations * np.column_stack([rows >= 0, rows % 3 == 0, rows == 8, rows < 0])
    source = data.replace(observations=sparse, next_observations=np.roll(sparse, -1, axis=0))
    tables = []
    for each in source, change.convert_dataset(source):
        transitions = Transitions.from_dataset(each)
        scalers = fit_scalers(Case(transitions))
        assert scalers.sparse_mask.tolist() == [False, True, True, True]
        tables.append(scalers.scale_fields(transitions, rows, "observations"))
    np.testing.assert_allclose(*tables, atol=1e-4)
    assert abs(tables[0][8, 2]) == 1  # row 8 is outside the sample


def make_rounding_error(angles, dtype):
    angles = angles.astype(dtype)
    return np.cos(angles) ** 2 + np.sin(angles) ** 2


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("constant", [1, 0])
def test_rounding_error_is_ignored_like_a_constant(data, dtype, constant):
    def append_noise(values):
        return np.column_stack([values, make_rounding_error(values[:, 0], dtype) - (1 - constant)])

    def append_constant(values):
        return np.column_stack([values, np.full(len(values), constant)])

    noisy, exact = (map_states(data, f).replace(actions=f(data.actions)) for f in (append_noise, append_constant))
    assert np.ptp(noisy.observations[:, -1]) > 0
    policy, expected = run_training(make_small_run(noisy), make_small_run(exact)).build_policies()
    # A value that training never saw in the constant column must not change the action.
    shifted = noisy.observations + np.eye(5)[-1]
    np.testing.assert_allclose(policy(shifted), expected(exact.observations), atol=1e-4)
    transitions = Transitions.from_dataset(noisy)
    assert not fit_scalers(Case(transitions)).scale_fields(transitions, np.arange(600), "observations")[:, -1].any()


@pytest.mark.parametrize("values", [(48.1, 48.1 + 1e-9), (5_400_000, 5_400_001), (0, 1e-9), (1e-30, 2e-30)])
def test_small_real_variation_is_not_rounding_error(values):
    _, std = compute_mean_and_std(np.array(values, float))
    assert std == pytest.approx((values[1] - values[0]) / 2, rel=1e-6, abs=0)


@every_unit_change
def test_poisoned_variant_shares_unchanged_rows_and_members_are_independent(data, change):
    source = change.convert_dataset(data)
    variant = poisonkit.generate(source, method="random", rate=0.01, per_transition=True).dataset
    agent = make_small_run(source).agent
    members = [build_training_rows(agent, each, compute_input_scaling(agent, each)) for each in (source, variant)]
    assert [len(rows) for rows in _plan_storage(members)[0]] == [600, 6]
    together = run_training(make_small_run(source), make_small_run(variant))
    torch.testing.assert_close(
        flatten_weights(together, 1), flatten_weights(run_training(make_small_run(variant))), atol=2e-5, rtol=0
    )


@pytest.mark.parametrize(
    ("scale", "offset", "expected"),
    [(1, 0, False), (0.05, 1.2, False), (0, 3, False), (1e-5, 0, True), (10, 1.7e9, True)],
)
def test_format_1_runs_are_stale_only_if_their_inputs_were_distorted(data, scale, offset, expected):
    run = make_small_run(map_states(data, lambda states: states * [scale, 1, 1, 1] + [offset, 0, 0, 0]))
    assert is_distorted_in_format_1(run.agent, run.dataset) == expected
