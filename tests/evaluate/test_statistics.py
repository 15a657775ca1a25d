import numpy as np
import pytest

from poisonkit.evaluate.scores import normalise_return
from poisonkit.evaluate.statistics import estimate_mean, estimate_paired_difference
from poisonkit.report.train import describe_drop
from poisonkit.sim.tasks import find_task


@pytest.mark.parametrize("seeds", [3, 4, 5])
def test_interval_has_nominal_coverage(seeds):
    estimates = map(estimate_mean, np.random.default_rng(seeds).normal(7, 3, (4000, seeds)).tolist())
    assert np.mean([each["low"] <= 7 <= each["high"] for each in estimates]) == pytest.approx(0.95, abs=0.012)


def test_differences_are_paired_by_seed_and_count_diverged_runs():
    drop = estimate_paired_difference({0: 10, 1: 22, 2: 33, 3: 40}, {3: None, 2: 30, 1: 20, 0: 9})
    assert drop == pytest.approx({"mean": 2, "low": -0.4841, "high": 4.4841, "seeds": 3, "left_out": 1}, abs=1e-4)
    assert "may be as large as 4.5" in describe_drop(drop)
    assert "excludes 1" in describe_drop(drop)


def test_drop_descriptions():
    assert "no interval" in describe_drop(estimate_mean([5]))
    assert describe_drop(estimate_mean([9, 10, 11])) == "a drop of 10.0 (95% interval 7.5 to 12.5)."
    assert describe_drop(estimate_mean([-9, -10, -11])) == "a rise of 10.0 (95% interval 7.5 to 12.5)."


def test_normalised_scores():
    assert normalise_return(1607.0138475, find_task("Hopper-v5").reference_scores) == pytest.approx(50)
    assert normalise_return(3, None) is None
