"""An embedded PostgreSQL, and the demo and benchmarks that run on it."""
