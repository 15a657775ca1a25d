"""A second evaluator reaches results, curves and reports without a change to training or storage."""

import csv
from dataclasses import dataclass

import pytest
from toy_data import make_toy_dataset

import poisonkit
from poisonkit.evaluate.base import Evaluator
from poisonkit.evaluate.rollout import RolloutEvaluator
from poisonkit.runs import pipeline


@dataclass
class ActionEvaluator(Evaluator):
    """The policy's action in one row of its training data."""

    row: int
    policy_count: int = 0
    metric_names = ("action",)

    def get_parameters(self, task):
        return {"row": self.row}

    def evaluate(self, policies, context):
        self.policy_count += len(policies)
        return [{"action": float(each(context.load_dataset(each).observations[self.row])[0])} for each in policies]


@pytest.mark.parametrize("is_used_in_training", [False, True])
def test_metrics_are_computed_once_for_each_parameter_value(tmp_path, monkeypatch, is_used_in_training):
    datasets = [make_toy_dataset(50, 3, 1, seed) for seed in range(2)]

    def train_with(*evaluators):
        monkeypatch.setattr(pipeline, "create_evaluators", lambda episodes: [RolloutEvaluator(episodes), *evaluators])
        return poisonkit.train(*datasets, algo="bc", steps=2, seeds=1, settings={"hidden": [4]}, out=tmp_path)

    if not is_used_in_training:
        train_with()
    for row, expected_count in [(0, 2), (7, 2), (0, 0), (7, 0)]:
        result = train_with(evaluator := ActionEvaluator(row))
        expected = [policy(data.observations[row])[0] for policy, data in zip(result.policies, datasets, strict=True)]
        assert [run["action"] for run in result.summary["runs"]] == expected
        assert [run["curve"][-1]["action"] for run in result.summary["runs"]] == expected
        assert evaluator.policy_count == expected_count
    with (tmp_path / "runs.csv").open() as file:
        assert [float(row["action"]) for row in csv.DictReader(file)] == expected
