"""What every victim in the registry must do."""

import numpy as np
import plain_losses
import pytest
import torch
from small_runs import create_training, flatten_weights, make_small_run, run_training
from toy_data import make_toy_dataset

from poisonkit import Dataset, load_policy
from poisonkit.agents.registry import AGENTS
from poisonkit.engine.counter_rng import CounterRng, create_member_keys
from poisonkit.rng import Stream

every_victim = pytest.mark.parametrize("algo", AGENTS)
VARIANTS = [(algo, 0.0) for algo in AGENTS] + [(algo, 0.2) for algo, agent in AGENTS.items() if agent.sam_networks]


def compute_bandit_reward(states, actions):
    return -((actions[:, 0] - 3 - states[:, 0]) ** 2)


def create_bandit_dataset():
    """One-step episodes: the best action is 3 + s, within [1, 5]. The data's policy is biased upwards, and noisy."""
    rng = np.random.default_rng(0)
    states = rng.uniform(-0.8, 0.8, (3000, 1))
    actions = (3.4 + states + rng.normal(0, 0.5, (3000, 1))).clip(1, 5)
    rewards = compute_bandit_reward(states, actions)
    return Dataset.from_arrays(
        observations=states, actions=actions, rewards=rewards, next_observations=states, terminals=np.ones(3000, bool)
    )


@every_victim
def test_it_does_better_than_its_data(algo):
    data, rates = create_bandit_dataset(), dict.fromkeys(("actor_lr", "critic_lr", "vae_lr", "model_lr"), 5e-3)
    run = make_small_run(
        data,
        algo,
        steps=700,
        batch_size=64,
        polyak=0.05,
        reward_scale=5,
        penalty=0.5,
        mmd_threshold=0.15,
        max_perturbation=0.2,
        **rates,
    )
    [policy] = run_training(run).build_policies()
    achieved = compute_bandit_reward(data.observations, policy(data.observations)).mean()
    # Removing the noise alone gives -0.16; a victim that reads rewards must also remove the bias.
    assert data.rewards.mean() < -0.39
    assert achieved > (-0.1 if "q" in policy.networks else -0.22)


@pytest.mark.parametrize(
    ("algo", "settings"),
    [
        *((algo, {}) for algo in AGENTS),
        ("riql", {"quantile": 0.1, "sigma": 3, "terminal_scale": 2}),
        ("rebrac", {"actor_penalty": 0.3, "critic_penalty": 0.7}),
        ("tracer", {"quantile": 0.1, "sigma": 3, "terminal_scale": 2, "consistency_end": 50, "min_entropy_weight": 0}),
    ],
)
def test_its_losses_equal_the_equations(algo, settings):
    data, step = make_toy_dataset(300, terminal_rate=0.2), 31
    # Fast learning first, so that targets differ from their networks and the learned numbers from their starts.
    run = make_small_run(data, algo, steps=100, seed=3, actor_lr=5e-3, critic_lr=5e-3, **settings)
    shared = {key: value for key, value in run.settings.items() if key not in run.agent.member_settings}
    training = create_training(make_small_run(make_toy_dataset(100, seed=1), algo, steps=100, **shared), run)
    population = training.population
    population.train(step)
    population.pop_mean_losses()
    networks, state = population.copy_member_networks(1), population.get_state()
    targets = {
        name: network.with_weights(
            [state[f"{name}.target.{i}"].chunk(2)[1].clone() for i in range(len(network.weights))]
        )
        for name, network in networks.items()
        if f"{name}.target.0" in state
    }
    rng = CounterRng(create_member_keys(Stream.VICTIM, [3]), step)
    rows = rng.sample_integers(torch.tensor([[300]]), 32)[0].numpy()
    states = np.vstack([data.observations, data.next_observations]) if algo in ("riql", "tracer") else data.observations
    s, s2 = ((x[rows] - states.mean(0)) / states.std(0) for x in (data.observations, data.next_observations))

    def scale_actions(actions):
        return 2 * (actions - data.actions.min(0)) / np.ptp(data.actions, axis=0) - 1

    a = scale_actions(data.actions[rows])
    batch = list(zip(s, a, data.rewards[rows], s2, ~data.terminals[rows], strict=True))

    if AGENTS[algo].reads_next_actions:
        next_a = [None if data.episode_ends[row] else scale_actions(data.actions[row + 1]) for row in rows]
        batch = [(*transition, action) for transition, action in zip(batch, next_a, strict=True)]

    def draw_noise(kind, *shape, copies=()):
        return getattr(rng, f"sample_{kind}")(*copies, 32, *shape)[0].double().numpy()

    expected = getattr(plain_losses, f"compute_{algo}_losses")(networks, targets, batch, draw_noise, **settings)
    population.train(step + 1)
    assert {name: loss[1] for name, loss in population.pop_mean_losses().items()} == pytest.approx(
        expected, rel=2e-4, abs=1e-6
    )


@every_victim
def test_it_saves_loads_and_keeps_to_the_bounds(algo, tmp_path):
    data = make_toy_dataset(200, 3, 1, env="Pendulum-v1")
    [policy] = run_training(make_small_run(data, algo)).build_policies()
    policy.save(tmp_path / "policy.safetensors")
    loaded = load_policy(tmp_path / "policy.safetensors")
    assert np.array_equal(loaded(data.observations), policy(data.observations))
    np.testing.assert_allclose(loaded(data.observations[5]), policy(data.observations)[5], atol=1e-5)
    assert 1 < np.abs(loaded(1e4 * data.observations)).max() <= 2


@pytest.mark.parametrize(("algo", "sam"), VARIANTS)
def test_it_resumes_bit_for_bit(algo, sam):
    run = make_small_run(make_toy_dataset(200), algo, steps=12, sam=sam)
    first, second = create_training(run), create_training(run)
    first.population.train(5)
    second.population.load_state(first.population.get_state())
    second.population.train()
    assert torch.equal(flatten_weights(second), flatten_weights(run_training(run)))


@pytest.mark.parametrize(("algo", "sam"), VARIANTS)
def test_members_are_independent_even_of_one_that_diverges(algo, sam):
    data, sam_on = make_toy_dataset(200), AGENTS[algo].sam_networks
    run = make_small_run(data, algo, seed=1, sam=sam, sam_on=sam_on)
    together = create_training(
        make_small_run(make_toy_dataset(150, seed=2), algo, sam=2 * sam, sam_on=sam_on),
        run,
        make_small_run(data, algo, seed=2),
    )
    together.population.networks()["actor"].weights[0][0] = torch.nan
    together.population.train()
    assert [policy is None for policy in together.build_policies()] == [True, False, False]
    torch.testing.assert_close(flatten_weights(together, 1), flatten_weights(run_training(run)), atol=2e-5, rtol=0)


@every_victim
def test_constant_dimensions_and_zero_rewards_give_no_nan(algo):
    data = make_toy_dataset(100, horizon=1000, terminal_rate=0)
    states = {name: getattr(data, name) * np.float32([0, 1, 1, 1]) for name in ("observations", "next_observations")}
    data = data.replace(**states, actions=data.actions * np.float32([0, 1]) + 7, rewards=0 * data.rewards)
    [policy] = run_training(make_small_run(data, algo)).build_policies()
    assert (policy(data.observations)[:, 0] == 7).all()


@pytest.mark.parametrize("algo", [algo for algo, sam in VARIANTS if sam])
def test_sam_with_rho_zero_is_no_sam(algo):
    data = make_toy_dataset(200)
    beside_sam = run_training(*(make_small_run(data, algo, sam=rho, sam_on=("v", "q", "actor")) for rho in (0, 0.5)))
    without = run_training(make_small_run(data, algo), make_small_run(data, algo))
    assert torch.equal(flatten_weights(beside_sam, 0), flatten_weights(without, 0))
    assert not torch.allclose(flatten_weights(beside_sam, 1), flatten_weights(without, 1), atol=1e-4)
