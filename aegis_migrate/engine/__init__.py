"""The queue, the workers and their throttles, which take a job through every row."""
