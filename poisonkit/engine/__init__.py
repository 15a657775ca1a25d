"""Trains a population of small networks as one model."""
