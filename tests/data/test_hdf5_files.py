"""What HDF5 allows beyond plain arrays: references, large attributes, filters, unwritten space and locks."""

import errno

import h5py
import numpy as np
import pytest
from dataset_files import assert_holds, omit_keys, write_flat
from toy_data import make_toy_arrays

import poisonkit
from poisonkit.errors import PoisonkitError

ARRAYS = make_toy_arrays(200)


@pytest.mark.parametrize("compress", [False, True])
@pytest.mark.parametrize("row_count", [200, 199])
def test_references_and_dimension_scales_point_into_the_copy(tmp_path, compress, row_count):
    source = write_flat(tmp_path / "source.hdf5", ARRAYS | {"time": np.arange(200.0), "gain": [1, 2, 3]}, compress)
    with h5py.File(source, "a") as file:
        file["time"].make_scale("seconds")
        for key in ("observations", "actions"):
            file[key].dims[0].attach_scale(file["time"])
        file.attrs["main"], file["gain"].attrs["of"] = file["rewards"].ref, file["actions"].ref
        file.attrs["tail"] = file["gain"].regionref[1:]
        file.create_dataset("links", data=[file["gain"].ref, h5py.Reference()], dtype=h5py.ref_dtype)
        file.create_dataset("row_links", data=[file["time"].ref] + 199 * [file["gain"].ref], dtype=h5py.ref_dtype)
    dataset = poisonkit.load(source).select_rows(np.arange(200) >= 200 - row_count)
    poisonkit.generate(dataset, method="random", out=tmp_path / "out.hdf5")
    with h5py.File(tmp_path / "out.hdf5") as file:
        assert file["time"].is_scale
        for key in ("observations", "actions"):
            assert file[key].dims[0]["seconds"] == file["time"]
            assert h5py.h5ds.is_attached(file[key].id, file["time"].id, 0)
        assert (file[file.attrs["main"]].name, file[file["gain"].attrs["of"]].name) == ("/rewards", "/actions")
        assert file["gain"][file.attrs["tail"]].tolist() == [2, 3]
        assert [bool(link) and file[link].name for link in file["links"]] == ["/gain", False]
        assert file[file["row_links"][0]].name == ("/time" if row_count == 200 else "/gain")


def test_a_region_of_an_array_that_lost_rows_becomes_null(tmp_path, caplog):
    with h5py.File(write_flat(tmp_path / "source.hdf5", ARRAYS), "a") as file:
        file.attrs["warm_up"] = file["rewards"].regionref[:5]
    poisonkit.save(poisonkit.load(tmp_path / "source.hdf5").select_rows(np.arange(200) > 0), tmp_path / "out.hdf5")
    with h5py.File(tmp_path / "out.hdf5") as file:
        assert not file.attrs["warm_up"]
    assert "is null in the copy" in caplog.text


def test_attributes_above_64_kib_are_copied(tmp_path):
    large, keys = np.arange(20_000.0), ("/", "infos", "infos/step", "gain", "observations")
    with h5py.File(tmp_path / "source.hdf5", "w", track_order=True) as file:
        file.create_group("infos", track_order=True)
        for key, values in (ARRAYS | {"infos/step": np.arange(200), "gain": [1]}).items():
            file.create_dataset(key, data=values, track_order=True)
        for key in keys:
            file[key].attrs.update(large=large, empty=h5py.Empty("f"), no_values=[], text=np.bytes_("abc"))
    dataset = poisonkit.load(tmp_path / "source.hdf5").select_rows(np.arange(200) > 0)
    poisonkit.generate(dataset, method="random", out=tmp_path / "out.hdf5")
    with h5py.File(tmp_path / "out.hdf5") as file:
        for key in keys:
            assert np.array_equal(file[key].attrs["large"], large)
            assert (file[key].attrs["text"], file[key].attrs["empty"]) == (b"abc", h5py.Empty("f"))


@pytest.mark.parametrize("options", [{}, {"chunks": True}, {"compression": "gzip"}, {"chunks": True, "fillvalue": 1}])
@pytest.mark.parametrize("missing_key", ["", "next_observations"])
def test_a_partly_written_file_is_refused(tmp_path, options, missing_key):
    with h5py.File(tmp_path / "log.hdf5", "w") as file:
        for key, values in omit_keys(ARRAYS, missing_key).items():
            file.create_dataset(key, (20_000, *values.shape[1:]), values.dtype, **options)[:200] = values
    with pytest.raises(PoisonkitError, match="partly written"):
        poisonkit.load(tmp_path / "log.hdf5")


def test_trailing_zeros_are_refused_unless_a_transition_leads_into_them(tmp_path):
    arrays = {key: np.concatenate([values[:120], np.zeros_like(values[120:])]) for key, values in ARRAYS.items()}
    with pytest.raises(PoisonkitError, match=r"last 80 rows.* first 120 rows"):
        poisonkit.load(write_flat(tmp_path / "log.npz", arrays))
    arrays["next_observations"][119] = 0
    assert_holds(poisonkit.load(write_flat(tmp_path / "log.npz", arrays)), arrays)


def test_a_missing_filter_is_named(tmp_path):
    unassigned_filter_id = 511  # in the range that HDF5 reserves for tests
    with h5py.File(write_flat(tmp_path / "log.hdf5", omit_keys(ARRAYS, "actions")), "a") as file:
        options = {"chunks": (200, 2), "compression": unassigned_filter_id, "allow_unknown_filter": True}
        file.create_dataset("actions", (200, 2), "f4", **options).id.write_direct_chunk((0, 0), b"compressed")
    with pytest.raises(PoisonkitError, match=r"'actions' with HDF5 filter 511.*HDF5_PLUGIN_PATH"):
        poisonkit.load(tmp_path / "log.hdf5")


def test_a_file_is_read_on_a_filesystem_without_locks(tmp_path, monkeypatch):
    path, open_file = write_flat(tmp_path / "log.hdf5", ARRAYS), h5py.h5f.open

    def open_without_flock(name, flags, fapl):
        if fapl.get_file_locking()[0]:
            raise OSError(errno.ENOLCK, "unable to lock file")
        return open_file(name, flags, fapl=fapl)

    monkeypatch.setattr(h5py.h5f, "open", open_without_flock)
    assert_holds(poisonkit.load(path), ARRAYS)
