"""Each phase gives its steps, forward and back. One runner executes or prints them."""
