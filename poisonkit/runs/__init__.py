"""The pipeline under `train` and `study`: builds the grid of runs, trains it, and aggregates the results."""
