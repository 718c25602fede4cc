"""The playbook's sections for the columns that `init --plain` names."""

from collections.abc import Sequence

import psycopg

from aegis_migrate.checks.usersql import copies
from aegis_migrate.ciphers.legacy import LegacyForm
from aegis_migrate.database import catalog
from aegis_migrate.database.connection import Database
from aegis_migrate.database.quoting import Relation, shown
from aegis_migrate.discovery.search import Sampled
from aegis_migrate.errors import UsageError
from aegis_migrate.playbook.write import Section
from aegis_migrate.schema import state_store

_TABLE = """SELECT n.nspname, c.relname
    FROM pg_class c JOIN pg_namespace n ON n.oid = c.relnamespace
    WHERE c.relkind IN ('r', 'p') AND c.relname = $2
      AND coalesce(n.nspname = $1, pg_table_is_visible(c.oid))"""
_HOW = """Write it as in SQL: player.phone, or 'billing."Card Holder".number'."""


_Found = tuple[Sampled, Section]


def added(db: Database, found: Sequence[_Found], names: Sequence[str]) -> list[_Found]:
    """The pgcrypto columns that were found, and then the named ones."""
    by_name = {str(sampled): (sampled, section) for sampled, section in found}
    for sampled, section in (_propose(db, name) for name in names):
        _, known = by_name.get(str(sampled), (sampled, section))
        if not (known.doubt or known.form.is_plain):
            raise UsageError(
                f"{sampled} holds pgcrypto's values ({known.kind}), not plaintext.",
                "Leave it out of --plain: `init` finds it by itself.",
            )
        by_name[str(sampled)] = sampled, section
    _note_copies(db, {(each.table, each.column): section for each, section in by_name.values()})
    return list(by_name.values())


def _note_copies(db: Database, sections: dict[tuple[Relation, str], Section]) -> None:
    """A copy of a pgcrypto column is found by its values, and one of plaintext is not."""
    plain = {column: section for column, section in sections.items() if section.form.is_plain}
    copied = copies.copies_from(db, {table for table, _ in plain}) if plain else set()
    for source, (table, column) in sorted(copied):
        if source in plain and (table, column) not in sections:
            plain[source].notes.append(
                f"It is copied to {table}.{shown(column)}, which stays in plaintext unless "
                "--plain names it too."
            )


def _propose(db: Database, text: str) -> _Found:
    try:
        parts = db.value("SELECT parse_ident($1)::name[]::text[]", text)
    except psycopg.errors.InvalidParameterValue:
        parts = []
    if len(parts) not in (2, 3):
        raise UsageError(f"--plain takes TABLE.COLUMN, and not {text!r}.", _HOW)
    schema, name, column = (parts[0] if len(parts) == 3 else None), parts[-2], parts[-1]
    tables = [Relation(*row) for row in db.rows(_TABLE, schema, name)]
    if not (facts := tables and catalog.column(db, tables[0], column)):
        raise UsageError(f"There is no {'column' if tables else 'table for'} {text}.", _HOW)
    found = Sampled(tables[0], column, facts.type == "bytea", [])
    for state in state_store.load_parts(db):
        taken = {(t.table, each) for t in state.targets for each in (t.column, t.new_column)}
        if (found.table, column) in taken:
            raise UsageError(
                f"{found} belongs to the migration {state.name!r}, in {state}.", "Leave it out."
            )
    form = LegacyForm("plain", facts.type)
    evidence = "named by --plain, so its values are sealed as they are"
    return found, Section(str(found.table), shown(column), form, facts.type, evidence)
