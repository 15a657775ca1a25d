import numpy as np
import torch
from scipy import stats

from poisonkit.engine.counter_rng import CounterRng, create_member_keys
from poisonkit.rng import Stream


def create_rng(seeds, step=0, stream=Stream.VICTIM):
    return CounterRng(create_member_keys(stream, seeds), step)


def test_distributions():
    rng = create_rng([0])
    assert stats.kstest(rng.sample_normal(50_000)[0], "norm").pvalue > 0.01
    assert stats.kstest(rng.sample_uniform(50_000)[0], "uniform", (-1, 2)).pvalue > 0.01
    counts = np.bincount(rng.sample_integers(torch.tensor([[37]]), 50_000)[0])
    assert len(counts) == 37
    assert stats.chisquare(counts).pvalue > 0.01


def test_steps_seeds_streams_and_calls_are_uncorrelated():
    twice = create_rng([0])
    series = [twice.sample_normal(20_000), twice.sample_normal(20_000)]
    series += [
        each.sample_normal(20_000)
        for each in (create_rng([0], 1), create_rng([1]), create_rng([0], stream=Stream.CRITIC))
    ]
    assert np.abs(np.corrcoef(torch.cat(series)) - np.eye(5)).max() < 0.03


def test_one_position_is_uniform_over_steps():
    keys = create_member_keys(Stream.VICTIM, [3])
    firsts = np.array([CounterRng(keys, step).sample_uniform(1).item() for step in range(2000)])
    assert stats.kstest(firsts, "uniform", (-1, 2)).pvalue > 0.01
    assert abs(np.corrcoef(firsts[:-1], firsts[1:])[0, 1]) < 0.08


def test_a_members_samples_do_not_depend_on_other_members():
    assert torch.equal(create_rng([5, 6, 7], 9).sample_normal(4, 3)[1], create_rng([6], 9).sample_normal(4, 3)[0])
