"""Whether a table and its column can be migrated at all."""

import re
from collections.abc import Iterator

from aegis_migrate.checks import plain
from aegis_migrate.checks.finding import Finding, Remedy, run
from aegis_migrate.database import catalog
from aegis_migrate.database.catalog import TREE
from aegis_migrate.database.connection import Database
from aegis_migrate.database.quoting import Relation, shown
from aegis_migrate.schema import closing, rules
from aegis_migrate.schema.modes import Mode
from aegis_migrate.schema.target import Target

_KINDS = {"v": "a view", "m": "a materialized view", "f": "a foreign table"}
_MAX_COLUMNS = 1600


def shape(db: Database, table: Relation) -> Iterator[Finding]:
    kind, root, is_typed, foreign = db.rows(
        f"""SELECT c.relkind::text,
               CASE WHEN c.relispartition THEN pg_partition_root(c.oid)::text END,
               c.reloftype <> 0,
               ARRAY(SELECT oid::regclass::text FROM pg_class WHERE oid IN {TREE} AND relkind = 'f')
        FROM pg_class c WHERE c.oid = $1::regclass""",
        table.sql,
    )[0]
    if kind in _KINDS:
        yield Finding.of(
            "not-a-table",
            table,
            f"{table} is {_KINDS[kind]}.",
            "Name the table that holds the rows.",
        )
    elif root:
        yield Finding.of(
            "partition",
            table,
            f"{table} is a partition.",
            f"Name {root}: partitions move together.",
        )
    elif foreign:
        yield Finding.of(
            "foreign-partition",
            table,
            f"{table} has the foreign partition {foreign[0]}, which our trigger can't reach.",
            "Detaching it hides its rows from queries on the table. If that is acceptable, "
            "detach it and migrate it on its own server. Otherwise make it a local partition.",
        )
    if is_typed:
        yield Finding.of(
            "typed-table",
            table,
            f"{table} is a typed table.",
            run("Run:", f"ALTER TABLE {catalog.quote_table(db, table)} NOT OF;"),
        )
    for name in db.column(
        f"""SELECT DISTINCT conname FROM pg_constraint WHERE conrelid IN {TREE}
        AND contype IN ('c', 'n') AND NOT convalidated
        AND conname !~ '^aegis_.*_(complete|format|watched|domain)$'""",
        table.sql,
    ):
        yield Finding.of(
            "not-valid-check",
            table,
            f"{table} has the NOT VALID constraint {shown(name)}. A row that breaks it can't be "
            "updated, so it becomes a reject, and the back-fill can't end.",
            "Correct such rows, or drop the constraint.",
        )


def legacy_column(db: Database, target: Target, mode: Mode) -> Iterator[Finding]:
    facts = catalog.column(db, target.table, target.legacy_column)
    if facts is None:
        return
    column = catalog.quote_ident(db, target.column)
    is_text = facts.type == "text" or facts.type.startswith("character varying")
    if target.source.is_in_the_clear:
        yield from plain.findings(db, target, facts.type, mode)
    elif facts.type != "bytea" and (not is_text or facts.type.endswith("]")):
        yield Finding.of(
            "column-type",
            target,
            f"{target} has the type {facts.type}.",
            "Only bytea, text and varchar columns can be migrated: change its type first. If it "
            'is not encrypted, set legacy.form = "plain".',
        )
    elif is_text and target.legacy.storage == "bytea":
        yield Finding.of(
            "column-type",
            target,
            f"{target} holds text, so legacy.storage can't be bytea.",
            "Use text, hex, base64 or armor.",
        )
    if facts.generated:
        yield Finding.of(
            "generated-column",
            target,
            f"{target} is a generated column, which no trigger can follow.",
            _ungenerate(db, target, column),
        )
    if target.legacy.is_raw and not target.legacy.iv_prefix_len and not target.lookup:
        yield Finding.of(
            "searchable",
            target,
            f"{target} is deterministic, so queries can search, join or be unique on its "
            "ciphertext. AEGIS is randomised, and ends that.",
            'If any do, give the column lookup = "exact", and `unique` if it is, before you begin. '
            "Otherwise stop at phase 4, where they still work.",
        )
    if target.reader and any(grant["privilege"] == "SELECT" for grant in facts.grants):
        yield Finding.of(
            "column-grants",
            target,
            f"Some roles may read {target} by a column grant. The reader needs the whole table.",
            f"They get the same grant on {shown(target.new_column)}. Those in `roles` can call "
            "aegis_decrypt on it after the back-fill.",
        )


def legacy_default(db: Database, target: Target, mode: Mode) -> Iterator[Finding]:
    """pg_aegis can serve one until the drop, given a default of ours on the new column.

    From then on the guard gives a plain column's, if it is one constant for all partitions.
    """
    defaults = catalog.defaults(db, target.table, target.legacy_column)
    own = rules.of_column(db, target.table, target.legacy_column) if defaults else None
    carried = own.default if own and target.has_rules and _is_constant(own.default or "") else None
    for table in list(defaults)[:1]:
        has_new = catalog.column(db, target.table, target.new_column) is not None
        is_served = mode.uses_extension and (
            not has_new or table in catalog.defaults(db, target.table, target.new_column)
        )
        if is_served and carried:
            first, *others = defaults.items()
            if (table := next((name for name, sql in others if sql != first[1]), "")) == "":
                return
        harm = "the drop would lose" if is_served else "would replace a NULL in the new column"
        yield Finding.of(
            "column-default",
            target,
            f"{target} has a DEFAULT, which {harm}.",
            run(
                "Have the application give the value, then run:",
                f"ALTER TABLE {table} ALTER {shown(target.legacy_column)} DROP DEFAULT;",
            ),
            phase=5 if is_served else 1,
        )


def _is_constant(expression: str) -> bool:
    """Whether PostgreSQL prints it with nothing but literals, casts and ARRAY."""
    bare = re.sub(r"'[^']*'", "", expression)
    bare = re.sub(r"""::("[^"]*"|[\w. ])+""", "", bare)
    return bool(expression) and not re.search(r"[^\W\d]", re.sub(r"ARRAY|true|false", "", bare))


def new_default(db: Database, target: Target) -> Iterator[Finding]:
    for table in closing.tables_with_users_default(db, target)[:1]:
        yield Finding.of(
            "column-default",
            target,
            f"{shown(target.new_column)} has a DEFAULT, which would replace a NULL in {target}.",
            run(
                "Have the application give the value, then run:",
                f"ALTER TABLE {table} ALTER {shown(target.new_column)} DROP DEFAULT;",
            ),
        )


def _ungenerate(db: Database, target: Target, column: str) -> Remedy:
    if db.value(
        "SELECT attgenerated = 'v' FROM pg_attribute"
        " WHERE attrelid = $1::regclass AND attname = $2",
        target.table.sql,
        target.legacy_column,
    ):
        return Remedy("It is virtual, and stores nothing. Take it out of the playbook.")
    sql = f"ALTER TABLE {catalog.quote_table(db, target.table)} ALTER {column} DROP EXPRESSION;"
    return run("Run:", sql, rest="and deploy an application that writes it at the same time.")


def names_are_free(db: Database, target: Target) -> Iterator[Finding]:
    columns, has_function, used = db.rows(
        f"""SELECT ARRAY(SELECT attname::text FROM pg_attribute
                        WHERE attrelid IN {TREE} AND attnum > 0 AND attname IN ($2, $3)),
               to_regprocedure($4) IS NOT NULL, relnatts
        FROM pg_class c WHERE oid = $1::regclass""",
        target.table.sql,
        target.new_column,
        target.reader,
        target.reader_signature if target.reader else None,
    )[0]
    if target.new_column in columns:
        yield Finding.of(
            "name-taken",
            target,
            f"{target.table} already has a column {shown(target.new_column)}.",
            "Choose another with new_column in the playbook.",
        )
    if target.reader and (target.reader in columns or has_function):
        yield Finding.of(
            "name-taken",
            target,
            f"{target.table} already has a column or function {shown(target.reader)}.",
            "Choose another with reader in the playbook.",
        )
    if used > _MAX_COLUMNS - 3:
        yield Finding.of(
            "too-many-columns",
            target,
            f"{target.table} has used {used} of its {_MAX_COLUMNS} columns; dropped ones count.",
            "The migration and its rollbacks need three. Copy the rows to a new table first.",
        )
