"""Connections, lock-safe DDL, catalog facts and the state store."""
