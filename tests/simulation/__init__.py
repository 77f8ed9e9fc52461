"""A deterministic simulator of several hosts on one store. `python benchmarks/simulate.py` runs it."""
