"""Runs a migration and its rollback on a private copy. Read `experiment.py` first."""
