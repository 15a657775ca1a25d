"""Grids of experiments that resume."""
