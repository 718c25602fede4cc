"""Each phase gives its steps, forward and back. One runner executes or prints them.

The work of `verify`, `reclaim` and the `keys` commands (key_*) is here too: it needs a session.
"""
