"""What a dataset argument resolves to: paths, built-ins, downloads and their cache."""
