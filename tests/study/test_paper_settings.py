"""Study files that reproduce a paper must not depend on the defaults that differ from the paper's."""

from pathlib import Path

import pytest

from poisonkit.study.grid import load_study

ROOT = Path(__file__).parents[2]
SAM_STUDIES = sorted(ROOT.glob("*/studies/sam*.toml"))


@pytest.mark.parametrize("reduced", [False, True])
def test_sam_studies_set_the_papers_riql_loss_and_reward_attack(reduced):
    paths = [path for path in SAM_STUDIES if not reduced or "[reduced]" in path.read_text()]
    studies = [load_study(path, reduced) for path in paths]
    victims = {cell.condition.victim for study in studies for cell in study.cells}
    settings = [victim.settings for victim in victims if victim.algo == "riql"]
    assert {each["terminal_scale"] for each in settings} == {1}
    assert {each["sigma"] for each in settings} == ({0.1} if reduced else {0.1, 1})
    attacks = [attack for study in studies for attack in study.attacks.values() if "rewards" in attack.fields]
    assert {attack.reward_units for attack in attacks} == (set() if reduced else {"raw"})


@pytest.mark.parametrize("path", sorted(ROOT.glob("benchmarks/studies/*.toml")), ids=lambda path: path.stem)
def test_benchmark_study_is_valid_and_documented(path):
    assert load_study(path).cells
    assert f"`{path.stem}`" in (ROOT / "docs" / "results.md").read_text()
