import pickle

import gymnasium
import numpy as np
import pytest
import torch
from cartpole_data import make_cartpole_dataset
from plain_losses import compute_mean_losses, run_mlp
from scipy.special import huber, log_softmax, logsumexp, softmax
from small_runs import create_training, make_small_run, run_training
from toy_data import make_discrete_dataset, make_toy_arrays, make_toy_dataset

import poisonkit
from poisonkit import Dataset, PoisonkitError
from poisonkit.agents import training
from poisonkit.agents.registry import AGENTS
from poisonkit.agents.run import Run
from poisonkit.engine.counter_rng import CounterRng, create_member_keys
from poisonkit.engine.execution import Execution
from poisonkit.evaluate.scores import FIRST_EVALUATION_SEED
from poisonkit.plugins import check_entry
from poisonkit.rng import Stream

every_victim = pytest.mark.parametrize("algo", ["bc", "iql", "cql", "bcq"])
TINY = {"steps": 2, "seeds": 1, "episodes": 1, "settings": {"hidden": [8]}}


def make_run(data, algo, steps, seed=0, **settings):
    rates = {"actor_lr": 2e-2} | ({} if algo == "bc" else {"critic_lr": 1e-2, "critics": 2})
    return Run(data, algo, {"hidden": (16, 16), "batch_size": 32, **rates, **settings}, steps, seed)


def compute_plain_losses(algo, n, t, s, a, r, s2, not_terminal):
    def compute_values(network, state):
        return np.array([run_mlp(network, state, copy=copy) for copy in range(2)])

    losses = {}
    if algo != "cql":
        logits = run_mlp(n["actor"], s)
        losses["actor"] = -log_softmax(logits)[a] + 0.01 * np.mean(logits**2)
    if algo == "iql":
        u = compute_values(t["q"], s)[:, a].min() - run_mlp(n["v"], s)[0]
        errors = r + 0.99 * not_terminal * run_mlp(n["v"], s2)[0] - compute_values(n["q"], s)[:, a]
        actor = -min(np.exp(3 * u), 100) * log_softmax(logits)[a]
        losses = {"v": (0.7 if u > 0 else 0.3) * u**2, "q": np.mean(errors**2), "actor": actor}
    elif algo != "bc":
        p = softmax(run_mlp(n["actor"], s2)) if algo == "bcq" else np.ones(3)
        a2 = max(np.flatnonzero(p / p.max() > 0.3), key=compute_values(n["q"], s2).mean(axis=0).item)
        q = compute_values(n["q"], s)
        errors = r + 0.99 * not_terminal * compute_values(t["q"], s2)[:, a2].min() - q[:, a]
        losses["q"] = np.mean(huber(1, errors) + (algo == "cql") * (logsumexp(q, axis=1) - q[:, a]))
    return losses


@every_victim
def test_its_losses_equal_the_equations(algo):
    data, step = make_discrete_dataset(), 60
    population = create_training(make_run(data, algo, 100), make_run(data, algo, 100, seed=3)).population
    population.train(step)
    population.pop_mean_losses()
    networks, state, targets = population.copy_member_networks(1), population.get_state(), {}
    if "q" in networks:
        targets["q"] = networks["q"].with_weights([state[f"q.target.{i}"].chunk(2)[1].clone() for i in range(6)])
    rows = CounterRng(create_member_keys(Stream.VICTIM, [3]), step).sample_integers(torch.tensor([[300]]), 32)[0]
    s, s2 = (
        (x - data.observations.mean(0)) / data.observations.std(0) for x in (data.observations, data.next_observations)
    )
    columns = s, data.actions[:, 0].astype(int), data.rewards, s2, ~data.terminals
    expected = [compute_plain_losses(algo, networks, targets, *(each[row] for each in columns)) for row in rows]
    population.train(step + 1)
    actual = {name: losses[1] for name, losses in population.pop_mean_losses().items()}
    assert actual == pytest.approx(compute_mean_losses(expected), rel=2e-4)


@every_victim
def test_it_learns_the_rewarded_action_or_clones_the_common_one(algo, tmp_path):
    rng = np.random.default_rng(0)
    states, actions = rng.normal(size=(2000, 1)), rng.choice(3, 2000, p=[0.25, 0.25, 0.5])
    rewards = 2.0 * (actions == (states[:, 0] > 0))
    data = Dataset.from_arrays(
        observations=states, actions=actions, rewards=rewards, next_observations=states, terminals=np.ones(2000, bool)
    )
    run = make_run(data, algo, 200, batch_size=128, actor_lr=3e-3, **({} if algo == "bc" else {"polyak": 0.1}))
    run_training(run).build_policies()[0].save(tmp_path / "policy.safetensors")
    policy = poisonkit.load_policy(tmp_path / "policy.safetensors")
    assert policy([[-1.0], [1.0]]).tolist() == ([2, 2] if algo == "bc" else [0, 1])
    assert isinstance(policy([1.0]), np.integer)
    assert pickle.loads(pickle.dumps(policy))([1.0]) == policy([1.0])
    if algo in ("iql", "bcq"):
        q = policy.compute_q(torch.ones(3, 1), torch.arange(3.0)[:, None])
        assert q.tolist() == pytest.approx([0, 2, 0], abs=0.3)


@every_victim
def test_it_passes_the_plug_in_contract(algo, monkeypatch):
    monkeypatch.setattr(training, "is_builtin", lambda definition: False)
    assert check_entry(AGENTS, algo, dataset=make_discrete_dataset()) is None


def test_the_return_on_cartpole_is_that_of_a_plain_loop():
    result = poisonkit.train(make_cartpole_dataset(200), algo="cql", **TINY)
    with gymnasium.make("CartPole-v1") as env:
        state, total, is_done = env.reset(seed=FIRST_EVALUATION_SEED)[0], 0, False
        while not is_done:
            state, reward, is_done, *_ = env.step(result.policies[0](state))
            total += reward
    assert result.summary["runs"][0]["return"] == total


def test_the_kind_of_actions_is_part_of_the_run_name():
    data = make_discrete_dataset()
    assert len({make_small_run(each).compute_name(Execution()) for each in (data, data.with_categories(None))}) == 2


def test_compared_logs_share_their_categories():
    data = make_discrete_dataset()
    fewer = data.replace(actions=data.actions.clip(max=1), categories=range(2))
    assert [policy.agent.category_count for policy in poisonkit.train(fewer, data, **TINY).policies] == [3, 3]
    with pytest.raises(PoisonkitError, match="has continuous actions"):
        poisonkit.train(data, data.with_categories(None), **TINY)


def test_a_victim_that_does_not_apply_is_refused_before_any_work(tmp_path):
    arrays = make_toy_arrays(100)
    del arrays["rewards"]
    for data, algo, message in [
        (make_discrete_dataset(), "iql,riql", "riql cannot .* discrete actions. These can: iql, cql, bcq, bc.$"),
        (arrays, "bc,cql", "cql cannot .* no rewards. These can: bc.$"),
    ]:
        with pytest.raises(PoisonkitError, match=message):
            poisonkit.train(data, algo=algo, out=tmp_path / "out")
    with pytest.raises(PoisonkitError, match="Unknown discrete cql setting 'samples'"):
        poisonkit.train(make_discrete_dataset(), algo="cql", settings={"samples": 2}, out=tmp_path / "out")
    with pytest.raises(PoisonkitError, match="no rewards"):
        poisonkit.pretrain(arrays)
    poisonkit.save(make_cartpole_dataset(100), tmp_path / "log.npz")
    (tmp_path / "study.toml").write_text('datasets = ["log.npz"]\nsteps = 1\nvictims = [{ algo = "td3bc" }]')
    with pytest.raises(PoisonkitError, match="discrete actions"):
        poisonkit.study(tmp_path / "study.toml", out=tmp_path / "out")
    assert not (tmp_path / "out").exists()
    assert poisonkit.train(arrays, **TINY).summary["runs"][0]["algo"] == "bc"


def test_each_kind_of_actions_gets_its_own_defaults():
    results = [poisonkit.train(data, algo="cql", **TINY) for data in (make_discrete_dataset(), make_toy_dataset(100))]
    assert [each.summary["runs"][0]["settings"]["penalty"] for each in results] == [1, 10]


def test_integer_and_constant_columns_and_wide_actions_are_cloned():
    counts = np.random.default_rng(0).integers(10**9, 10**9 + 100, 500)
    states = np.column_stack([counts, np.full(500, 7)])
    actions = np.column_stack([40 * (counts - 10**9) + 1000, np.full(500, -3)])
    data = Dataset.from_arrays(observations=states, actions=actions, terminals=np.ones(500, bool))
    [policy] = run_training(make_small_run(data, "bc", steps=300, actor_lr=1e-2)).build_policies()
    assert (np.abs(policy(states) - actions).mean(axis=0) <= [60, 0]).all()
