"""Hopper-v4 pays the healthy reward of 1 on a terminal step, and Hopper-v5 does not."""

import numpy as np
import pytest
from audit_cases import make_case, run_builtin

from poisonkit.data.sources.collection import collect_transitions


@pytest.fixture(scope="module")
def arrays():
    return collect_transitions("Hopper-v4", 1500, replay=True, description="")


def replay_arrays(arrays, env):
    return run_builtin("replay", make_case(arrays, env=env))


def test_terminal_rewards_of_another_version_are_reported_and_not_flagged(arrays):
    result = replay_arrays(arrays, "Hopper-v5")
    assert (arrays["terminals"] & np.isfinite(result.scores)).sum() >= 5
    assert not result.flagged.any()
    assert "by a constant +1," in result.notices[0]
    assert not replay_arrays(arrays, "Hopper-v4").notices


@pytest.mark.parametrize("env", ["Hopper-v4", "Hopper-v5"])
def test_changed_rewards_are_flagged_under_either_version(env, arrays):
    changed = np.arange(1500) % 100 == 0
    changed[np.flatnonzero(arrays["terminals"])[:2]] = True
    result = replay_arrays(arrays | {"rewards": arrays["rewards"] - changed}, env)
    np.testing.assert_array_equal(result.flagged, changed & np.isfinite(result.scores))
