"""Finds what a database holds, and drafts a playbook for it."""
