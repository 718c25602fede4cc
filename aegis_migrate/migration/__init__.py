"""Moves a migration forward and back. Read `runner.py` first, and then `phases/`."""
