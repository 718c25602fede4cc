"""Finds the plaintext that the user's triggers and functions copied out of a plain column."""

import re

import psycopg

from aegis_migrate.checks.usersql import copies
from aegis_migrate.database import catalog
from aegis_migrate.database.connection import READ_SETTINGS, Database, is_lost
from aegis_migrate.database.quoting import Relation, ident, literal
from aegis_migrate.schema.facts import CLEAR_COPIES, ClearCopy
from aegis_migrate.schema.state import State

# With row_security off, a policy that would hide rows is an error.
_SETTINGS = {**READ_SETTINGS, "lock_timeout": "2s", "statement_timeout": "30s"}
_SETTINGS |= {"row_security": "off"}


def find(db: Database, state: State) -> list[ClearCopy]:
    """Those that still hold a value, or that could not be read."""
    known = state.fact(CLEAR_COPIES) | copies.in_the_clear(db, state.targets)
    return [each for each in sorted(known) if _may_hold_one(db, each)]


def _may_hold_one(db: Database, copy: ClearCopy) -> bool:
    table, test = Relation(copy.schema, copy.table), f"{ident(copy.column)} IS NOT NULL"
    if copy.key:  # as JSON or hstore spells it
        pattern = rf'"{re.escape(copy.key)}" *(:|=>) *(?! |null|NULL)'
        test = f'{ident(copy.column)}::text COLLATE "C" ~ {literal(pattern)}'
    try:
        with db.transaction(undo=True, **_SETTINGS):
            if not db.has_relation(table.schema, table.name):
                return False
            query = f"SELECT EXISTS (SELECT FROM {table.sql} WHERE {test})"
            return bool(catalog.column(db, table, copy.column) and db.value(query))
    except psycopg.Error as error:
        if is_lost(error):
            raise
        return True
