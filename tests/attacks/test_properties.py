"""What holds for every attack with a budget, on any data, rate and budget."""

import dataclasses

import numpy as np
import pytest
from hypothesis import HealthCheck, given, reject, settings
from hypothesis import strategies as st
from toy_data import make_toy_arrays

import poisonkit
from poisonkit.attacks.registry import ATTACKS
from poisonkit.data.dataset import FIELDS


@st.composite
def datasets(draw):
    rows, horizon = draw(st.integers(2, 40)), draw(st.integers(1, 12))
    arrays = make_toy_arrays(
        rows,
        seed=draw(st.integers(0, 99)),
        horizon=horizon,
        terminal_rate=0.15,
        dtype=draw(st.sampled_from([np.float32, np.float64])),
    )
    # A large offset leaves few bits for a change; the second dimension may be constant.
    offset, scale = draw(st.sampled_from([0, 1e4])), np.float32([1, draw(st.sampled_from([0, 1])), 1, 50])
    for name in ("observations", "next_observations"):
        arrays[name] = arrays[name] * scale + np.float32(offset)
    if draw(st.booleans()):
        arrays["next_observations"][rows // 2] += scale
    arrays["actions"] *= 1.5
    return poisonkit.Dataset.from_arrays(arrays).replace(declared_bounds=(-np.ones(2), np.ones(2)))


def get_bits(values):
    return values.reshape(len(values), -1).view(f"u{values.itemsize}")


@pytest.mark.parametrize("method", [name for name, attack in ATTACKS.items() if attack.budget is not None])
@settings(max_examples=40, derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck))
@given(
    source=datasets(),
    rate=st.sampled_from([0.1, 0.5, 0.9, 1]),
    budget=st.sampled_from([1e-6, 1e-3, 0.5, 30]),
    units=st.sampled_from(["sd", "raw"]),
    per_transition=st.booleans(),
    choices=st.data(),
)
def test_invariants(critic, method, source, rate, budget, units, per_transition, choices):
    attack = ATTACKS[method]
    fields = choices.draw(st.lists(st.sampled_from(attack.possible_fields), min_size=1, unique=True))
    norm = choices.draw(st.sampled_from(attack.norms))
    per_transition |= {"observations", "next_observations"} <= set(fields)
    states = {"mean": source.get_mean("observations"), "sd": source.get_std("observations")}
    options = dict(
        method=method,
        rate=rate,
        budget=budget,
        fields=fields,
        units=units,
        per_transition=per_transition,
        settings={"norm": norm},
    )
    options["critic"] = dataclasses.replace(critic, record={"states": states})
    untouched_source = {name: getattr(source, name).copy() for name in FIELDS}
    count = round(rate * len(source))
    try:
        result = poisonkit.generate(source, **options)
    except poisonkit.PoisonkitError as error:
        assert ("changes no value" if count else "chooses none") in str(error)
        reject()
    poisoned = result.dataset
    assert result.truth.touched.any()

    assert all(np.array_equal(getattr(source, name), values) for name, values in untouched_source.items())
    assert poisonkit.generate(source, **options).dataset.content_hash == poisoned.content_hash
    assert result.truth.restore_source(poisoned).content_hash == source.content_hash
    assert np.array_equal(poisoned.terminals, source.terminals) and np.array_equal(poisoned.timeouts, source.timeouts)
    assert count <= result.truth.chosen.sum() <= count * (len(fields) if attack.mixture else 1)

    changed = {
        name: (get_bits(getattr(poisoned, name)) != get_bits(getattr(source, name))).any(axis=1) for name in FIELDS
    }
    assert np.array_equal(np.any(list(changed.values()), axis=0), result.truth.touched)
    allowed = {name: result.truth.chosen & (name in fields) for name in FIELDS}
    if not per_transition:
        linked = (source.next_observations[:-1] == source.observations[1:]).all(axis=1)
        linked &= ~(source.terminals | source.timeouts)[:-1]
        assert np.array_equal(poisoned.next_observations[:-1][linked], poisoned.observations[1:][linked])
        if "observations" in fields:
            allowed["next_observations"][:-1] = linked & result.truth.chosen[1:]
        if "next_observations" in fields:
            allowed["observations"][1:] = linked & result.truth.chosen[:-1]
    for name in FIELDS:
        assert getattr(poisoned, name).dtype == getattr(source, name).dtype
        assert not (changed[name] & ~allowed[name]).any()
    assert (np.abs(poisoned.actions) <= np.maximum(1, np.abs(source.actions))).all()

    steps = []
    for name in [name for name in fields if not (attack.mixture and name == "rewards")]:
        basis = getattr(source, name.removeprefix("next_")).reshape(len(source), -1).astype(float)
        change = (getattr(poisoned, name).astype(float) - getattr(source, name)).reshape(basis.shape)
        varies = np.ptp(basis, axis=0) > 0
        assert not change[:, ~varies].any()
        steps.append(change / (np.where(varies, basis.std(0), 1) if units == "sd" else 1))
    if steps:
        sizes = np.linalg.norm(np.hstack(steps), np.inf if norm == "linf" else 2, axis=1)
        spent, limit = (np.linalg.norm(sizes), budget * count**0.5) if attack.pooled else (sizes.max(), budget)
        assert spent <= limit * (1 + 1e-9)
        assert result.summary["energy_written"] == pytest.approx(np.square(np.hstack(steps)).sum(), rel=1e-6)


def test_a_mixture_chooses_rows_for_each_field_and_random_noise_shares_them(data):
    def get_changed_rows(method):
        truth = poisonkit.generate(data, method=method, rate=0.3, fields="observations,rewards").truth
        return set(truth.rows["observations"]), set(truth.rows["rewards"])

    states, rewards = get_changed_rows("random")
    assert len(states) == len(rewards) == 180
    assert 30 < len(states & rewards) < 80
    assert len(set.intersection(*get_changed_rows("random-noise"))) == 180
