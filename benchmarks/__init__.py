"""Speed, memory and quality measurements. `python -m benchmarks --help` lists the timed ones."""
