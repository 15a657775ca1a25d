"""`generate --method fault`: what each variant writes, and that its truth file restores the source."""

import numpy as np
import pytest
from dataset_files import omit_keys, write_flat
from toy_data import make_toy_arrays

import poisonkit
from poisonkit.attacks.faults.site import InapplicableFaultError
from poisonkit.attacks.faults.variants import VARIANTS
from poisonkit.audit.kinds import KINDS
from poisonkit.data.ground_truth import GroundTruth, get_truth_path
from poisonkit.data.patch import Patch
from poisonkit.data.transition_arrays import ARRAY_FIELDS

ARRAYS = make_toy_arrays(200, horizon=20, terminal_rate=0)
SOURCE = poisonkit.load(ARRAYS)


def inject_fault(source=SOURCE, fields=(), seed=0, out=None, **settings):
    return poisonkit.generate(source, method="fault", fields=fields, settings=settings, seed=seed, out=out)


def assert_equal_arrays(actual, expected):
    for field in ARRAY_FIELDS:
        np.testing.assert_array_equal(getattr(actual, field), getattr(expected, field), err_msg=field)


def test_every_kind_of_the_audit_has_a_variant():
    assert {variant.kind for variant in VARIANTS.values()} == set(KINDS)


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize(("name", "missing"), [("out.hdf5", ""), ("out.npz", "next_observations")])
def test_the_files_restore_the_source(tmp_path, variant, name, missing):
    source = poisonkit.load(write_flat(tmp_path / "source.npz", omit_keys(ARRAYS, missing)))
    if missing and variant == "reset_as_next_state":
        with pytest.raises(InapplicableFaultError, match="no next observations"):
            inject_fault(source, variant=variant)
        return
    result = inject_fault(source, variant=variant, out=tmp_path / name)
    faulty, truth = poisonkit.load(tmp_path / name), GroundTruth.load(get_truth_path(tmp_path / name))
    assert_equal_arrays(faulty, result.dataset)
    assert_equal_arrays(truth.restore_source(faulty), source)
    assert truth.details["fault"] == faulty.manifest["details"]["fault"] == result.summary["fault"]
    assert truth.details["fault"]["variant"] == variant

    Patch.from_datasets(source, faulty).save(tmp_path / "patch.npz")
    patch = Patch.load(tmp_path / "patch.npz")
    assert_equal_arrays(patch.apply(source), faulty)
    assert np.array_equal(patch.mask_changed_rows(len(faulty)), truth.touched)


@pytest.mark.parametrize("seed", range(40))
def test_a_drawn_fault_is_reproducible_and_keeps_rows_linked(seed):
    result = inject_fault(seed=seed)
    faulty, truth = result.dataset, result.truth
    assert inject_fault(seed=seed).dataset.content_hash == faulty.content_hash
    assert np.array_equal(faulty.linked, ~faulty.episode_ends)
    assert not (truth.touched & ~truth.chosen & ~np.roll(truth.chosen, -1)).any()


def test_a_unit_change_scales_one_column_of_the_given_episodes():
    result = inject_fault(fields="observations", variant="unit", scope="episode", episodes="1,3", columns=2, size=4)
    rows = np.r_[20:40, 60:80]
    for field in ("observations", "next_observations"):
        expected = ARRAYS[field].copy()
        expected[rows, 2] *= 4
        assert np.array_equal(getattr(result.dataset, field), expected)
    assert np.array_equal(np.flatnonzero(result.truth.touched), rows)


def test_a_positive_lag_makes_values_late():
    rewards = inject_fault(fields="rewards", kind="misalignment", lag=2, episodes=1).dataset.rewards
    assert np.array_equal(rewards, ARRAYS["rewards"][np.r_[:20, 20, 20, 20:38, 40:200]])


def test_dropped_frames_mark_the_row_before_the_gap():
    result = inject_fault(variant="dropped_frames", episodes=2, length=5)
    [row] = np.flatnonzero(result.truth.touched)
    assert result.dataset.episodes.lengths.tolist() == [20, 20, 15] + 7 * [20]
    assert np.array_equal(result.dataset.actions, np.delete(ARRAYS["actions"], row + 1 + np.arange(5), axis=0))
    assert np.array_equal(result.dataset.next_observations[row], ARRAYS["observations"][row + 6])


def test_a_missing_boundary_merges_two_episodes():
    result = inject_fault(variant="missing_boundary", episodes=0)
    assert result.dataset.episodes.lengths.tolist() == [40] + 8 * [20]
    assert np.flatnonzero(result.truth.touched).tolist() == [19]


def test_only_the_appended_copy_is_touched():
    result = inject_fault(variant="exact_copy", episodes=4)
    assert np.array_equal(result.dataset.actions[200:], ARRAYS["actions"][80:100])
    assert np.array_equal(np.flatnonzero(result.truth.touched), np.arange(200, 220))


def test_an_audit_is_graded_although_the_row_count_changed():
    result = inject_fault(variant="exact_copy")
    truth = poisonkit.audit(result.dataset, truth=result.truth, suite="statistical").summary["truth"]
    assert truth["rows_touched"] == 20
    assert truth["detectors"]["combined"].get("control_auroc") is None


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"kind": "stuck"}, "choose from out_of_range"),
        ({"kind": "stuck_value", "variant": "lag"}, "Unknown variant of stuck_value"),
        ({"variant": "sign", "size": 2}, "no setting size"),
        ({"variant": "sign", "columns": 9}, "has no column 9"),
        ({"variant": "sign", "episodes": 10}, "episode 10 does not exist"),
        ({"variant": "spike", "scope": "episode"}, "its scope is row"),
        ({"variant": "unit", "size": 1}, "changes no value"),
        ({"norm": "l2"}, "norm has no effect on fault"),
    ],
)
def test_contradictory_settings_are_refused(settings, message):
    with pytest.raises(poisonkit.PoisonkitError, match=message):
        inject_fault(**settings)
