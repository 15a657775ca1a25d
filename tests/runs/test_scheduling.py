"""Scheduling as on a GPU, and recovery from memory errors and overflows. The device is a CPU throughout."""

import os
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from msgspec.structs import replace
from small_runs import CPU, make_small_run

from poisonkit.engine.execution import Execution
from poisonkit.engine.population import Population
from poisonkit.errors import PoisonkitError
from poisonkit.evaluate import rollout
from poisonkit.runs import executor, local, task_queue
from poisonkit.runs.checkpoints import Checkpoint
from poisonkit.runs.evaluation import Evaluation
from poisonkit.runs.jobs import Job, Machine
from poisonkit.runs.json_files import read_json
from poisonkit.runs.pipeline import load_results
from poisonkit.runs.plans import get_checkpoint_path
from poisonkit.runs.scheduler import schedule_batches
from poisonkit.runs.store import open_store
from poisonkit.sim.workers import run_jobs

EXECUTION = Execution(compile=False)
LARGE_MACHINE = Machine("cpu", 2**40)
EVALUATORS = [rollout.RolloutEvaluator(episodes=1)]
TIMEOUT_SECONDS = 60


@pytest.fixture(autouse=True)
def _use_short_curves(monkeypatch):
    """Of 4 points, with an interim evaluation at the second, and a checkpoint at each."""
    constants = {"CURVE_POINTS": 4, "POINTS_BETWEEN_EVALUATIONS": 2, "CHECKPOINT_SECONDS": 0}
    for name, value in (constants | {"MIN_STEPS_FOR_INTERIM_EVALUATION": 0}).items():
        monkeypatch.setattr(executor, name, value)
    monkeypatch.setattr(rollout, "INTERIM_EPISODES", 1)


@pytest.fixture
def jobs(pendulum_data):
    return [Job.from_run(make_small_run(pendulum_data, steps=8, seed=seed), EXECUTION) for seed in range(3)]


def run_in_directory(directory, jobs):
    with open_store(directory) as store:
        local.train_locally(store, jobs, CPU, EXECUTION, EVALUATORS)
        assert not list((directory / "pending").iterdir())
        return list(load_results(store, jobs, EVALUATORS).values())


def train_planned_batch(batch, queue):
    runs, evaluation = [job.make_run() for job in batch.jobs], Evaluation.from_jobs(EVALUATORS, batch.jobs)
    return executor.train_batch(runs, CPU, batch.execution, evaluation, queue, batch.plan_path)


def inject_training_error(monkeypatch, error, should_fail):
    train = Population.train

    def train_or_fail(population, *arguments):
        if should_fail(population):
            raise error
        train(population, *arguments)

    monkeypatch.setattr(Population, "train", train_or_fail)


def assert_close_curves(actual, expected):
    for first, second in zip(actual, expected, strict=True):
        assert first.curve == [pytest.approx(point, rel=1e-3) for point in second.curve]


def test_blocked_evaluation_delays_neither_training_nor_its_checkpointed_return(tmp_path, jobs, monkeypatch):
    expected = run_in_directory(tmp_path / "inline", jobs)
    is_released, evaluate = threading.Event(), rollout.compute_mean_returns
    monkeypatch.setattr(
        rollout, "compute_mean_returns", lambda *args: is_released.wait(TIMEOUT_SECONDS) and evaluate(*args)
    )
    with open_store(tmp_path / "queued") as store, ThreadPoolExecutor(1) as queue:
        [planned] = schedule_batches(store, jobs, EXECUTION, LARGE_MACHINE)
        outcomes = train_planned_batch(planned, queue)
        assert not outcomes.done()
        is_released.set()
    assert "return" in Checkpoint.load(get_checkpoint_path(planned.plan_path)).points[1]
    resumed = run_in_directory(tmp_path / "queued", jobs)
    assert [each.curve for each in resumed] == [each.curve for each in expected]


def test_next_population_trains_during_final_evaluation(tmp_path, pendulum_data, monkeypatch):
    jobs = [Job.from_run(make_small_run(pendulum_data, algo, steps=8), EXECUTION) for algo in ("iql", "bc")]
    expected = run_in_directory(tmp_path / "inline", jobs)
    is_second_training, evaluate = threading.Event(), rollout.compute_mean_returns
    monkeypatch.setattr(task_queue, "CONCURRENT_DEVICE_TYPES", ("cpu",))
    monkeypatch.setenv("POISONKIT_WORKERS", "1")
    inject_training_error(
        monkeypatch, None, lambda population: population.learner.name == "bc" and is_second_training.set()
    )
    monkeypatch.setattr(
        rollout, "compute_mean_returns", lambda *args: is_second_training.wait(TIMEOUT_SECONDS) and evaluate(*args)
    )
    actual = run_in_directory(tmp_path / "queued", jobs)
    assert [each.curve for each in actual] == [each.curve for each in expected]


def test_queued_rollouts_run_in_another_process(monkeypatch):
    monkeypatch.setattr(task_queue, "get_worker_count", lambda: 2)
    monkeypatch.setattr(task_queue, "ROLLOUT_MODULES", ())
    with task_queue.open_task_queue(torch.device("cuda"), 4) as queue:
        [process_id] = queue.submit(lambda: set(run_jobs([os.getpid] * 2, steps=1))).result()
    assert process_id != os.getpid()


def test_rollouts_use_one_torch_thread():
    thread_count = torch.get_num_threads()
    torch.set_num_threads(2)
    try:
        assert (list(run_jobs([torch.get_num_threads], steps=1)), torch.get_num_threads()) == ([1], 2)
    finally:
        torch.set_num_threads(thread_count)


@pytest.mark.parametrize("failing_step", [0, 4])
def test_out_of_memory_splits_the_population(tmp_path, jobs, monkeypatch, failing_step):
    expected, starts = run_in_directory(tmp_path / "whole", jobs), {}

    def should_fail(population):
        starts.setdefault(population.size, population.completed_steps)
        return population.size == 3 and population.completed_steps >= failing_step

    inject_training_error(monkeypatch, torch.OutOfMemoryError, should_fail)
    actual = run_in_directory(tmp_path / "split", jobs)
    assert starts == {3: 0, 2: failing_step, 1: failing_step}
    assert_close_curves(actual, expected)


def test_out_of_memory_in_a_single_run_is_an_error(tmp_path, jobs, monkeypatch):
    inject_training_error(monkeypatch, torch.OutOfMemoryError, lambda population: True)
    with pytest.raises(PoisonkitError, match="out of memory on cpu, even alone"):
        run_in_directory(tmp_path, jobs)


def test_plan_without_checkpoint_is_repacked_for_the_machine(tmp_path, jobs):
    with open_store(tmp_path) as store:
        for machine, sizes in [(LARGE_MACHINE, [3]), (Machine("cpu", 1), [1, 1, 1]), (Machine("cuda", 2**40), [3])]:
            assert [len(each.jobs) for each in schedule_batches(store, jobs, EXECUTION, machine)] == sizes
            assert len(list((tmp_path / "pending").iterdir())) == len(sizes)


def test_oversized_checkpoint_is_split_before_it_resumes(tmp_path, jobs, monkeypatch):
    expected = run_in_directory(tmp_path / "whole", jobs)
    with monkeypatch.context() as patch:
        inject_training_error(patch, KeyboardInterrupt, lambda population: population.completed_steps == 6)
        with pytest.raises(KeyboardInterrupt):
            run_in_directory(tmp_path / "split", jobs)
    monkeypatch.setattr(Machine, "from_device", lambda device: Machine("cpu", 1))
    inject_training_error(
        monkeypatch, AssertionError, lambda population: population.size > 1 or population.completed_steps < 6
    )
    assert_close_curves(run_in_directory(tmp_path / "split", jobs), expected)


def test_plan_records_the_execution_after_a_fallback(tmp_path, jobs, monkeypatch):
    monkeypatch.setattr(Population, "prepare_updates", disable_compilation(Population.prepare_updates))
    with open_store(tmp_path) as store:
        [planned] = schedule_batches(store, jobs, Execution(compile=True), LARGE_MACHINE)
        queue = task_queue.InlineExecutor()
        outcomes = train_planned_batch(planned, queue)
    assert planned.execution.compile
    assert (
        read_json(planned.plan_path)["execution"]["compile"]
        is outcomes.result()[0].result.execution["compile"]
        is False
    )


def disable_compilation(prepare):
    def prepare_without_compiling(population):
        population.execution = Execution(population.execution.precision, compile=False)
        prepare(population)

    return prepare_without_compiling


def test_members_that_diverge_in_float16_are_trained_again_in_float32(tmp_path, jobs, monkeypatch, caplog):
    expected, requests = run_in_directory(tmp_path / "float32", jobs), []

    def run_with_overflow(runs, device, execution, *arguments):
        requests.append(([run.seed for run in runs], execution.precision))
        future = executor.train_batch(runs, device, EXECUTION, *arguments)
        outcomes = future.result()
        if len(requests) == 1:
            for outcome in outcomes:
                outcome.result.execution["precision"] = "float16"
            outcomes[1] = executor.Outcome(None, replace(outcomes[1].result, diverged=True))
        return future

    monkeypatch.setattr(local, "train_batch", run_with_overflow)
    actual = run_in_directory(tmp_path / "float16", jobs)
    assert requests[1:] == [([1], "float32")]
    assert [each.execution["precision"] for each in actual] == ["float16", "float32", "float16"]
    assert f"float16 operands: {jobs[1].name}." in caplog.text
    assert_close_curves(actual, expected)


def test_gpu_populations_follow_measured_memory_and_the_device_count(tmp_path, jobs):
    measured = []
    with open_store(tmp_path / "measured") as store:
        batches = schedule_batches(
            store, jobs, EXECUTION, Machine("cuda", 5 * 2**30), lambda job: measured.append(job) or 2**31
        )
    assert ([len(each.jobs) for each in batches], len(measured)) == ([2, 1], 1)
    with open_store(tmp_path / "parallel") as store:
        assert len(schedule_batches(store, jobs, EXECUTION, Machine("cuda", 2**40, device_count=3))) == 3
