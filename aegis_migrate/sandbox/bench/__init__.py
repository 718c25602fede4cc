"""Benchmarks that anyone can run. Each returns figures, with one sample for each run."""
