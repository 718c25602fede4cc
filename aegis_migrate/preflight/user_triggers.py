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
_EACH_ROW, _BEFORE_EACH_ROW, _ON_UPDATE, _ON_INSERT_OR_UPDATE = 1, 3, 16, 20  # bits of tgtype


def against_workers(db: Database, target: Target) -> Iterator[Finding]:
    yield from row_security(db, target.table)
    silenced = catalog.may_silence_triggers(db)
    # Workers update partitions directly, so a parent's rules and statement triggers never fire.
    # A trigger that a partition inherits is named by its parent, unless it is set differently.
    firing = db.rows(
        f"""SELECT 'trigger', t.tgname, t.tgenabled::text, c.oid::regclass::text
        FROM pg_trigger t JOIN pg_class c ON c.oid = t.tgrelid
        LEFT JOIN pg_trigger parent ON parent.oid = t.tgparentid
        WHERE {_THEIRS} AND t.tgtype & {_ON_UPDATE} <> 0
          AND (c.relkind = 'r' OR t.tgtype & {_EACH_ROW} <> 0)
          AND t.tgenabled IS DISTINCT FROM parent.tgenabled
          AND (t.tgattr = '' OR EXISTS (
            SELECT FROM pg_attribute a
            WHERE a.attrelid = t.tgrelid AND a.attnum = ANY (t.tgattr) AND a.attname = $2))
        UNION SELECT 'rule', rulename, ev_enabled::text, c.oid::regclass::text
        FROM pg_rewrite JOIN pg_class c ON c.oid = ev_class
        WHERE ev_class IN {TREE} AND ev_type = '2' AND c.relkind = 'r' ORDER BY 1, 2, 4""",
        target.table.sql,
        target.new_column,
    )
    for kind, name, enabled, table in firing:
        if enabled == "A" or (enabled == "R" and silenced):
            yield risk(
                "user-triggers",
                f"The {kind} {shown(name)} on {table} is marked "
                f"{'ALWAYS' if enabled == 'A' else 'REPLICA'}, so the back-fill would fire it.",
                f"For the time of the back-fill, run: ALTER TABLE {table} "
                f"{'ENABLE' if enabled == 'A' else 'DISABLE'} {kind.upper()} "
                f"{catalog.typed_name(db, name)};",
            )
        if enabled in ("O", "A") and not silenced:
            grant = f"GRANT SET ON PARAMETER session_replication_role TO {catalog.typed_name(db)};"
            yield risk(
                "user-triggers",
                f"The back-fill would fire the {kind} {shown(name)} on {table} for every row.",
                f"Have a superuser run: {grant}",
                grants=(grant,),
            )


def row_security(db: Database, table: Relation) -> Iterator[Finding]:
    if db.value(f"SELECT bool_or(row_security_active(oid)) FROM {TREE} tree (oid)", table.sql):
        role = catalog.typed_name(db)
        grant = f"ALTER ROLE {role} BYPASSRLS;"
        yield blocker(
            "row-security",
            f"Row security on {table} would hide rows from {role}.",
            f"Have a superuser run: {grant}",
            grants=(grant,),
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
        f"""SELECT DISTINCT t.tgname, p.oid::regproc::text, {catalog.prose_sql("p.prosrc")}
        FROM pg_trigger t JOIN pg_proc p ON p.oid = t.tgfoid WHERE {_THEIRS}""",
        table.sql,
    ):
        if uses_column.search(re.sub(r"(?s)--[^\n]*|/\*.*?\*/", "", catalog.prose(source))):
            yield blocker(
                "dependent",
                f"The trigger {shown(name)} runs {function}(), which names {target}: after the "
                "drop it would fail every write.",
                "Before the drop, rewrite the function or remove the trigger.",
                phase=5,
            )
