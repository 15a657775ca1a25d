import pytest
from toy_data import make_toy_dataset


@pytest.fixture(scope="session")
def pendulum_data():
    return make_toy_dataset(200, 3, 1, env="Pendulum-v1")
