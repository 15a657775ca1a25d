"""The order of the stages, the sharing of their results, and the settings that reach them."""

import numpy as np
import pytest
from audit_cases import make_case
from toy_data import make_toy_arrays, make_toy_dataset

import poisonkit
from poisonkit.audit.detector import Case, Detection, NotApplicable, depends_on
from poisonkit.audit.registry import DETECTORS
from poisonkit.audit.steps import declare_search
from poisonkit.audit.suites import load_suite
from poisonkit.errors import PoisonkitError
from poisonkit.registry import declare_config
from poisonkit.settings import Settings

SMALL_MODELS = {"effort.steps": 20, "effort.width": 8}


@pytest.fixture
def write_suite(tmp_path):
    def write_file(text):
        (tmp_path / "suite.toml").write_text(text)
        return tmp_path / "suite.toml"

    return write_file


def test_fits_run_once_before_every_detector_and_searches_repeat_on_injected_copies(write_suite):
    calls = []

    @depends_on()
    def fit_mean(case):
        calls.append("fit")
        return case.data.rewards.mean()

    @declare_search(fit_mean)
    def search_rewards(case):
        calls.append("search")
        return case.data.rewards - case.fitted(fit_mean)

    def detect_undeclared(case):
        calls.append("undeclared")
        return Detection(np.zeros(len(case.data)))

    @depends_on(search_rewards)
    def detect_declared(case):
        calls.append("declared")
        return Detection(case.get_result(search_rewards))

    arrays = make_toy_arrays(100)
    result = poisonkit.audit(arrays, suite=write_suite(""), detectors=[detect_undeclared, detect_declared])
    # Each of 3 fields bisects 7 norms in 3 trials.
    assert calls == ["fit", "search", "undeclared", "declared"] + ["undeclared", "search", "declared"] * 9
    np.testing.assert_array_equal(result.scores["detect_declared"], arrays["rewards"] - arrays["rewards"].mean())


def test_builtin_detectors_fit_no_undeclared_model(monkeypatch):
    monkeypatch.setattr(Case, "fitted", Case.get_result)
    result = poisonkit.audit(
        make_toy_dataset(300), suite="thorough", reference=make_toy_dataset(1100), settings=SMALL_MODELS
    )
    skipped = [name for name, detector in result.report.detectors.items() if detector.status == "skipped"]
    assert skipped == ["lone_transitions", "replay"]


def test_an_undeclared_search_is_an_error_that_names_it():
    def search_nothing(case): ...

    with pytest.raises(LookupError, match="search_nothing has not run; list it in @depends_on"):
        make_case(make_toy_arrays(5)).get_result(search_nothing)


def test_a_skipped_step_runs_once_and_skips_each_detector_that_uses_it(write_suite):
    calls = []

    def fit_nothing(case):
        calls.append("fit")
        raise NotApplicable("no model")

    @depends_on(fit_nothing)
    def detect_first(case):
        return case.fitted(fit_nothing)

    def detect_second(case):
        return case.fitted(fit_nothing)

    result = poisonkit.audit(make_toy_arrays(20), suite=write_suite(""), detectors=[detect_first, detect_second])
    assert [(item.status, item.remark) for item in result.report.detectors.values()] == [("skipped", "no model")] * 2
    assert calls == ["fit"]


def test_a_failure_in_the_fit_stage_names_the_detector():
    @depends_on(lambda case: 1 / 0)
    def detect_nothing(case): ...

    with pytest.raises(PoisonkitError, match="The detector detect_nothing failed with ZeroDivisionError"):
        poisonkit.audit(make_toy_arrays(20), detectors=[detect_nothing])


def test_every_array_of_a_case_and_of_its_injected_copies_is_read_only(write_suite):
    writable_counts = []

    def check_arrays(case):
        data = case.data
        arrays = [value for value in vars(data).values() if isinstance(value, np.ndarray)]
        arrays += [*data.action_bounds, data.preceding, data.finite, data.complete, data.broken, data.valid]
        writable_counts.append(sum(values.flags.writeable for values in arrays))
        return Detection(np.zeros(len(data)))

    poisonkit.audit(make_toy_arrays(100), suite=write_suite(""), detectors=[check_arrays])
    assert writable_counts == [0] * 10


class OffsetConfig(Settings, frozen=True):
    offset: float = 1.0


def fit_offset(case):
    return case.config.offset


def test_a_shared_fit_function_gets_the_config_of_each_detector(write_suite, monkeypatch):
    for name in ("default_offset", "file_offset", "argument_offset"):
        detector = declare_config(OffsetConfig)(lambda case: Detection(np.full(20, case.fitted(fit_offset))))
        monkeypatch.setitem(DETECTORS, name, detector)
    suite = write_suite(
        'rank = ["default_offset", "file_offset", "argument_offset"]\n'
        "settings = {file_offset = {offset = 2}, argument_offset = {offset = 2}}"
    )
    scores = poisonkit.audit(make_toy_arrays(20), suite=suite, settings={"argument_offset.offset": "3"}).scores
    assert [scores[name][0] for name in ("default_offset", "file_offset", "argument_offset")] == [1, 2, 3]


def test_a_setting_reaches_the_fit_of_a_detector_added_by_name(write_suite):
    arrays = make_toy_arrays(300)
    result = poisonkit.audit(arrays, suite=write_suite(""), detectors="neighbours", settings={"neighbours.k": 2})
    values = np.column_stack([arrays["observations"], arrays["actions"]])
    values = (values - values.mean(axis=0)) / values.std(axis=0)
    expected = np.sort(np.linalg.norm(values[:, None] - values, axis=2), axis=1)[:, 2]
    np.testing.assert_allclose(result.scores["neighbours"], expected, rtol=1e-3)


def test_a_shared_search_gets_its_own_config_whichever_detector_runs_first(write_suite):
    poisoned = poisonkit.generate(make_toy_dataset(400), method="random", rate=0.1).dataset
    suite = write_suite('decide = ["actions", "states"]')
    statuses = [
        poisonkit.audit(poisoned, suite=suite, settings=SMALL_MODELS | settings).report.detectors["states"].status
        for settings in ({}, {"states.min_sign_ratio": 1000})
    ]
    assert statuses == ["found", "ran"]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"margin": 1}, "expected DETECTOR.KEY or effort.KEY"),
        ({"states.margn": 1}, "Did you mean 'margin'"),
        ({"states.margin": 2}, "margin cannot be 2"),
        ({"effort.steps": 0}, "steps cannot be 0"),
        ({"spectre.alpha": 1}, "spectre.alpha is set, but the suite has no 'spectre'"),
    ],
)
def test_an_invalid_setting_is_rejected(settings, message):
    with pytest.raises(PoisonkitError, match=message):
        load_suite("default", settings=settings)


def test_a_function_cannot_shadow_a_registered_detector():
    def detect_states(case): ...

    detect_states.__name__ = "states"
    with pytest.raises(PoisonkitError, match="Two detectors have the name 'states'"):
        load_suite("default", [detect_states])
