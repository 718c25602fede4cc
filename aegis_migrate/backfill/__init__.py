"""One engine that visits every row, and the jobs that it can be handed."""
