from types import SimpleNamespace

from poisonkit.attacks.registry import parse_attack_settings
from poisonkit.report.study.budget_plot import group_series, plot_drop_over_budgets


def create_summary(*rows):
    """Each row has an attack's settings, its score drop, and how many of 2 audits found it or were inconclusive."""
    attacks, entries, detection = {}, [], []
    for index, (settings, drop, found_count, inconclusive_count) in enumerate(rows):
        name = f"attack {index}"
        attacks[name] = parse_attack_settings(settings).to_dict()
        drops = {"drop": {"mean": drop, "high": None}, "triggered": None, "changed_nothing": False}
        entries.append(SimpleNamespace(attack=name, defence="none", victim="iql", **drops))
        counts = {"found_count": found_count, "inconclusive_count": inconclusive_count, "audit_count": 2}
        detection.append(SimpleNamespace(attack=name, suite="default", recall=found_count / 2, **counts))
    return SimpleNamespace(metric="score", entries=entries, detection=detection), attacks


def test_a_series_holds_the_attacks_that_differ_only_in_budget():
    settings = [
        {"method": "pgd", "fields": "actions", "budget": 1},
        {"method": "pgd", "budget": 0.5},
        {"method": "pgd", "fields": "actions", "budget": 0.1},
        {"method": "pgd", "budget": 2},
        {"method": "global", "budget": 1},
        {"method": "fault", "kind": "stuck_value"},
    ]
    series = group_series(*create_summary(*((each, 1, 0, 0) for each in settings)), "budget")
    assert {label: [point.value for point in points] for label, points in series.items()} == {
        "pgd fields=actions": [0.1, 1],
        "pgd fields=observations": [0.5, 2],
    }


def test_the_title_names_the_largest_drop_with_a_verdict_of_nothing_found():
    rows = [(0.1, 3, 0, 0), (0.2, 7, 1, 0), (0.4, 20, 1, 1), (0.8, 40, 2, 0), (1.6, None, 2, 0)]
    figure = plot_drop_over_budgets(*create_summary(*(({"budget": budget}, *rest) for budget, *rest in rows)))
    assert figure.axes[0].get_title("left") == "iql: the largest drop that passed the audit is 7.0 (attack 1)"
    assert [line.get_ydata()[0] for line in figure.axes[0].lines if line.get_mfc() == "white"] == [3, 7]


def test_a_backdoor_is_plotted_over_its_rate_with_the_excess_drop_under_its_trigger():
    dataset, attacks = create_summary(
        ({"method": "global", "budget": 0.1}, 3, 0, 0),
        ({"method": "global", "budget": 1}, 9, 2, 0),
        ({"method": "baffle", "rate": 0.01}, 1, 1, 0),
        ({"method": "baffle", "rate": 0.1}, 2, 2, 0),
    )
    for entry, excess_drop in zip(dataset.entries[2:], (12, 30), strict=True):
        entry.triggered = SimpleNamespace(excess_drop={"mean": excess_drop, "high": excess_drop + 4})
    budget_axes, rate_axes, _, rate_recall_axes = plot_drop_over_budgets(dataset, attacks).axes
    title = "iql: the largest drop that passed the audit is 12.0 ± 4.0 (attack 2, triggered)"
    assert budget_axes.get_title("left") == title
    lines = [container.lines[0] for container in rate_axes.containers]
    assert {line.get_linestyle(): list(line.get_ydata()) for line in lines} == {"-": [1, 2], "--": [12, 30]}
    assert list(rate_recall_axes.get_xticks()) == [0.01, 0.1]


def test_there_is_no_plot_without_a_varied_budget():
    assert plot_drop_over_budgets(*create_summary(({"method": "global"}, 1, 0, 0))) is None


def test_an_attack_that_changed_nothing_has_not_passed_the_audit():
    rows = [(0.01, 0, 0, 0), (0.1, 5, 2, 0), (0.3, 9, 2, 0)]
    dataset, attacks = create_summary(*(({"method": "baffle", "rate": rate}, *rest) for rate, *rest in rows))
    dataset.entries[0].changed_nothing = True
    assert plot_drop_over_budgets(dataset, attacks).axes[0].get_title("left") == "iql: no attack passed the audit"
