from pathlib import Path

import pytest

from poisonkit.report.tables import Table, format_latex, format_markdown
from poisonkit.study.grid import is_pattern_match, load_study

STUDIES = Path(__file__).parents[2] / "examples" / "studies"


def get_key_without_dataset(cell):
    return cell.condition.data[1:], cell.condition.victim, cell.seed


def index_victims(study):
    """By dataset, attack, defence and victim name."""
    return {(*cell.condition.data, cell.condition.victim.name): cell.condition.victim for cell in study.cells}


@pytest.mark.parametrize(
    "path",
    sorted(set(STUDIES.glob("*.toml")) - {STUDIES / "smoke.toml", STUDIES / "plugins.toml"}),
    ids=lambda path: path.stem,
)
def test_each_has_a_reduced_form_and_takes_d4rl_ids(path, tmp_path):
    full, reduced = load_study(path), load_study(path, reduced=True)
    assert 4 <= len(reduced.cells) < len(full.cells)
    real = tmp_path / path.name
    real.write_text(path.read_text().replace('-medium"', '-medium-v2"').replace('-replay"', '-replay-v2"'))
    assert list(map(get_key_without_dataset, load_study(real).cells)) == list(map(get_key_without_dataset, full.cells))


def test_the_global_budget_table_has_580_runs():
    assert len(load_study(STUDIES / "global-budget.toml").cells) == 4 * (7 * 4 + 1) * 5 == 580


def test_the_sam_study_has_the_papers_settings():
    cells = index_victims(load_study(STUDIES / "sam.toml"))
    victim = cells["hopper-medium-replay", "random mixture", "none", "riql+sam"]
    assert (victim.sam, victim.settings["sigma"], victim.settings["critics"]) == (1, 0.1, 3)
    assert cells["hopper-medium-replay", "pgd observations", "none", "iql+sam"].sam == 0.5
    assert cells["hopper-medium-replay", "pgd observations", "none", "iql"].sam == 0


@pytest.mark.parametrize("name", ["sam", "sam-networks", "sam-batch-size", "sam-corruption", "global-budget"])
def test_every_attacked_cell_of_a_papers_table_has_one_published_figure(name):
    study = load_study(STUDIES / f"{name}.toml")
    for dataset, attack, _, victim in [key for key in index_victims(study) if key[1] != "none"]:
        tables = [
            each
            for each in study.published
            if is_pattern_match(each.dataset, dataset) and is_pattern_match(each.victim, victim)
        ]
        assert [attack in each.scores | each.returns for each in tables] == [True]


def test_markdown_and_latex_escape_names():
    table = Table("t", ["h"], [[r"a|b_\input{x} <i> [c](d) 5%"]])
    assert r"a\|b\_\\input{x} \<i\> [c]\(d) 5%" in format_markdown(table)
    assert r"a\textbar{}b\_\textbackslash{}input\{x\} \textless{}i\textgreater{} {[}c{]}(d) 5\%" in format_latex(table)
