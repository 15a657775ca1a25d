"""The Dataset type, its formats, and what a dataset's name resolves to."""
