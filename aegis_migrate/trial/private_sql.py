"""Runs SQL that may hold secrets or personal data, and words its errors without them.

A definition can have a passphrase in it. So statements travel by COPY into a temporary table, and
a function runs them from there.
"""

import json
import re
from collections.abc import Iterable
from itertools import count
from typing import Any

import psycopg

from aegis_migrate.checks.usersql import syntax
from aegis_migrate.database import connection
from aegis_migrate.database.connection import Database
from aegis_migrate.database.quoting import sql_file

_SETUP = sql_file(__file__, "private_sql.sql")
_QUERIES = {"select", "values", "table", "("}
_WRITES = {"insert", "update", "delete", "merge"}
# These classes of error speak of names. Others, such as a failed cast, quote values.
_ABOUT_NAMES = ("0A", "21", "23", "27", "2B", "2D", "2F", "39", "3F", "42", "44", "55", "57", "09")
_QUOTED = re.compile(r'"(.*?)"(?=$|[\s,:.)])', re.DOTALL)
_IN_FUNCTION = re.compile(
    r'^(?:PL/pgSQL function (.*?)\([^\n]*\) line (\d+)|SQL function "(.*?)" )',
    re.MULTILINE | re.DOTALL,
)
_NAMES = """SELECT relname::text FROM pg_class UNION SELECT attname FROM pg_attribute
    UNION SELECT proname FROM pg_proc UNION SELECT typname FROM pg_type
    UNION SELECT nspname FROM pg_namespace UNION SELECT conname FROM pg_constraint
    UNION SELECT tgname FROM pg_trigger UNION SELECT name FROM pg_available_extensions"""


class PrivateSql:
    def __init__(self, db: Database) -> None:
        self.db = db
        self._ids = count()
        db.execute(_SETUP)

    def run(self, sql: str) -> tuple[int, list[dict[str, Any]]]:
        """How many rows the statement returned or wrote, and those that it returned."""
        number = next(self._ids)
        with self.db.connection.cursor().copy("COPY pg_temp.trial_sql FROM STDIN") as copy:
            copy.write_row((number, sql))
        query = "SELECT * FROM pg_temp.trial_run($1::integer, $2)"
        total, rows = self.db.rows(query, number, _returns_rows(sql))[0]
        return total, [json.loads(row) for row in rows]

    def attempt(self, sql: str, **settings: str) -> psycopg.Error | None:
        """Runs it in a transaction or savepoint of its own, and gives the error if it fails."""
        try:
            with self.db.transaction(undo=False, **settings):
                self.run(sql)
        except psycopg.Error as error:
            if connection.is_lost(error):
                raise
            return error
        return None


def _returns_rows(sql: str) -> bool:
    keys = syntax.outer_keys(sql)
    if keys[0] not in {*_QUERIES, *_WRITES, "with"}:
        return False
    is_write = keys[0] not in _QUERIES and not _WRITES.isdisjoint(keys)
    return "returning" in keys if is_write else "into" not in keys


class Wording:
    """Of what an error quotes, only names that the copy's catalogs have had are shown."""

    def __init__(self) -> None:
        self.names = {"new", "old", "*", "C"}
        self._hidden: set[str] = set()

    def learn_names(self, db: Database) -> None:
        self.names.update(db.column(_NAMES))

    def hide(self, values: Iterable[bytes]) -> None:
        self._hidden.update(each.decode(errors="replace") for each in values if len(each) > 3)

    def error(self, error: psycopg.Error) -> str:
        code, message = error.sqlstate or "", error.diag.message_primary or ""
        if not code.startswith(_ABOUT_NAMES) or error.diag.source_function == "exec_stmt_raise":
            condition = re.sub(r"(?<=.)(?=[A-Z])", " ", type(error).__name__).lower()
            return f"{condition} (SQLSTATE {code}; the message is hidden, since it can quote data)"
        message = _QUOTED.sub(lambda found: found[0] if self._knows(found[1]) else '"..."', message)
        return f"{self.scrub(message)} (SQLSTATE {code})"

    def function(self, error: psycopg.Error) -> str:
        """The innermost of the user's functions that the error arose in, if any."""
        for found in _IN_FUNCTION.finditer(error.diag.context or ""):
            name = found[1] or found[3] or ""
            bare = found[3] or "".join(token.name for token in syntax.tokens(name)[-1:])
            if bare in self.names and bare != "trial_run":
                return f"function {name}" + (f", line {found[2]}" if found[2] else "")
        return ""

    def scrub(self, text: str) -> str:
        for value in self._hidden - self.names:
            if value in text:
                text = re.sub(rf"(?<!\w){re.escape(value)}(?!\w)", "...", text)
        return text

    def _knows(self, quoted: str) -> bool:
        return quoted in self.names or self.names.issuperset(quoted.split("."))
