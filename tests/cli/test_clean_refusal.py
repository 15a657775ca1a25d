from pathlib import Path

from toy_data import make_toy_dataset

import poisonkit


def test_data_that_cannot_be_audited_gets_no_copy_called_clean(cli):
    poisonkit.save(make_toy_dataset(50), "small.hdf5")
    assert "inconclusive" in cli.run_expecting_error("clean", "small.hdf5")
    assert not Path("small-clean.hdf5").exists()
