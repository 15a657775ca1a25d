"""Ways to poison a dataset."""
