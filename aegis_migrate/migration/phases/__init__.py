"""The five phases. Each gives its steps forward and back, and the runner takes them."""
