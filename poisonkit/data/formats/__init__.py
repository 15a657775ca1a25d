"""The file formats of datasets, and their registry."""
