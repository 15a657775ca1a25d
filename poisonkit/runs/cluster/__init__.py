"""Training on Dask workers."""
