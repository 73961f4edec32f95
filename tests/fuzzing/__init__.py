"""Fuzzing of graph files. `python -m tests.fuzzing --help` runs it at length, and the tests here run a little."""
