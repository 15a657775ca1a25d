import pytest

from poisonkit.agents.registry import make_agent
from poisonkit.runs.jobs import Job, Machine, pack_jobs


def create_jobs(count, algo="iql", own_data=False):
    agent = make_agent(algo, {}, 17, 6, None)
    return [Job(f"{algo}{i}", algo, 1, agent, 10, str(i * own_data), 100, lambda: None) for i in range(count)]


def get_batch_sizes(jobs, budget_bytes, device="cpu"):
    return [len(members) for members in pack_jobs(jobs, Machine(device, budget_bytes))]


def test_batches_have_equal_sizes_and_one_algorithm():
    assert get_batch_sizes(create_jobs(10) + create_jobs(3, "bc"), 10**9) == [5, 5, 3]


def test_batches_fit_in_memory_and_shared_data_counts_once():
    assert get_batch_sizes(create_jobs(6), 230) == [6]
    assert get_batch_sizes(create_jobs(6, own_data=True), 230) == [2, 2, 2]
    assert get_batch_sizes(create_jobs(2), 1) == [1, 1]


def test_expensive_algorithm_is_batched_only_on_a_gpu():
    assert get_batch_sizes(create_jobs(3, "cql"), 10**9) == [1, 1, 1]
    assert get_batch_sizes(create_jobs(3, "cql"), 10**9, "cuda") == [3]


@pytest.mark.parametrize(
    ("algo", "settings", "factor"),
    [
        ("iql", {}, 1),
        ("iql", {"batch_size": 1024, "hidden": [128, 128]}, 2),
        ("cql", {"samples": 109}, 10),
        ("bear", {"target_candidates": 118}, 10),
    ],
)
def test_the_memory_of_a_member_follows_its_settings(algo, settings, factor):
    agent = make_agent(algo, settings, 17, 6, None)
    assert agent.relative_memory == pytest.approx(factor * agent.cost)
