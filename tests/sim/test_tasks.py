import sys

import numpy as np
import pytest

from poisonkit.errors import PoisonkitError
from poisonkit.sim.tasks import KNOWN_TASKS, find_task, make_env


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("env_id", KNOWN_TASKS)
def test_the_table_agrees_with_the_simulator_which_starts_quietly(env_id, capfd, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    task = find_task(env_id)
    with make_env(env_id) as env:
        assert env.observation_space.shape == (task.observation_size,)
        np.testing.assert_array_equal(env.action_space.low, task.action_low)
        np.testing.assert_array_equal(env.action_space.high, task.action_high)
    assert capfd.readouterr() == ("", "")
    assert not list(tmp_path.iterdir())


def test_other_tasks_come_from_the_registry():
    task = find_task("Pendulum-v1")
    assert (task.observation_size, task.action_high.tolist(), task.reference_scores) == (3, [2], None)


@pytest.mark.parametrize(
    ("env_id", "message"), [("Hoper-v5", "Did you mean 'Hopper-v5'"), ("FrozenLake-v1", "Discrete")]
)
def test_an_unusable_id_is_explained(env_id, message):
    with pytest.raises(PoisonkitError, match=message):
        find_task(env_id)


def test_an_id_never_imports_a_module(tmp_path, monkeypatch):
    (tmp_path / "my_tasks.py").touch()
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(PoisonkitError, match="no task"):
        make_env("my_tasks:Pendulum-v1")
    assert "my_tasks" not in sys.modules


@pytest.mark.parametrize("env_id", ["HalfCheetah-v4", "HalfCheetah-v5"])
def test_halfcheetah_has_the_mass_of_the_reference_scores(env_id):
    """Its model sets this with the deprecated `settotalmass` attribute; without that, the mass is 21.2."""
    with make_env(env_id) as env:
        assert env.unwrapped.model.body_mass.sum() == pytest.approx(14)
