"""`plan`, `doctor`, `status` and the metrics: facts go in, and one report comes out."""
