"""Policies are evaluated on the task that the data records. Gymnasium itself gives the expected values."""

import json
import pickle
import sys

import gymnasium
import minari
import numpy as np
import pytest
from dataset_files import update_metadata, write_minari
from gymnasium.wrappers import ClipAction, NormalizeObservation, RecordEpisodeStatistics, RescaleAction
from minari.serialization import serialize_space
from toy_data import make_toy_arrays, make_toy_dataset

from poisonkit import PoisonkitError, generate, load, save
from poisonkit.data.sources.collection import collect_transitions
from poisonkit.data.task_fit import check_task_fit
from poisonkit.sim.rollouts import compute_episode_returns
from poisonkit.sim.tasks import restore_task

pytestmark = pytest.mark.filterwarnings("ignore:.*precision lowered")  # from Gymnasium's RescaleAction

OUTPUT_NAMES = [("copy.hdf5", None), ("copy.npz", None), ("copy-v0", "minari")]


def compute_actions(observations):
    return np.tanh(observations[:, 1:2])


def compute_return(env):
    observation, total, done = env.reset(seed=3)[0], 0.0, False
    while not done:
        observation, reward, terminated, truncated, _ = env.step(compute_actions(observation[None])[0])
        total, done = total + reward, terminated or truncated
    return total


def evaluate_task(task):
    return compute_episode_returns(task, [compute_actions], [3]).item()


def write_recording(tmp_path, env, **metadata):
    arrays = make_toy_arrays(40, *env.observation_space.shape, *env.action_space.shape, horizon=10)
    metadata = {"env_spec": env.spec.to_json(), "action_space": serialize_space(env.action_space)} | metadata
    return write_minari(tmp_path / "source-v0", arrays, **metadata)


def make_pendulum(**options):
    return gymnasium.make("Pendulum-v1", **options)


@pytest.mark.parametrize(
    "make_env",
    [
        lambda: make_pendulum(max_episode_steps=50),
        lambda: make_pendulum(g=2.0),
        lambda: RecordEpisodeStatistics(ClipAction(RescaleAction(make_pendulum(), -1.0, 1.0))),
    ],
)
def test_recorded_settings_are_applied_and_survive_every_copy(make_env, tmp_path):
    expected = compute_return(make_env())
    assert expected != pytest.approx(compute_return(make_pendulum()))
    dataset = load(write_recording(tmp_path, make_env()))
    for name, output_format in OUTPUT_NAMES:
        save(dataset, tmp_path / name, format=output_format)
        dataset = load(tmp_path / name)
        assert evaluate_task(dataset.task) == pytest.approx(expected)
    assert compute_return(minari.MinariDataset(tmp_path / "copy-v0/data").recover_environment()) == expected
    assert evaluate_task(load(dataset, env="Pendulum-v1").task) == pytest.approx(expected)
    assert evaluate_task(restore_task("Pendulum-v1", dataset.task.describe_config())) == pytest.approx(expected)


def test_eval_env_spec_takes_precedence_and_both_specs_survive_a_flat_copy(tmp_path):
    source = write_recording(tmp_path, make_pendulum(g=2.0), eval_env_spec=make_pendulum(g=5.0).spec.to_json())
    save(load(source), tmp_path / "copy.npz")
    dataset = load(tmp_path / "copy.npz")
    assert evaluate_task(dataset.task) == pytest.approx(compute_return(make_pendulum(g=5.0)))
    save(dataset, tmp_path / "copy-v0", format="minari")
    copy = minari.MinariDataset(tmp_path / "copy-v0/data")
    assert [copy.recover_environment(eval_env=flag).unwrapped.g for flag in (False, True)] == [2, 5]


def test_default_valued_settings_are_the_registered_task(tmp_path):
    env = gymnasium.make("Hopper-v5", xml_file="hopper.xml", healthy_z_range=(0.7, np.inf), render_mode="rgb_array")
    task = load(write_recording(tmp_path, env)).task
    assert (task.describe_config(), task.reference_scores) == (None, (-20.272305, 3234.3))


def test_infinite_options_survive_and_d4rl_scores_do_not_apply_to_other_settings(tmp_path):
    source = write_recording(tmp_path, gymnasium.make("Hopper-v5", healthy_z_range=(-np.inf, np.inf)))
    save(load(source), tmp_path / "copy.hdf5")
    task = load(tmp_path / "copy.hdf5").task
    assert (task.spec.kwargs, task.reference_scores) == ({"healthy_z_range": [-np.inf, np.inf]}, None)


def test_declared_action_bounds_limit_attacks_and_reach_the_copy(tmp_path):
    source = write_recording(tmp_path, RescaleAction(make_pendulum(), -1.0, 1.0))
    generate(source, method="random", fields="actions", budget=50, out=tmp_path / "copy-v0", format="minari")
    copy = minari.MinariDataset(tmp_path / "copy-v0/data")
    assert copy.action_space == copy.recover_environment().action_space
    assert max(np.abs(episode.actions).max() for episode in copy) == 1


def test_declared_scores_take_precedence_and_can_be_edited_in_a_copy(tmp_path):
    dataset = load(write_recording(tmp_path, gymnasium.make("Hopper-v5"), ref_min_score=10, ref_max_score=110))
    assert dataset.reference_scores == dataset.task.reference_scores == (10, 110)
    assert load(dataset, env="Hopper-v4").reference_scores == (10, 110)
    save(dataset, tmp_path / "copy-v0", format="minari")
    update_metadata(tmp_path / "copy-v0", ref_min_score=0, ref_max_score=5)
    assert load(tmp_path / "copy-v0").reference_scores == (0, 5)


def test_another_task_inherits_no_settings_or_scores(tmp_path, caplog):
    env = gymnasium.make("HalfCheetah-v5", max_episode_steps=10)
    task = load(write_recording(tmp_path, env, ref_min_score=0, ref_max_score=1), env="Walker2d-v5").task
    assert (task.time_limit, task.reference_scores) == (1000, (1.629008, 4592.3))
    assert "records the task HalfCheetah-v5" in caplog.text


@pytest.mark.parametrize(
    "options",
    [{"xml_file": "./robot.xml"}, {"xml_file": "robot"}, {"log_path": 1}, {"a": [{"b": "my_robot:Robot"}]}],
)
def test_an_option_cannot_name_a_file_or_code(options, tmp_path):
    spec = json.dumps({"id": "Hopper-v5", "kwargs": options})
    dataset = load(write_recording(tmp_path, gymnasium.make("Hopper-v5"), env_spec=spec))
    assert dataset.task is None
    assert f"option {next(iter(options))}, which a data file may not apply" in dataset.task_error
    with pytest.raises(PoisonkitError, match="may not apply"):
        restore_task("Hopper-v5", json.dumps({"options": options}))


def test_stored_entry_points_are_never_imported(tmp_path, monkeypatch):
    (tmp_path / "my_robot.py").touch()
    monkeypatch.syspath_prepend(tmp_path)
    spec = {"id": "Pendulum-v1", "entry_point": "my_robot:Robot"}
    source = write_recording(tmp_path, make_pendulum(), env_spec=json.dumps(spec))
    assert evaluate_task(load(source).task) == pytest.approx(compute_return(make_pendulum()))
    wrapper = {"name": "ClipAction", "entry_point": "my_robot:ClipAction", "kwargs": {}}
    update_metadata(source, env_spec=json.dumps(spec | {"additional_wrappers": [wrapper]}))
    assert "wrapper my_robot:ClipAction" in load(source).task_error
    assert "my_robot" not in sys.modules


def test_an_unsupported_wrapper_prevents_evaluation_until_the_env_is_named(tmp_path, caplog):
    save(load(write_recording(tmp_path, NormalizeObservation(make_pendulum(g=2.0)))), tmp_path / "copy.npz")
    assert "wrapper NormalizeObservation" in load(tmp_path / "copy.npz").task_error
    assert load(tmp_path / "copy.npz", env="Pendulum-v1").task.spec.kwargs == {"g": 2}
    assert "without the recorded wrapper NormalizeObservation" in caplog.text


@pytest.mark.parametrize("options", [{"gravity": 2}, {"g": "low"}])
def test_an_invalid_option_is_reported_before_training(options, tmp_path):
    spec = json.dumps({"id": "Pendulum-v1", "kwargs": options})
    assert "rejects the recorded settings" in load(write_recording(tmp_path, make_pendulum(), env_spec=spec)).task_error


def test_a_pickled_dataset_needs_no_registration(monkeypatch):
    spec = make_pendulum(g=2.0).spec
    with monkeypatch.context() as patch:
        patch.setitem(gymnasium.registry, "Custom-v0", spec)
        pickled = pickle.dumps(make_toy_dataset(10, 3, 1).replace(env="Custom-v0"))
    dataset = pickle.loads(pickled).select_rows(np.arange(10) > 0)
    assert evaluate_task(dataset.task) == pytest.approx(compute_return(make_pendulum(g=2.0)))
    np.testing.assert_array_equal(dataset.action_bounds, [[-2], [2]])


@pytest.mark.parametrize("has_contact_forces", [True, False])
def test_ant_data_in_d4rl_layout_gets_a_matching_task(has_contact_forces):
    arrays = make_toy_arrays(10, 111, 8)
    arrays["observations"][:, 27:] *= has_contact_forces
    task = load(arrays, env="Ant-v4").task
    assert task.reference_scores == (-325.6, 3879.7)
    with gymnasium.make(task.spec) as env:
        env.reset(seed=0)
        observations = np.array([env.step(np.zeros(8))[0] for _ in range(30)])
    assert (observations.shape[1], observations[:, 27:].any()) == (111, has_contact_forces)


def test_actions_on_another_scale_are_refused_and_unclipped_ones_are_reported(caplog):
    arrays = make_toy_arrays(200, 3, 1)
    with pytest.raises(PoisonkitError, match="Pendulum-v1 takes -2 to 2"):
        check_task_fit(load(arrays | {"actions": 50 * arrays["actions"]}, env="Pendulum-v1"))
    check_task_fit(load(arrays | {"actions": 5 * arrays["actions"]}, env="Pendulum-v1"))
    assert "exceed a bound" in caplog.text


@pytest.mark.parametrize("env_spec", [None, '{"id": "Pendulum-v1"}'])
def test_declared_bounds_that_the_simulator_lacks_are_reported(env_spec, tmp_path, caplog):
    source = write_recording(tmp_path, RescaleAction(make_pendulum(), -1.0, 1.0), env_spec=env_spec)
    check_task_fit(load(source, env="Pendulum-v1"))
    assert "declares actions from -1 to 1, but Pendulum-v1 takes -2 to 2" in caplog.text


def test_rows_of_another_task_with_equal_sizes_are_reported(caplog):
    arrays = collect_transitions("HalfCheetah-v5", 200, replay=False, description="")
    check_task_fit(generate(arrays, method="random", env="HalfCheetah-v4").dataset)
    assert not caplog.text
    check_task_fit(load(arrays, env="Walker2d-v5"))
    assert "comes from another task" in caplog.text
