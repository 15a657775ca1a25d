"""Statistical tests that turn scores into flags."""
