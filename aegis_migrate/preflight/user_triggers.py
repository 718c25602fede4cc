"""The user's triggers, rules and row security, which the workers must neither fire nor obey."""

import re
from collections.abc import Iterator

from aegis_migrate.database import catalog
from aegis_migrate.database.catalog import TREE
from aegis_migrate.database.connection import Database
from aegis_migrate.database.quoting import Relation, ident, shown
from aegis_migrate.database.target import TRIGGER_PREFIX, Target
from aegis_migrate.preflight.finding import Finding, blocker, risk

_THEIRS = f"t.tgrelid IN {TREE} AND NOT t.tgisinternal AND t.tgname NOT LIKE '{TRIGGER_PREFIX}%'"
_ON_UPDATE, _BEFORE_EACH_ROW, _ON_INSERT_OR_UPDATE = 16, 3, 20  # bits of tgtype


def against_workers(db: Database, target: Target) -> Iterator[Finding]:
    table = target.table
    yield from row_security(db, table)
    silenced = catalog.may_silence_triggers(db)
    firing = db.rows(
        f"""SELECT 'trigger', t.tgname, t.tgenabled::text FROM pg_trigger t
        WHERE {_THEIRS} AND t.tgtype & {_ON_UPDATE} <> 0 AND (t.tgattr = '' OR EXISTS (
            SELECT FROM pg_attribute a
            WHERE a.attrelid = t.tgrelid AND a.attnum = ANY (t.tgattr) AND a.attname = $2))
        UNION SELECT 'rule', rulename, ev_enabled::text FROM pg_rewrite
        WHERE ev_class IN {TREE} AND ev_type = '2' ORDER BY 1, 2""",
        table.sql,
        target.new_column,
    )
    for kind, name, enabled in firing:
        if enabled == "A" or (enabled == "R" and silenced):
            yield risk(
                "user-triggers",
                f"The {kind} {shown(name)} on {table} is marked "
                f"{'ALWAYS' if enabled == 'A' else 'REPLICA'}, so the back-fill would fire it.",
                f"For the time of the back-fill, run: ALTER TABLE {table} "
                f"{'ENABLE' if enabled == 'A' else 'DISABLE'} {kind.upper()} {shown(name)};",
            )
        elif enabled == "O" and not silenced:
            role = shown(db.value("SELECT current_user"))
            yield risk(
                "user-triggers",
                f"The back-fill would fire the {kind} {shown(name)} on {table} for every row.",
                f"Have a superuser run: GRANT SET ON PARAMETER session_replication_role TO {role};",
            )


def row_security(db: Database, table: Relation) -> Iterator[Finding]:
    if db.value(f"SELECT bool_or(row_security_active(oid)) FROM {TREE} tree (oid)", table.sql):
        role = shown(db.value("SELECT current_user"))
        yield blocker(
            "row-security",
            f"Row security on {table} would hide rows from {role}.",
            f"Have a superuser run: ALTER ROLE {role} BYPASSRLS;",
        )


def against_ours(db: Database, target: Target) -> Iterator[Finding]:
    table = target.table
    for name in db.column(
        f"""SELECT DISTINCT t.tgname FROM pg_trigger t WHERE {_THEIRS} AND t.tgname > $2::name
        AND t.tgtype & {_BEFORE_EACH_ROW} = {_BEFORE_EACH_ROW}
        AND t.tgtype & {_ON_INSERT_OR_UPDATE} <> 0""",
        table.sql,
        TRIGGER_PREFIX,
    ):
        yield blocker(
            "trigger-order",
            f"The trigger {shown(name)} on {table} fires after ours, which would miss its changes.",
            f"Triggers fire by name: ALTER TRIGGER {shown(name)} ON {table} RENAME TO a name that "
            "starts with a letter from a to z.",
        )
    names = "|".join(map(re.escape, (target.column, ident(target.column))))
    uses_column = re.compile(rf"\b(new|old)\s*\.\s*({names})(?![\w$])", re.IGNORECASE)
    for name, function, source in db.rows(
        f"""SELECT DISTINCT t.tgname, p.oid::regproc::text, p.prosrc
        FROM pg_trigger t JOIN pg_proc p ON p.oid = t.tgfoid WHERE {_THEIRS}""",
        table.sql,
    ):
        if uses_column.search(re.sub(r"--[^\n]*", "", source)):
            yield blocker(
                "dependent",
                f"The trigger {shown(name)} runs {function}(), which names {target}: after the "
                "drop it would fail every write.",
                "Before the drop, rewrite the function or remove the trigger.",
                phase=5,
            )
