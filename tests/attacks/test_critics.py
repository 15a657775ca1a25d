from pathlib import Path

import numpy as np
import pytest
from small_runs import CPU
from toy_data import make_toy_dataset

import poisonkit
from poisonkit.attacks import critics
from poisonkit.attacks.attack import AttackSettings
from poisonkit.attacks.critic_check import compute_discounted_returns
from poisonkit.data.ground_truth import GroundTruth
from poisonkit.data.sources.builtin import BUILTINS
from poisonkit.package_data import get_shipped_directory


def test_a_critic_of_other_shapes_is_refused(critic):
    with pytest.raises(poisonkit.PoisonkitError, match=r"takes 4 observations .* data has 5"):
        poisonkit.generate(make_toy_dataset(100, 5), critic=critic)


@pytest.mark.parametrize("change", [lambda x: x + 5, lambda x: x * 3, lambda x: x / 3])
def test_a_critic_of_other_states_is_refused(data, critic, change):
    with pytest.raises(poisonkit.PoisonkitError, match="observation 0 has mean"):
        poisonkit.generate(data.replace(observations=change(data.observations)), critic=critic)


def test_a_critic_fits_another_sample_of_its_data(critic):
    result = poisonkit.generate(make_toy_dataset(1000, seed=5, terminal_rate=0.05), critic=critic)
    assert result.dataset.manifest["details"]["critic_hash"] == critic.content_hash


def test_critics_are_cached_by_content_and_random_attacks_train_none(empty_cache, monkeypatch):
    trainings, train = [], critics.train_critic
    monkeypatch.setattr(critics, "train_critic", lambda *args: trainings.append(1) or train(*args))
    first, same, other = (
        make_toy_dataset(100),
        make_toy_dataset(100).replace(name="copy"),
        make_toy_dataset(100, seed=1),
    )
    hashes = [
        critics.find_critic(each, AttackSettings(critic_steps=2), CPU).content_hash for each in (first, same, other)
    ]
    poisonkit.generate(other, method="random")
    poisonkit.generate(other, method="random-noise")
    assert hashes[0] == hashes[1] != hashes[2]
    assert len(trainings) == 2


def test_critic_settings_choose_the_critic_that_is_trained(empty_cache):
    data, recipe = make_toy_dataset(100), {"algo": "cql", "steps": 2, "settings": {"hidden": [8], "samples": 1}}
    result = poisonkit.generate(data, settings={f"critic_{key}": value for key, value in recipe.items()})
    assert result.summary["critic_hash"] == poisonkit.pretrain(data, **recipe).content_hash
    with pytest.raises(poisonkit.PoisonkitError, match="Did you mean 'hidden'"):
        poisonkit.generate(data, settings={"critic_settings": {"hiden": [8]}})


def test_discounted_returns_stop_at_terminals_and_skip_what_a_timeout_cuts():
    data = make_toy_dataset(8).replace(rewards=np.ones(8), terminals=np.arange(8) == 1, timeouts=np.arange(8) == 7)
    np.testing.assert_array_equal(compute_discounted_returns(data, 0.5), [1.5, 1, 1.96875, 1.9375] + [np.nan] * 4)
    np.testing.assert_array_equal(compute_discounted_returns(data, 0.5, reward_offset=-3)[:2], [-3, -2])


@pytest.mark.parametrize("name", BUILTINS)
def test_shipped_critics(name):
    path = get_shipped_directory("trained_critics") / f"{name}.safetensors"
    record = poisonkit.load_policy(path).record
    assert path.stat().st_size < 2e6
    assert (record["source"], record["algo"]) == (name, "iql")
    assert record["steps"] >= 100_000
    assert record["check"]["correlation"] > 0.5


@pytest.mark.parametrize(
    ("field", "change", "message"),
    [
        ("rewards", lambda x: x * -100, "the reward has mean"),
        ("rewards", lambda x: x + 5, "the reward has mean"),
        ("rewards", lambda x: 2 * x.mean() - x, "correlation of its rewards"),
        ("actions", lambda x: x * 50, "action 0 has mean"),
        ("actions", lambda x: 2 * x.mean(axis=0) - x, "correlation of its actions"),
    ],
)
def test_a_critic_of_other_rewards_or_actions_is_refused(data, critic, field, change, message):
    with pytest.raises(poisonkit.PoisonkitError, match=message):
        poisonkit.generate(data.replace(**{field: change(getattr(data, field))}), critic=critic)


def test_a_released_critic_is_used_with_a_notice_unless_it_was_trained_on_the_same_data(caplog):
    fixtures = Path(__file__).parents[1] / "fixtures" / "release_0_1"
    data = GroundTruth.load(fixtures / "generated.truth.npz").restore_source(poisonkit.load(fixtures / "generated.npz"))
    options = {"critic": fixtures / "attack-critic.safetensors", "rate": 0.1}
    assert poisonkit.generate(data, **options).summary["rows_chosen"] == 6
    assert "only the observations" not in caplog.text
    poisonkit.generate(data.replace(rewards=data.rewards * -100), **options)
    assert "only the observations were compared" in caplog.text


def test_a_cached_critic_is_not_reused_after_the_episodes_or_the_code_change(empty_cache, monkeypatch):
    data, settings = make_toy_dataset(100), AttackSettings(critic_steps=1, critic_settings={"hidden": [4]})
    critics.find_critic(data, settings, CPU)
    critics.find_critic(data.replace(timeouts=np.arange(100) % 7 == 0), settings, CPU)
    monkeypatch.setattr(critics, "hash_package_source", lambda *patterns: "edited")
    critics.find_critic(data, settings, CPU)
    assert len(list(empty_cache.rglob("*.safetensors"))) == 3
