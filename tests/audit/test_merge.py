"""Findings with one cause, the episode ranking, and the list of checks. Episodes have 50 rows."""

import numpy as np
import pytest
from fixed_findings import audit_with_findings
from toy_data import make_toy_arrays

import poisonkit
from poisonkit.audit.detector import Detection, Finding, NotApplicable, NotNeeded, Unchecked, declare_kinds
from poisonkit.audit.repairs import Impute, InsertBoundary, InvertAffine, ShiftField

ARRAYS = make_toy_arrays(1000, terminal_rate=0)
DEGREES = Finding(
    "column_transform",
    "In degrees.",
    field="observations",
    columns=[3],
    episodes=[2, 7],
    repair=InvertAffine((57.3,), (0,)),
)


def make_finding(kind, field=None, **options):
    return Finding(kind, f"A {kind}.", field=field, **options)


def list_causes(*findings):
    audit = audit_with_findings(ARRAYS, *findings)
    return [(item["kind"], item["row_count"]) for item in audit.summary["findings"]]


def test_the_effects_of_a_transform_are_part_of_it():
    effects = [
        make_finding("perturbation", "observations", rows=[*range(100, 150), 600], repair=Impute()),
        make_finding("out_of_range", "observations", columns=[3], rows=range(110, 130)),
        make_finding("discontinuity", rows=[120, 360], repair=InsertBoundary()),
        make_finding("anomalous_episode", episodes=[2]),
        make_finding("reward_mismatch", "rewards", episodes=[7], repair=InvertAffine((2,), (0,))),
    ]
    audit = audit_with_findings(ARRAYS, *effects, DEGREES)
    assert np.flatnonzero(audit.flagged).tolist() == [*range(100, 150), *range(350, 400)]
    assert [cause.findings for cause in audit.causes] == [[DEGREES]]
    assert (
        "It also explains 20 rows detected as out_of_range in observations[3]." in audit.summary["findings"][0]["notes"]
    )


@pytest.mark.parametrize(
    "other",
    [
        make_finding("out_of_range", "rewards", rows=[110]),
        make_finding("out_of_range", "observations", columns=[0], rows=[110]),
        make_finding("false_boundary", "terminals", rows=[110]),
        make_finding("perturbation", "actions", rows=[600]),
        make_finding("own_kind", rows=[110]),
    ],
)
def test_a_defect_that_the_transform_cannot_cause_stays_separate(other):
    assert list_causes(other, DEGREES) == [("column_transform", 100), (other.kind, 1)]


def test_a_shift_of_all_rewards_hides_no_defect_of_the_states():
    shift = make_finding("misalignment", "rewards", repair=ShiftField(1))
    others = make_finding("perturbation", "observations", rows=[5, 6, 7]), make_finding("discontinuity", rows=[70])
    assert list_causes(shift, *others) == [("misalignment", 1000), ("perturbation", 3), ("discontinuity", 1)]


def make_perturbed_states(rows):
    return make_finding("perturbation", "observations", rows=rows, repair=Impute())


def test_a_jump_to_a_perturbed_state_is_part_of_the_perturbation():
    state_rows = np.arange(5, 1000, 20)
    jump = make_finding("discontinuity", "next_observations", rows=state_rows[:3] - 1, repair=InsertBoundary())
    audit = audit_with_findings(ARRAYS, jump, make_perturbed_states(state_rows))
    assert [cause.kind for cause in audit.causes] == ["perturbation"]
    assert np.flatnonzero(audit.flagged).tolist() == sorted([*state_rows, *(state_rows - 1)])


def test_an_isolated_extreme_value_leaves_a_nearby_perturbation_flagged():
    spike = make_finding("out_of_range", "observations", rows=[23], repair=Impute())
    assert audit_with_findings(ARRAYS, spike, make_perturbed_states(np.arange(5, 1000, 20))).flagged[22:26].all()


def test_flags_that_occur_only_at_jumps_are_part_of_the_jumps():
    jump = make_finding("discontinuity", "next_observations", rows=[104, 304], repair=InsertBoundary())
    assert [kind for kind, _ in list_causes(jump, make_perturbed_states([105, 305]))] == ["discontinuity"]


def test_a_perturbation_beside_a_stuck_value_is_part_of_it():
    stuck = make_finding("stuck_value", "observations", rows=range(10, 30))
    audit = audit_with_findings(ARRAYS, stuck, make_finding("perturbation", rows=[9, 30, 31]))
    assert len(audit.causes) == 1
    assert np.flatnonzero(~poisonkit.clean(ARRAYS, audit=audit).kept).tolist() == list(range(9, 31))


@pytest.mark.parametrize(
    ("anomalous_rows", "severities"), [(range(12, 31), ["error"]), (range(200, 220), ["warning"] * 2)]
)
def test_anomalous_dynamics_confirm_a_doubtful_stuck_value(anomalous_rows, severities):
    stuck = make_finding("stuck_value", "observations", rows=range(10, 30), severity="warning")
    summary = audit_with_findings(
        ARRAYS, stuck, make_finding("anomalous_episode", rows=anomalous_rows, severity="warning")
    ).summary
    assert [item["severity"] for item in summary["findings"]] == severities
    assert summary["findings"][0]["kind"] == "stuck_value"


@pytest.mark.parametrize(("inside_step", "severity"), [(1, "warning"), (20, "error")])
def test_flags_concentrated_in_a_defect_demote_the_others_to_a_warning(inside_step, severity):
    flags = make_finding("perturbation", "actions", rows=[*range(100, 150, inside_step), *range(500, 1000, 10)])
    second = audit_with_findings(ARRAYS, flags, DEGREES).summary["findings"][1]
    assert (second["kind"], second["severity"], second["row_count"]) == ("perturbation", severity, 50)


def test_many_findings_of_one_kind_become_one():
    findings = [
        Finding("stuck_value", f"Stuck at {row}.", field="actions", columns=[1], rows=[row]) for row in range(0, 500, 5)
    ]
    (merged,) = audit_with_findings(ARRAYS, *findings).summary["findings"]
    assert (merged["row_count"], merged["episodes"], merged["columns"]) == (100, list(range(10)), ["actions[1]"])
    assert merged["row_ranges"][:2] == [[0, 0], [5, 5]]
    assert merged["notes"][-1] == "96 more findings are similar."


def test_a_few_reward_flags_beside_many_perturbations_are_one_cause():
    states = make_finding("perturbation", "observations", rows=range(0, 1000, 5))
    assert list_causes(states, make_finding("reward_mismatch", "rewards", rows=[2, 7])) == [("perturbation", 202)]


def test_errors_precede_warnings_and_set_the_episode_ranking():
    warning = make_finding("anomalous_episode", episodes=[4, 5, 6], severity="warning")
    summary = audit_with_findings(
        ARRAYS, warning, make_finding("out_of_range", "rewards", rows=range(10)), DEGREES
    ).summary
    assert [item["kind"] for item in summary["findings"]] == ["column_transform", "out_of_range", "anomalous_episode"]
    assert [(item["episode"], item["score"], item["reason"]) for item in summary["episodes"][1:7]] == [
        (7, 3, "column_transform in observations[3]"),
        (0, 2.2, "out_of_range in rewards"),
        *((episode, 1.5, "warning: anomalous_episode") for episode in (4, 5, 6)),
        (1, 0, "no finding"),
    ]


def test_unflagged_episodes_are_ranked_by_their_scores(tmp_path):
    def score_third_episode(case):
        return Detection((case.data.episodes.row_episodes == 2).astype(float))

    (tmp_path / "empty.toml").touch()
    top = poisonkit.audit(ARRAYS, suite=tmp_path / "empty.toml", detectors=[score_third_episode]).summary["episodes"][0]
    assert (top["episode"], top["score"]) == (2, pytest.approx(0.95))


def test_rewards_that_are_not_stored_are_unchecked():
    summary = audit_with_findings({key: values for key, values in ARRAYS.items() if key != "rewards"}).summary
    gaps = [gap for gap in summary["unchecked"] if gap["kind"] == "reward_mismatch"]
    assert gaps == [{"kind": "reward_mismatch", "reason": "the data has no rewards", "field": None}]


def test_the_report_lists_each_kind_as_checked_or_not(tmp_path):
    @declare_kinds("stuck_value", "perturbation")
    def check_most_fields(case):
        return Detection(np.zeros(len(case.data)), unchecked=[Unchecked("stuck_value", "it is constant", "actions")])

    @declare_kinds("stuck_value")
    def skip_optional(case):
        raise NotNeeded("no reference was given")

    @declare_kinds("misalignment")
    def skip_required(case):
        raise NotApplicable("it needs 3 episodes")

    (tmp_path / "empty.toml").touch()
    detectors = [check_most_fields, skip_optional, skip_required]
    summary = poisonkit.audit(ARRAYS, suite=tmp_path / "empty.toml", detectors=detectors).summary
    reasons = {(gap["kind"], gap["field"]): gap["reason"] for gap in summary["unchecked"]}
    assert summary["checked"] == ["stuck_value", "perturbation"]
    assert reasons["stuck_value", "actions"] == "it is constant"
    assert reasons["misalignment", None] == "it needs 3 episodes"
    assert "no detector" in reasons["duplicate_episode", None]
    assert "not detected" in reasons["perturbation", "actions"]
