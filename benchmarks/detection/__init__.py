"""Measures the default audit and `clean`: `python -m benchmarks.detection`."""
