"""Shared logic of the formats that store whole episodes: reading them as rows, and writing a changed copy."""
