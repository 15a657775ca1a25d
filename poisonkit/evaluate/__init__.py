"""Measurements of trained policies, and their statistics."""
