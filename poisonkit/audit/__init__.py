"""Finds inconsistent rows in a dataset. `run_audit` lists the stages."""
