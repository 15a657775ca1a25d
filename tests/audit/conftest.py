from functools import cache

import pytest
from toy_data import make_toy_dataset

import poisonkit


@pytest.fixture(scope="session")
def toy():
    return make_toy_dataset(2000, 6, 2)


@pytest.fixture(scope="session")
def poison_and_audit(toy):
    """A poisoning of `toy` by `random`, and its audit. Each is made once."""

    @cache
    def make_data(fields, rate, per_transition=False):
        poisoning = poisonkit.generate(toy, method="random", fields=fields, rate=rate, per_transition=per_transition)
        return poisoning, poisonkit.audit(poisoning.dataset)

    return make_data


@pytest.fixture(scope="module")
def suite(tmp_path_factory):
    path = tmp_path_factory.mktemp("suite") / "small.toml"
    path.write_text('decide = ["states", "actions"]\neffort = {steps = 80, width = 16}')
    return path
