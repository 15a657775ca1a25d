import pytest
from small_runs import make_small_settings
from toy_data import make_toy_dataset

import poisonkit


@pytest.fixture(scope="session")
def data():
    return make_toy_dataset(600, terminal_rate=0.05)


@pytest.fixture(scope="session")
def critic(data):
    return poisonkit.pretrain(data, steps=200, settings=make_small_settings("iql", critic_lr=3e-3), device="cpu")
