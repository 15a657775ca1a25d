"""Searches for perturbed states and actions, which several detectors and the repair share."""
