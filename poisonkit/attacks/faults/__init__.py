"""Defects of real logs, injected with ground truth: `generate --method fault`."""
