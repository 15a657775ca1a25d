"""Diagnosis by repair, on a small nonlinear system whose defects have known inverses."""

import itertools

import numpy as np
import pytest
import scipy.signal
from audit_cases import make_case, run_builtin

from poisonkit.audit.detector import NotApplicable
from poisonkit.audit.diagnosis.ridge import Features, fit_folds
from poisonkit.audit.diagnosis.runs import find_runs
from poisonkit.audit.repairs import Drop, InvertAffine, PermuteColumns, ShiftField
from poisonkit.data.episodes import EpisodeIndex

EPISODE_COUNT, LENGTH = 20, 80
FAULTY_EPISODES = [3, 4, 11]


def simulate_episodes(seed=0, episode_count=EPISODE_COUNT, first_state=0, length=LENGTH):
    """A driven pendulum with a motor temperature. Arrays have the shape (episodes, steps, columns)."""
    rng = np.random.default_rng(seed)
    actions = rng.uniform(-1, 1, (episode_count, length, 2))
    states = [rng.uniform(-1, 1, (episode_count, 3))]
    states[0][0] = first_state
    for torque, cooling in actions.transpose(1, 2, 0):
        angle, speed, temperature = states[-1].T
        speed = 0.9 * speed - 0.3 * np.sin(angle) + 0.5 * torque
        state = np.column_stack([angle + 0.2 * speed, speed, 0.9 * temperature + 0.2 * speed**2 - 0.3 * cooling])
        states.append(state + 0.003 * rng.normal(size=state.shape))
    states = np.stack(states, axis=1)
    return {"states": states, "actions": actions, "rewards": np.cos(states[:, 1:, :1]) - actions[..., :1] ** 2}


def flatten_episodes(episodes):
    states, length = episodes["states"], episodes["actions"].shape[1]
    return {
        "observations": np.concatenate(states[:, :-1]),
        "next_observations": np.concatenate(states[:, 1:]),
        "actions": np.concatenate(episodes["actions"]),
        "rewards": episodes["rewards"].ravel(),
        "terminals": np.zeros(len(states) * length, bool),
        "timeouts": np.tile(np.arange(length) == length - 1, len(states)),
    }


def find_defects(episodes, names=("episode_dynamics", "episode_rewards")):
    case = make_case(flatten_episodes(episodes))
    return [finding for name in names for finding in run_builtin(name, case).findings]


def inject_defect(key, index, transform, episode_indices=FAULTY_EPISODES, **options):
    episodes = simulate_episodes(**options)
    for values in (episodes[key][each] for each in episode_indices):
        values[index] = transform(values[index].copy())
    return episodes


def shift_values(values, lag=1):
    return values[(np.arange(len(values)) - lag).clip(0, len(values) - 1)]


@pytest.mark.parametrize(
    ("key", "index", "transform", "kind", "columns", "repair", "phrase"),
    [
        ("states", np.s_[:, 0], np.degrees, "column_transform", [0], InvertAffine((180 / np.pi,), (0,)), "degrees"),
        ("states", np.s_[:, :2], lambda x: x / 1000, "column_transform", [0, 1], InvertAffine((1e-3,) * 2, (0, 0)),
         "1,000 times too small"),
        ("states", np.s_[:, 2], lambda x: 1.8 * x + 32, "column_transform", [2], InvertAffine((1.8,), (32,)),
         "Fahrenheit"),
        ("states", np.s_[:, 1:], np.fliplr, "column_transform", [1, 2], PermuteColumns((2, 1)), "swapped"),
        ("actions", np.s_[:, 1], np.negative, "column_transform", [1], InvertAffine((-1,), (0,)), "negated"),
        ("actions", np.s_[:], lambda x: shift_values(x, -2), "misalignment", None, ShiftField(-2), "2 rows early"),
        ("rewards", np.s_[:], shift_values, "misalignment", None, ShiftField(1), "1 row late"),
        ("rewards", np.s_[:], lambda x: 1.5 * x, "reward_mismatch", [0], InvertAffine((1.5,), (0,)), "1.5 times"),
    ],
)  # fmt: skip
def test_defect_is_named_with_its_exact_inverse(key, index, transform, kind, columns, repair, phrase):
    finding = find_defects(
        inject_defect(key, index, transform), ["episode_" + ("rewards" if key == "rewards" else "dynamics")]
    )[0]
    assert (finding.kind, finding.severity, list(finding.episodes)) == (kind, "error", FAULTY_EPISODES)
    assert columns is None or list(finding.columns) == columns
    assert type(finding.repair) is type(repair)
    for name, expected in vars(repair).items():
        assert getattr(finding.repair, name) == pytest.approx(expected)
    assert phrase in finding.message


def test_arbitrary_factor_is_estimated_in_a_stretch():
    (finding,) = find_defects(inject_defect("states", np.s_[20:60, 1], lambda x: 2.37 * x))
    assert list(finding.rows) == [index * LENGTH + step for index in FAULTY_EPISODES for step in range(20, 60)]
    assert finding.repair.factors == pytest.approx((2.37,), rel=0.01)


@pytest.mark.parametrize(("episode_count", "faulty"), [(20, [0, 2, 5, 6, 9, 13, 16, 17]), (4, [2])])
def test_common_defect_and_small_file_are_diagnosed(episode_count, faulty):
    episodes = inject_defect("actions", np.s_[:, 0], np.negative, faulty, episode_count=episode_count)
    (finding,) = find_defects(episodes)
    assert (list(finding.episodes), finding.repair) == (faulty, InvertAffine((-1.0,), (0.0,)))


def test_two_defects_are_told_apart():
    episodes = inject_defect("states", np.s_[:, 0], np.degrees)
    episodes["actions"][[7, 15], :, 0] *= -1
    located = {finding.field: list(finding.episodes) for finding in find_defects(episodes)}
    assert located == {"observations": FAULTY_EPISODES, "actions": [7, 15]}


def test_unrelated_actions_are_anomalous_and_not_rewritten():
    findings = find_defects(inject_defect("actions", np.s_[:], np.random.default_rng(0).permutation))
    assert {(each.kind, each.severity, each.repair) for each in findings} == {("anomalous_episode", "error", Drop())}
    assert sorted(index for each in findings for index in each.episodes) == FAULTY_EPISODES


@pytest.mark.parametrize(("key", "severity"), [("rewards", "error"), ("actions", "warning")])
def test_lag_of_the_whole_dataset(key, severity):
    finding = find_defects(inject_defect(key, np.s_[:], shift_values, range(EPISODE_COUNT)))[0]
    assert (finding.kind, finding.field, finding.severity) == ("misalignment", key, severity)
    assert finding.evidence["lag"] == 1


@pytest.mark.parametrize("seed", range(3))
def test_clean_data_with_a_goal_bonus_has_no_finding(seed):
    episodes = simulate_episodes(seed)
    episodes["rewards"] += 50 * (episodes["states"][:, 1:, :1] > 0.8)
    assert find_defects(episodes) == []


def test_shuffled_rows_are_reported_as_unchecked():
    arrays = flatten_episodes(simulate_episodes())
    order = np.random.default_rng(0).permutation(EPISODE_COUNT * LENGTH)
    with pytest.raises(NotApplicable, match="episode order"):
        run_builtin("episode_dynamics", make_case({key: values[order] for key, values in arrays.items()}))


@pytest.mark.parametrize("seed", range(10))
def test_best_run_equals_exhaustive_search(seed):
    gains = np.random.default_rng(seed).normal(size=15)
    totals = {
        (start, stop): gains[start:stop].sum() - 0.5 * ((start > 0) + (stop < 15))
        for start, stop in itertools.combinations(range(16), 2)
    }
    best = max(totals, key=totals.get)
    assert find_runs(EpisodeIndex(np.array([15])), gains, 0.5, totals[best] - 1e-9) == [best]


def test_each_fold_is_fitted_on_the_other_folds():
    rng = np.random.default_rng(0)
    features, folds = Features.draw_features(3, 0, rng), np.arange(60) % 3
    table, targets = features.expand_inputs(rng.normal(size=(60, 3))), rng.normal(size=(60, 2))
    coefficients = fit_folds(table, targets, np.ones(60), folds, 3, features.list_penalties(4))
    for fold in range(3):
        expected = np.linalg.lstsq(table[folds != fold], targets[folds != fold])[0]
        np.testing.assert_allclose(coefficients[fold], expected, atol=1e-5)


def test_angle_that_completes_a_turn_is_no_offset():
    findings = find_defects(simulate_episodes(first_state=(2.8, 1.5, 0)))
    assert [finding for finding in findings if finding.severity == "error"] == []


def test_two_stretches_of_one_episode_are_diagnosed_apart():
    episodes = inject_defect("states", np.s_[300:450, 1], lambda x: 10 * x, [0], episode_count=1, length=2000)
    episodes["actions"][0, 700:850, 0] *= -1
    located = {finding.field: (finding.rows[0], finding.rows[-1]) for finding in find_defects(episodes)}
    assert located == {"observations": (300, 449), "actions": (pytest.approx(700, abs=1), pytest.approx(849, abs=1))}


def test_episodes_at_another_sampling_rate_are_not_anomalous():
    episodes = inject_defect("states", np.s_[:], lambda x: x[np.arange(LENGTH + 1) // 2])
    intervals = np.where(np.isin(range(EPISODE_COUNT), FAULTY_EPISODES), 0.5, 1.0)
    arrays = flatten_episodes(episodes)
    assert run_builtin("episode_dynamics", make_case(arrays)).findings
    arrays["timestamps"] = np.outer(intervals, np.arange(LENGTH)).ravel()
    assert not run_builtin("episode_dynamics", make_case(arrays)).findings


def test_gradual_drift_is_not_inverted():
    ramp = np.sin(np.linspace(0, np.pi, 61))[:, None] ** 2
    findings = find_defects(inject_defect("actions", np.s_[10:71], lambda x: x + 0.5 * ramp))
    assert not any(isinstance(finding.repair, InvertAffine) for finding in findings)


def add_hidden_force(episodes, size):
    """A slowly varying force on the speed, whose effect on one step exceeds that of a weak action."""
    rng, (episode_count, length, _) = np.random.default_rng(1), episodes["actions"].shape
    forces = size * np.sin(rng.uniform(0, 7, (episode_count, 1)) + 0.1 * np.arange(length))
    weak_actions = rng.uniform(-1, 1, (episode_count, length))
    speeds = scipy.signal.lfilter([1], [1, -0.8], forces + 0.05 * weak_actions)
    episodes["states"] = np.dstack([episodes["states"], np.pad(speeds, ((0, 0), (1, 0)))])
    episodes["actions"] = np.dstack([episodes["actions"], weak_actions])
    return episodes


def test_weak_negated_action_is_found_beside_a_hidden_force():
    episodes = add_hidden_force(simulate_episodes(), 0.1)
    assert find_defects(episodes) == []
    episodes["actions"][FAULTY_EPISODES, :, 2] *= -1
    (finding,) = find_defects(episodes)
    assert (list(finding.episodes), list(finding.columns)) == (FAULTY_EPISODES, [2])
    assert finding.repair == InvertAffine((-1.0,), (0.0,))


def test_column_in_a_larger_unit_is_told_from_an_idle_sensor():
    (finding,) = find_defects(inject_defect("states", np.s_[:, 2], lambda x: x / 1000, range(0, 20, 3)))
    assert (list(finding.episodes), finding.repair) == (list(range(0, 20, 3)), InvertAffine((1e-3,), (0.0,)))
    noise = np.random.default_rng(0).normal
    findings = find_defects(inject_defect("states", np.s_[:, 2], lambda x: noise(0, 1e-3, x.shape)))
    assert not any(isinstance(finding.repair, InvertAffine) for finding in findings)


def test_reward_of_the_next_state_is_no_lag():
    episodes = simulate_episodes()
    episodes["rewards"] = np.sin(4 * episodes["states"][:, 1:, 1:2]) * np.abs(episodes["states"][:, 1:, 2:])
    assert find_defects(episodes, ["episode_rewards"]) == []


def simulate_two_regions(create_rewards):
    """A quarter of the episodes have a goal column of their own, and `create_rewards(actions, rng)` as rewards."""
    episodes = simulate_episodes(episode_count=40)
    has_other_goal = np.arange(40) % 4 == 0
    goals = np.broadcast_to(has_other_goal[:, None, None], (40, LENGTH + 1, 1))
    episodes["states"] = np.concatenate([episodes["states"], goals], axis=2)
    episodes["rewards"][has_other_goal] = create_rewards(episodes["actions"][has_other_goal], np.random.default_rng(1))
    return episodes


def test_random_rewards_in_a_region_of_their_own_are_an_error():
    episodes = simulate_two_regions(lambda actions, rng: rng.normal(5, 0.5, (10, LENGTH, 1)))
    (finding,) = find_defects(episodes, ["episode_rewards"])
    assert (finding.kind, finding.severity, finding.repair) == ("reward_mismatch", "error", Drop())
    assert finding.episodes.tolist() == list(range(0, 40, 4))


@pytest.mark.parametrize(
    "create_rewards",
    [
        lambda actions, rng: 5 + actions[..., 1:],
        lambda actions, rng: 5 + actions[..., 1:] + rng.normal(0, 0.5, (10, LENGTH, 1)),
        lambda actions, rng: 5 + scipy.signal.lfilter([1], [1, -0.6], rng.normal(0, 0.5, (10, LENGTH, 1)), axis=1),
        lambda actions, rng: 5 + rng.integers(2, size=(10, LENGTH, 1)),
    ],
    ids=["another function", "a noisy function", "a hidden state", "a random bonus"],
)
def test_another_reward_in_a_region_of_its_own_is_not_called_random(create_rewards):
    findings = find_defects(simulate_two_regions(create_rewards), ["episode_rewards"])
    assert not [finding for finding in findings if "at random" in finding.message]
