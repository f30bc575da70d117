"""Tests and benchmarks on a GPU, in stages. `python -m benchmarks.gpu --help` says how to run them."""
