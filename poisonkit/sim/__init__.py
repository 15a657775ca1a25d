"""Tasks, their bounds and reference scores, and rollouts."""
