import numpy as np
import pytest
from toy_data import make_toy_arrays

import poisonkit
from poisonkit.data.dataset import FIELDS


@pytest.mark.parametrize("fields", ["observations", "actions", "rewards", "observations,actions,rewards"])
def test_imputation_removes_most_of_the_error_and_leaves_other_rows_alone(toy, poison_and_audit, fields):
    poisoning, audit = poison_and_audit(fields, 0.3)
    source = {field: getattr(poisoning.dataset, field).copy() for field in FIELDS}
    result = poisonkit.clean(poisoning.dataset, audit=audit)
    cleaned, kept = result.dataset, result.kept
    assert kept.mean() > 0.85
    for field in fields.split(","):
        before = np.square(getattr(poisoning.dataset, field) - getattr(toy, field))[kept].sum()
        after = np.square(getattr(cleaned, field) - getattr(toy, field)[kept]).sum()
        assert after < (0.5 if "," in fields else 0.1) * before
    for field in FIELDS:
        assert np.array_equal(
            getattr(cleaned, field)[~audit.flagged[kept]], getattr(poisoning.dataset, field)[~audit.flagged]
        )
    assert (cleaned.linked | cleaned.episode_ends).all()
    assert [cleaned.manifest["action"], cleaned.manifest["previous"]["action"]] == ["cleaned", "poisoned"]
    assert all(np.array_equal(values, getattr(poisoning.dataset, field)) for field, values in source.items())


def test_a_state_changed_in_one_row_is_restored_exactly_from_the_other(toy, poison_and_audit):
    poisoning, audit = poison_and_audit("next_observations", 0.3, per_transition=True)
    result = poisonkit.clean(poisoning.dataset, audit=audit)
    inside = toy.linked[result.kept]
    assert result.kept.mean() > 0.95
    assert np.array_equal(result.dataset.next_observations[inside], toy.next_observations[result.kept][inside])


def test_imputed_states_survive_a_file_without_next_states(tmp_path, toy, poison_and_audit):
    arrays = {
        key: getattr(poison_and_audit("observations", 0.03)[0].dataset, key)
        for key in (*FIELDS[:3], "terminals", "timeouts")
    }
    result = poisonkit.clean(arrays, out=tmp_path / "clean.npz")
    assert poisonkit.load(tmp_path / "clean.npz").content_hash == result.dataset.content_hash
    after = np.square(result.dataset.observations - toy.observations[result.kept]).sum()
    assert after < 0.1 * np.square(arrays["observations"] - toy.observations).sum()


def test_a_dropped_row_ends_its_episode_and_takes_its_other_keys_along(tmp_path):
    arrays = make_toy_arrays(100, terminal_rate=0) | {"infos/number": np.arange(100)}
    arrays["rewards"][[10, 70]] = np.nan
    poisonkit.clean(arrays, out=tmp_path / "clean.npz")
    with np.load(tmp_path / "clean.npz") as written:
        assert written["infos/number"].tolist() == [row for row in range(100) if row not in (10, 70)]
        assert written["infos/number"][written["timeouts"]].tolist() == [9, 49, 69, 99]


def test_the_audit_of_other_data_is_refused(toy, poison_and_audit):
    with pytest.raises(poisonkit.PoisonkitError, match="content hashes differ"):
        poisonkit.clean(toy, audit=poison_and_audit("rewards", 0.3)[1])


def test_data_of_which_nothing_would_be_left_is_refused():
    with pytest.raises(poisonkit.PoisonkitError, match="Every row"):
        poisonkit.clean(make_toy_arrays(20) | {"rewards": np.full(20, np.nan)})
