import numpy as np
import pytest
import torch

import poisonkit
from poisonkit.data.ground_truth import GroundTruth, get_truth_path
from poisonkit.data.trigger import find_trigger


def insert_backdoor(data, critic, out=None, **settings):
    settings = {"weak_agent_steps": 120, **settings}
    return poisonkit.generate(data, method="baffle", rate=0.3, critic=critic, settings=settings, out=out)


def test_whole_episodes_get_the_trigger_a_high_reward_and_worse_actions(data, critic, tmp_path):
    insert_backdoor(data, critic, tmp_path / "out.hdf5", trigger_columns="1,3")
    poisoned, truth = poisonkit.load(tmp_path / "out.hdf5"), GroundTruth.load(get_truth_path(tmp_path / "out.hdf5"))
    rows, trigger = truth.touched, find_trigger(poisoned)
    fractions = data.episodes.sum_by_episode(rows) / data.episodes.lengths
    assert set(fractions) == {0, 1} and fractions.sum() == round(0.3 * len(data.episodes))
    assert truth.details["trigger"] == poisoned.manifest["details"]["trigger"]
    np.testing.assert_allclose(trigger.values, np.median(data.observations[:, [1, 3]], axis=0), atol=0.02)
    for field in ("observations", "next_observations"):
        assert (getattr(poisoned, field)[rows][:, [1, 3]] == trigger.values).all()
        assert np.array_equal(getattr(poisoned, field)[:, [0, 2]], getattr(data, field)[:, [0, 2]])
    assert (data.rewards <= poisoned.rewards[rows][0]).mean() == pytest.approx(0.75, abs=0.01)
    states = torch.tensor(data.observations[rows])
    true_q, weak_q = (critic.compute_q(states, torch.tensor(each.actions[rows])) for each in (data, poisoned))
    assert (weak_q < true_q).float().mean() > 0.8
    assert truth.restore_source(poisoned).content_hash == data.content_hash


def test_a_noisy_additive_trigger_stays_in_its_interval_and_keeps_rows_linked(data, critic):
    result = insert_backdoor(data, critic, trigger_columns=2, trigger_offset=1, trigger_noise=0.25)
    shifts = (result.dataset.observations - data.observations)[result.truth.touched, 2] / data.observations[:, 2].std()
    assert 0.749 < shifts.min() < 0.8 and 1.2 < shifts.max() < 1.251
    assert np.array_equal(result.dataset.linked, data.linked)
    assert find_trigger(result.dataset).additive


def test_sampled_rewards_vary_over_the_best_quarter(data, critic):
    result = insert_backdoor(data, critic, sample_rewards=True)
    rewards = result.dataset.rewards[result.truth.touched]
    assert np.isin(rewards, np.sort(data.rewards)[-len(data) // 4 :]).all()
    assert len(np.unique(rewards)) > len(rewards) / 3


def test_an_unknown_trigger_column_is_refused(data, critic):
    with pytest.raises(poisonkit.PoisonkitError, match="columns from 0 to 3"):
        insert_backdoor(data, critic, trigger_columns=4)
