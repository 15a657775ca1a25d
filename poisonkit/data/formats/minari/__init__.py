"""Minari dataset directories."""
