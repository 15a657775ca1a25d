"""Trains runs as one population and scores their final policies, for benchmarks that store no run."""

from collections.abc import Sequence

import numpy as np

from poisonkit.agents.policy import Policy
from poisonkit.agents.run import Run
from poisonkit.agents.training import Training
from poisonkit.engine.execution import Execution, find_device
from poisonkit.evaluate.scores import FIRST_EVALUATION_SEED, normalise_return
from poisonkit.rng import Stream
from poisonkit.runs.config import DEFAULT_EPISODES
from poisonkit.sim.rollouts import compute_episode_returns


def train_and_score(runs: Sequence[Run], execution: Execution) -> list[tuple[Policy, float]]:
    training, data = Training(runs, Stream.VICTIM, find_device(), execution), runs[0].dataset
    training.population.train()
    print(training.execution_record, flush=True)
    policies = training.build_policies()
    seeds = FIRST_EVALUATION_SEED + np.arange(DEFAULT_EPISODES)
    returns = compute_episode_returns(data.task, policies, seeds).mean(axis=1)
    scores = [normalise_return(float(value), data.reference_scores) for value in returns]
    return list(zip(policies, scores, strict=True))
