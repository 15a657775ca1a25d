"""Simulated systems whose logs are clean by construction, for the detection benchmark."""
