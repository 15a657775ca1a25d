"""Scalers and regression models that detectors and repair share."""
