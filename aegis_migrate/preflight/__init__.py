"""Catalog facts in, findings with remedies out."""
