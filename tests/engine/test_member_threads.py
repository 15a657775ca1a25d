import pytest
import torch
from small_runs import create_training, flatten_weights, make_small_run, run_training
from toy_data import make_toy_dataset

from poisonkit.engine import member_threads


@pytest.fixture
def _two_threads():
    with member_threads._set_thread_count(2):
        yield


@pytest.mark.usefixtures("_two_threads")
@pytest.mark.parametrize(("algo", "sam"), [("riql", 0.1), ("td3bc", 0.0), ("cql", 0.0)])
def test_members_on_threads_follow_the_batched_population_and_resume_exactly(algo, sam, monkeypatch):
    runs = [
        make_small_run(make_toy_dataset(200 + seed), algo, steps=13, seed=seed, sam=sam * seed) for seed in range(3)
    ]
    expected = run_training(*runs).population.get_state()
    monkeypatch.setattr(member_threads, "MIN_MEMBER_WORK", 0)
    uninterrupted, first, second = run_training(*runs), create_training(*runs), create_training(*runs)
    torch.testing.assert_close(uninterrupted.population.get_state(), expected, rtol=1e-3, atol=1e-5)
    first.population.train(7)
    second.population.load_state(first.population.get_state())
    second.population.train()
    assert all(
        torch.equal(flatten_weights(second, member), flatten_weights(uninterrupted, member)) for member in range(3)
    )
    assert torch.get_num_threads() == 2
