"""One progress snapshot, shown as a dashboard, JSON or metrics."""
