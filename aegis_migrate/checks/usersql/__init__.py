"""Reads the user's functions, triggers, rules and statements for what they do with a table."""
