"""Train d3rlpy on a file that poisonkit wrote. It needs no poisonkit, and d3rlpy wants an environment of its own.

Usage: python train_in_d3rlpy.py FILE.hdf5
"""

import sys

import d3rlpy
import h5py

with h5py.File(sys.argv[1]) as file:
    arrays = {key: file[key][:] for key in ("observations", "actions", "rewards", "terminals", "timeouts")}
arrays["timeouts"] &= ~arrays["terminals"]  # d3rlpy allows one flag a row

# d3rlpy takes each next state from the following row, so it misreads --per-transition output.
dataset = d3rlpy.dataset.MDPDataset(**arrays)
iql = d3rlpy.algos.IQLConfig().create()
iql.fit(dataset, n_steps=50, n_steps_per_epoch=50, logger_adapter=d3rlpy.logging.NoopAdapterFactory())
print(f"trained for {iql.grad_step} steps on {len(dataset.episodes)} episodes")
