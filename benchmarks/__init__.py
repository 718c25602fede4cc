"""The experiments behind the figures in docs/performance.md. Run `python -m benchmarks -h`."""
