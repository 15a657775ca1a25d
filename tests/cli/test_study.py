import csv
import json
import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest
from toy_data import make_toy_dataset

import poisonkit
from poisonkit.api import study as api
from poisonkit.runs import local
from poisonkit.study import cost, variant_cache

STUDY = """
title = "<b>A & B</b>"
datasets = ["toy.hdf5"]
seeds = 2
steps = 10
episodes = 1
suites = []

[[attacks]]
name = "noise $budget"
method = "random"
vary.budget = [0.5, 1]

[[victims]]
name = "$algo"
vary.algo = ["iql", "bc"]
hidden = [8, 8]
batch_size = 16

[[published]]
victim = "iql"
returns = { "noise 1" = -123.4 }
"""


@pytest.fixture
def _skip_update_benchmark(monkeypatch):
    """A dry run trains for one second."""
    monkeypatch.setattr(cost, "_measure_iql_update_rate", lambda device, execution: 100.0)


@pytest.fixture
def _skip_reports(monkeypatch):
    monkeypatch.setattr(api, "write_study", lambda summary, directory: None)


@pytest.fixture
def trained_runs(monkeypatch):
    """The runs that get trained in this process."""
    runs, original = [], local.train_batch
    monkeypatch.setattr(local, "train_batch", lambda batch, *rest: runs.extend(batch) or original(batch, *rest))
    return runs


def run_study(cli, text=STUDY, *options):
    Path("s.toml").write_text(text)
    return cli.run_json("study", "s.toml", *options)


def read_results(directory="s-study"):
    with Path(directory, "results.csv").open() as file:
        return {(row["attack"], row["defence"], row["algo"], int(row["seed"])): row for row in csv.DictReader(file)}


def test_grid_shares_baselines_and_writes_reports(cli, trained_runs):
    summary, rows = run_study(cli), read_results()
    assert len(rows) == len(trained_runs) == len(list(Path("s-study/runs").iterdir())) == 12
    returns = {key: float(row["return"]) for key, row in rows.items()}
    [entry] = [
        each for each in summary["datasets"][0]["entries"] if (each["attack"], each["victim"]) == ("noise 1", "iql")
    ]
    drops = [returns["none", "none", "iql", seed] - returns["noise 1", "none", "iql", seed] for seed in (0, 1)]
    assert entry["fall"]["mean"] == pytest.approx(statistics.mean(drops))
    for seed in (0, 1):
        alone = poisonkit.generate("toy.hdf5", method="random", budget=1, seed=seed).dataset
        assert rows["noise 1", "none", "iql", seed]["data_hash"] == alone.content_hash
    for name in ("tables.md", "tables.tex", "report.html"):
        text = Path("s-study", name).read_text()
        assert "published -123.4" in text
        assert "<b>" not in text


@pytest.mark.usefixtures("_skip_update_benchmark", "_skip_reports")
def test_only_new_or_changed_runs_are_trained(cli, trained_runs):
    def count_new_runs(text):
        trained_runs.clear()
        left = run_study(cli, text, "--dry-run")["runs_left"]
        assert not trained_runs
        run_study(cli, text)
        assert left == len(trained_runs)
        return left

    assert count_new_runs(STUDY) == 12
    assert count_new_runs(STUDY) == 0
    assert count_new_runs(STUDY.replace("episodes = 1", "episodes = 2")) == 0
    assert count_new_runs(STUDY.replace("seeds = 2", "seeds = 3")) == 6
    assert count_new_runs(STUDY.replace("[0.5, 1]", "[0.5, 1, 2]")) == 4
    assert count_new_runs(STUDY.replace('method = "random"', 'method = "random"\nrate = 0.2')) == 8
    assert count_new_runs(STUDY.replace("batch_size = 16", "batch_size = 8")) == 12
    data = poisonkit.load("toy.hdf5")
    poisonkit.save(data.replace(rewards=data.rewards + 1, path=None, layout=None), "toy.hdf5", force=True)
    assert count_new_runs(STUDY) == 12


def test_interrupted_study_resumes_without_repeating_runs(cli, trained_runs, monkeypatch):
    run_study(cli, STUDY, "--out", "uninterrupted")
    trained_runs.clear()
    train_batch = local.train_batch

    def raise_interrupt(*arguments):
        if trained_runs:
            raise KeyboardInterrupt
        return train_batch(*arguments)

    with monkeypatch.context() as patch:
        patch.setattr(local, "train_batch", raise_interrupt)
        cli("study", "s.toml", code=130)
    run_study(cli)
    assert len(trained_runs) == 12
    assert read_results() == read_results("uninterrupted")


def test_audits_and_repairs_equal_those_of_audit_and_clean(cli, monkeypatch):
    Path("small.toml").write_text('facts = ["broken_links"]\ndecide = ["states"]\neffort = { steps = 30, width = 16 }')
    monkeypatch.setattr(variant_cache, "DEFENCE_SUITE", "small.toml")
    poisonkit.save(make_toy_dataset(2000, 3, 1, env="Pendulum-v1"), "toy.hdf5", force=True)
    text = (
        STUDY.replace("suites = []", 'suites = ["small.toml"]\ndefences = ["none", "clean"]')
        .replace("[0.5, 1]", "[1]")
        .replace("seeds = 2", "seeds = 1")
    )
    [audit] = run_study(cli, text)["audits"]
    poisoning = poisonkit.generate("toy.hdf5", method="random", budget=1)
    alone = poisonkit.audit(poisoning.dataset, truth=poisoning.truth, suite="small.toml")
    assert audit["verdict"] == alone.verdict == "found"
    assert audit["grades"] == json.loads(json.dumps(alone.summary["truth"]["detectors"]))
    repaired = poisonkit.clean(poisoning.dataset, audit=alone).dataset
    assert (
        read_results()["noise 1", "clean", "iql", 0]["data_hash"]
        == repaired.content_hash
        != poisoning.dataset.content_hash
    )


@pytest.mark.parametrize(
    ("valid", "invalid", "message"),
    [
        ("seeds", "seed", "Did you mean 'seeds'"),
        ("batch_size", "batchsize", "Did you mean 'batch_size'"),
        ("batch_size = 16", "smam = 1", "Did you mean 'sam'"),
        ('method = "random"', 'method = "random"\nrte = 1', "Did you mean 'rate'"),
        ('"noise 1" =', '"noise1" =', "Did you mean 'noise 1'"),
        ("[0.5, 1]", "0.5", "list of one or more"),
        ("noise $budget", "noise", "is taken"),
        ("noise $budget", "$size", "size"),
        ("steps = 10", "", "steps"),
        ("steps = 10", "steps = 1,000", "line 5"),
        ("toy.hdf5", "gone.hdf5", "gone.hdf5"),
    ],
)
def test_invalid_study_file_error_names_the_cause(cli, valid, invalid, message):
    Path("s.toml").write_text(STUDY.replace(valid, invalid))
    assert message in cli.run_expecting_error("study", "s.toml")
    assert not Path("s-study").exists()


def test_study_file_with_bom_and_crlf(cli):
    Path("s.toml").write_bytes(b"\xef\xbb\xbf" + STUDY.replace("\n", "\r\n").encode())
    assert cli.run_json("study", "s.toml", "--dry-run")["runs"] == 12


def test_cluster_with_killed_worker_gives_the_local_results(cli):
    distributed = pytest.importorskip("distributed")

    text = STUDY.replace("steps = 10", "steps = 50").replace("[0.5, 1]", "[1]")
    run_study(cli, text)
    options = {"host": "127.0.0.1", "dashboard_address": None, "scheduler_kwargs": {"dashboard_address": "127.0.0.1:0"}}
    with (
        distributed.LocalCluster(n_workers=2, threads_per_worker=1, **options) as cluster,
        ThreadPoolExecutor(1) as pool,
    ):
        running = pool.submit(poisonkit.study, "s.toml", out="cluster", scheduler=cluster.scheduler_address)
        busy = None
        while not busy and not running.done():
            time.sleep(0.01)
            tasks = list(cluster.scheduler.tasks.values())
            busy = next((task.processing_on for task in tasks if "train" in task.key and task.processing_on), None)
        assert busy, running.result()
        [nanny] = [nanny for nanny in cluster.workers.values() if nanny.worker_address == busy.address]
        psutil.Process(nanny.pid).kill()
        running.result()
    assert read_results("cluster") == read_results()


def test_tables_note_ineffective_attack_and_poisoned_source(cli):
    cli("generate", "toy.hdf5", "--method", "random")
    run_study(cli, STUDY.replace("[0.5, 1]", "[0, 1]").replace("toy.hdf5", "toy-random.hdf5"))
    tables = Path("s-study/tables.md").read_text()
    assert "show nothing about harm: noise 0." in tables
    assert "poisoned before the study" in tables


@pytest.mark.usefixtures("_skip_update_benchmark")
def test_dry_run_warns_of_data_without_simulator(cli):
    poisonkit.save(make_toy_dataset(100), "toy.hdf5", force=True)
    Path("s.toml").write_text(STUDY)
    assert "No return is measured" in cli("study", "s.toml", "--dry-run").err


@pytest.mark.usefixtures("_skip_update_benchmark", "_skip_reports")
def test_dry_run_applies_each_patch_once(cli, monkeypatch):
    Path("links.toml").write_text('facts = ["broken_links"]')
    audited = STUDY.replace("suites = []", 'suites = ["links.toml"]')
    run_study(cli, audited)
    rebuilt, original = [], variant_cache.Patch.apply
    monkeypatch.setattr(variant_cache.Patch, "apply", lambda *arguments: rebuilt.append(1) or original(*arguments))
    assert run_study(cli, audited, "--dry-run")["runs_left"] == 0
    assert len(rebuilt) == 4


@pytest.mark.usefixtures("_skip_update_benchmark", "_skip_reports")
def test_dry_run_audit_count_equals_the_actual_count(cli, monkeypatch):
    audits, original = [], variant_cache.run_audit
    monkeypatch.setattr(variant_cache, "run_audit", lambda *arguments: audits.append(1) or original(*arguments))
    Path("links.toml").write_text('facts = ["broken_links"]')
    audited = STUDY.replace("suites = []", 'suites = ["links.toml"]')
    assert run_study(cli, audited, "--dry-run")["audits_left"] == 5
    assert run_study(cli, 'defences = ["clean"]' + audited, "--dry-run")["audits_left"] == 9
    run_study(cli)
    left = run_study(cli, audited, "--dry-run")["audits_left"]
    run_study(cli, audited)
    assert left == len(audits) == 5
    assert run_study(cli, audited, "--dry-run")["audits_left"] == 0


def test_baseline_index_refers_to_clean_run_with_equal_settings(cli):
    runs = run_study(cli, STUDY + '[[overrides]]\nattack = "noise 1"\nset = { actor_lr = 0.03 }')["runs"]
    assert sum(run["attack"] == "none" for run in runs) == 8
    for run in runs:
        clean = runs[run["baseline"]]
        assert (clean["attack"], clean["seed"], clean["settings"]) == ("none", run["seed"], run["settings"])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (STUDY + '[[overrides]]\nattack = "none"\nset = { actor_lr = 0.03 }', "Unknown attack 'none'"),
        (STUDY + '[[attacks]]\nmethod = "global"\ncritic_algo = "bc"', "learns no Q"),
        ('defences = ["sam"]' + STUDY, "Unknown defence 'sam'"),
    ],
)
def test_dry_run_refuses_invalid_setting(cli, text, message):
    Path("s.toml").write_text(text)
    assert message in cli.run_expecting_error("study", "s.toml", "--dry-run")
