"""What an output directory reuses: every result whose inputs are unchanged, and no other."""

import json
import shutil
from pathlib import Path

import gymnasium
import numpy as np
import pytest
from gymnasium.envs.registration import EnvSpec
from small_runs import make_small_run
from toy_data import make_toy_dataset

import poisonkit
from poisonkit.agents.bc import BC
from poisonkit.agents.registry import AGENTS
from poisonkit.attacks.attack import Attack, Shift
from poisonkit.attacks.registry import ATTACKS
from poisonkit.audit.detector import Detection
from poisonkit.audit.registry import DETECTORS
from poisonkit.engine.execution import Execution
from poisonkit.registry import declare_config
from poisonkit.settings import Settings

RELEASE_DIRECTORIES = Path(__file__).parents[1] / "fixtures" / "release_0_1" / "output_directories"
OPTIONS = ["--steps", 4, "--episodes", 1, "--set", "hidden=4", "--set", "batch_size=8"]
RELEASE_RETURNS = [-1603.4616561868547, -1631.8963433229017, -1499.99829576637]  # of an uninterrupted run, by seed
STUDY = (RELEASE_DIRECTORIES / "study.toml").read_text()


@pytest.fixture
def cli(cli):
    shutil.copytree(RELEASE_DIRECTORIES, ".", dirs_exist_ok=True)
    return cli


def run_study(text, out="study"):
    Path("study.toml").write_text(text)
    return poisonkit.study("study.toml", out=out)


def test_release_0_1_runs_are_reused_and_resumed(cli):
    [stored] = json.loads(Path("train/summary.json").read_text())["runs"]
    output = cli("train", "toy.npz", "--seeds", 3, "--out", "train", *OPTIONS, "--json")
    assert "Population 1 of 1: 2 x iql" in output.err
    assert "checkpoint at step 2" in output.err
    runs = json.loads(output.out)["runs"]
    assert {key: runs[0][key] for key in ("policy", "curve")} == {key: stored[key] for key in ("policy", "curve")}
    assert [run["return"] for run in runs] == pytest.approx(RELEASE_RETURNS, rel=1e-3)
    assert not list(Path("train/pending").iterdir())


def test_release_0_1_study_is_reused(cli):
    stored, paths = json.loads(Path("study/study.json").read_text()), sorted(Path("study").glob("*/*"))
    summary = cli.run_json("study", "study.toml", "--out", "study")
    assert summary["runs"] == stored["runs"]
    assert sorted(Path("study").glob("*/*")) == paths


def test_run_name_has_a_new_input_only_where_it_has_an_effect():
    data = make_toy_dataset(100)
    assert make_small_run(data, "riql").optional_record_fields == {}
    assert make_small_run(data.replace(observations=data.observations * 1e-4)).optional_record_fields == {
        "scaling_version": 2
    }
    longer = data.replace(timeouts=np.arange(100) == 9)
    for normalise_rewards, name_count in [(False, 1), (True, 2)]:
        runs = [make_small_run(each, normalise_rewards=normalise_rewards) for each in (data, longer)]
        assert len({run.compute_name(Execution()) for run in runs}) == name_count


def test_stored_run_is_scored_with_the_current_reference_scores(cli):
    data = poisonkit.load("toy.npz").replace(declared_scores=(-2000.0, 0.0))
    settings = {"hidden": [4], "batch_size": 8}
    [run] = poisonkit.train(data, steps=4, seeds=1, episodes=1, settings=settings, out="train").summary["runs"]
    assert run["return"] == RELEASE_RETURNS[0]
    assert run["score"] == pytest.approx((run["return"] + 2000) / 20)


def test_changed_attack_code_makes_a_new_variant(cli, monkeypatch):
    def get_data_hash(propose):
        monkeypatch.setitem(ATTACKS, "mine", Attack(propose, 0.5, 1.0, ("actions",), ("linf",)))
        return run_study(STUDY.replace('"random"', '"mine"'))["runs"][1]["data_hash"]

    raised = get_data_hash(lambda target: Shift(np.arange(20), np.full((20, 1), +1.0)))
    assert raised != get_data_hash(lambda target: Shift(np.arange(20), np.full((20, 1), -1.0)))
    assert raised == get_data_hash(lambda target: Shift(np.arange(20), np.full((20, 1), +1.0)))
    assert len(list(Path("study/data").glob("*.npz"))) == 3


def test_changed_detector_code_makes_a_new_audit(cli, monkeypatch):
    def get_auroc(sign):
        monkeypatch.setitem(DETECTORS, "mine", lambda case: Detection(sign * case.data.observations[:, 0]))
        [audit] = run_study(STUDY.replace("suites = []", 'suites = ["mine.toml"]'))["audits"]
        return audit["grades"]["mine"]["auroc"]

    Path("mine.toml").write_text('rank = ["mine"]')
    auroc = get_auroc(1)
    assert get_auroc(-1) == pytest.approx(1 - auroc) != auroc


def test_changed_detector_setting_makes_a_new_audit(cli, monkeypatch):
    class SignConfig(Settings, frozen=True):
        sign: int = 1

    @declare_config(SignConfig)
    def score_rows(case):
        return Detection(case.config.sign * case.data.observations[:, 0])

    def get_auroc(sign):
        Path("mine.toml").write_text(f'rank = ["mine"]\nsettings.mine.sign = {sign}')
        [audit] = run_study(STUDY.replace("suites = []", 'suites = ["mine.toml"]'))["audits"]
        return audit["grades"]["mine"]["auroc"]

    monkeypatch.setitem(DETECTORS, "mine", score_rows)
    auroc = get_auroc(1)
    assert get_auroc(-1) == pytest.approx(1 - auroc) != auroc


def test_changed_victim_code_makes_a_new_run(cli, monkeypatch):
    def get_return(action):
        class Constant(BC):
            name = "mine"

            def select_actions(self, networks, s, rng):
                return 0 * s[..., :1] + action

        monkeypatch.setitem(AGENTS, "mine", Constant)
        return run_study(STUDY.replace('"bc"', '"mine"'))["runs"][0]["return"]

    assert get_return(0.0) != get_return(1.0)
    get_return(0.0)
    assert len(list(Path("study/runs").glob("mine-*"))) == 4


def test_changed_registration_makes_a_new_run(cli, monkeypatch):
    def get_return(gravity):
        spec = EnvSpec("Mine-v0", gymnasium.spec("Pendulum-v1").entry_point, max_episode_steps=9, kwargs={"g": gravity})
        monkeypatch.setitem(gymnasium.registry, "Mine-v0", spec)
        return run_study('env = "Mine-v0"\n' + STUDY)["runs"][0]["return"]

    assert get_return(2.0) != get_return(10.0)


def test_reports_of_other_runs_are_preserved(cli):
    stored = Path("train/runs.csv").read_text()
    assert "moved to train/previous/1" in cli("train", "toy.hdf5", "--seeds", 1, "--out", "train", *OPTIONS).err
    assert Path("train/previous/1/runs.csv").read_text() == stored != Path("train/runs.csv").read_text()
    stored = Path("study/results.csv").read_text()
    run_study(STUDY.replace("steps = 4", "steps = 2"))
    run_study(STUDY.replace("steps = 4", "steps = 2").replace("seeds = 1", "seeds = 2"))
    assert [path.read_text() for path in Path("study/previous").glob("*/results.csv")] == [stored]


def test_other_commands_directory_is_refused(cli):
    assert "output of `study`" in cli.run_expecting_error("train", "toy.npz", "--out", "study")
    assert "output of `train`" in cli.run_expecting_error("study", "study.toml", "--out", "train")


def test_inconclusive_audit_gives_no_repair(cli):
    summary = run_study('defences = ["none", "clean"]\n' + STUDY.replace('"random"', '"random"\nfields = ["actions"]'))
    assert [run["defence"] for run in summary["runs"]] == ["none", "none"]
    tables = Path("study/tables.md").read_text()
    assert "No \\`clean\\` run for 1 seed of random" in tables
    assert "is inconclusive" in tables
    assert "gain from each defence" not in tables
    assert poisonkit.study("study.toml", out="study", dry_run=True)["runs_left"] == 0


def test_runs_of_one_population_are_scored_with_their_own_reference_scores(cli):
    for seed, low in enumerate([-2000.0, -4000.0]):
        poisonkit.save(
            make_toy_dataset(40, 3, 1, seed, env="Pendulum-v1").replace(declared_scores=(low, 0.0)), f"{seed}.npz"
        )
    runs = run_study(STUDY.replace('"toy.npz"', '"0.npz", "1.npz"'))["runs"]
    for run, score_unit in zip(runs, [20, 20, 40, 40], strict=True):
        stored = json.loads(Path(run["policy"]).with_name("result.json").read_text())
        assert stored["execution"]["members"] == 4
        assert run["score"] == stored["score"] == pytest.approx(100 + run["return"] / score_unit)
