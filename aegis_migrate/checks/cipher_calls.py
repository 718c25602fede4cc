"""How the user's functions, views and recorded statements call pgcrypto for each column.

What is found here is evidence of a column's form. SQL that does not parse just gives none.
"""

import re
from collections.abc import Collection
from functools import cached_property

from aegis_migrate.checks.usersql import routines, statements
from aegis_migrate.checks.usersql.plpgsql import Body, Function
from aegis_migrate.checks.usersql.tables import Tables
from aegis_migrate.checks.usersql.usage import Call, Column, Usage
from aegis_migrate.database import catalog
from aegis_migrate.database.connection import Database
from aegis_migrate.database.quoting import Relation

# Only those views that call such a function are opened, since that waits for their tables' locks.
_VIEWS = f"""
    SELECT {catalog.utf8_bytes_sql("pg_get_viewdef(c.oid)")} FROM pg_class c
    WHERE c.relkind IN ('v', 'm') AND c.oid IN (
        SELECT r.ev_class FROM pg_rewrite r
        JOIN pg_depend d ON d.classid = r.tableoid AND d.objid = r.oid
        JOIN pg_proc p ON d.refclassid = p.tableoid AND d.refobjid = p.oid WHERE p.proname ~* $1)"""


class CipherCalls:
    """A name that several of the `wanted` tables have stands for each."""

    def __init__(self, db: Database, wanted: Collection[Relation]) -> None:
        tables, self._usage = Tables(db, wanted), Usage()
        functions = routines.functions(db, tables)
        wrappers = routines.named(
            each for each in functions.values() if "crypt" in each.source.lower()
        )
        pattern = re.compile("|".join(["crypt", *map(re.escape, wrappers)]), re.IGNORECASE)
        callers = {oid: each for oid, each in functions.items() if pattern.search(each.source)}

        def body() -> Body:
            return Body(tables, self._usage, is_guessing=True, functions=wrappers)

        for trigger in routines.triggers(db, tables):
            if function := callers.get(trigger.function_oid):
                routines.read_trigger(body(), trigger, function, "new", "old")
        seen = statements.application_statements(db, tables, is_wanted=pattern.search)
        texts = [each.sql for each in seen.statements]
        texts += map(catalog.decode_text, db.column(_VIEWS, pattern.pattern))
        for function in (*callers.values(), *map(Function, texts)):
            body().run(function)
        self._tables, self._statements = tables, seen.statements

    def of(self, table: Relation, column: str) -> frozenset[Call]:
        return frozenset(call for each, call in self._usage.ciphers if each == (table, column))

    def decrypting_roles(self, table: Relation, column: str) -> frozenset[str]:
        """The roles that were seen to decrypt the column, with their names as SQL has them."""
        return frozenset(role for each, role in self._decrypting if each == (table, column))

    @cached_property
    def _decrypting(self) -> set[tuple[Column, str]]:
        """A function or a view may hide the secret from its caller, so neither is followed."""
        found: set[tuple[Column, str]] = set()
        for each in self._statements:
            if each.rows:  # with no row, even a wrong secret gives no error
                usage = Usage()
                Body(self._tables, usage, is_guessing=True).run(Function(each.sql))
                found |= {
                    (column, each.role) for column, call in usage.ciphers if not call.encrypts
                }
        return found
