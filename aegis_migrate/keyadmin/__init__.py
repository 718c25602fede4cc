"""The work of the `keys` commands."""
