"""Transformations of a dataset that remove poison before a victim trains on it."""
