"""Fills the copy with production's schema and the sampled rows, as the copy's owner."""

from collections.abc import Iterable, Mapping, Sequence

import psycopg

from aegis_migrate.checks import dependents as dependent_checks
from aegis_migrate.checks.finding import Finding
from aegis_migrate.database import connection, extension
from aegis_migrate.database.connection import Database
from aegis_migrate.database.quoting import ident, literal
from aegis_migrate.schema import definition, dependents, guard, inheritance, rules, tracking
from aegis_migrate.schema.modes import Mode
from aegis_migrate.schema.sealed import TRIGGER_PREFIX
from aegis_migrate.schema.target import Target
from aegis_migrate.trial.private_sql import PrivateSql, Wording
from aegis_migrate.trial.report import Report
from aegis_migrate.trial.rows import Sample
from aegis_migrate.trial.script import Statement

NO_TRIGGERS = {"session_replication_role": "replica"}
_LOADING = {"search_path": "pg_catalog", "check_function_bodies": "off"}
_NOT_TO_LOAD = (["set"], ["select"], ["create", "extension"])
_OUTWARD = {"server", "foreign", "mapping", "language", "event"}


def load_schema(
    sql: PrivateSql, dump: Sequence[Statement], stand_ins: Mapping[str, str]
) -> list[tuple[Statement, psycopg.Error]]:
    """Gives the definitions that did not load.

    Only a superuser can give an object to a role that may not create in its schema, so everyone
    may create there until the objects have their owners.
    """
    failed, lent = [], ["public"]
    sql.db.execute("GRANT CREATE ON SCHEMA public TO PUBLIC")
    grants = [each for each in dump if each.words[0] in ("grant", "revoke") or _is_default(each)]
    granted = set(grants)
    for statement in (each for each in dump if each not in granted):
        words = statement.words
        if any(words[: len(start)] == start for start in _NOT_TO_LOAD) or _is_ours(statement):
            continue
        error = sql.attempt(statement.with_roles(stand_ins), **_LOADING)
        if words[:2] == ["create", "schema"]:
            lent.append(statement.sql.split(maxsplit=2)[2])
            sql.attempt(f"GRANT CREATE ON SCHEMA {lent[-1]} TO PUBLIC")
        elif error and (words[0] == "create" or "add" in words):
            failed.append((statement, error))
    sql.run(f"REVOKE CREATE ON SCHEMA {', '.join(lent)} FROM PUBLIC")
    for statement in grants:  # one that fails is for an object that is not there
        sql.attempt(statement.with_roles(stand_ins), **_LOADING)
    return failed


def why_not_loaded(statement: Statement, error: psycopg.Error, wording: Wording) -> str:
    is_refused = isinstance(error, psycopg.errors.InsufficientPrivilege)
    if is_refused or not _OUTWARD.isdisjoint(statement.words[1:3]):
        return "it needs a superuser, or might reach outside the copy"
    return wording.error(error)


def _is_default(statement: Statement) -> bool:
    return statement.words[:2] == ["alter", "default"]


def _is_ours(statement: Statement) -> bool:
    is_check = statement.words[0] == "alter" and inheritance.REQUIRE_TRIGGER in statement.sql
    return is_check or statement.sql.startswith(f'CREATE TRIGGER "{TRIGGER_PREFIX}')


def copy_guards(source: Database, sql: PrivateSql, targets: Iterable[Target]) -> None:
    """The dump has neither our schemas nor our triggers."""
    schema = extension.home(sql.db)
    for target in targets:
        if tracking.has_column(source, target) and not guard.table_without(source, target):
            for statement in definition.guarding(target, rules.stored(source, target), schema):
                sql.attempt(statement)  # its table may not have loaded, which is reported


def undo_migration(sql: PrivateSql, targets: Iterable[Target], report: Report) -> None:
    """The copy of a migration under way starts in phase 0 all the same."""
    for target in targets:
        lost = dependents.of_column(sql.db, target, target.new_column)
        if target.reader:
            lost += dependents.of_function(sql.db, target.reader_signature)
            sql.run(f"DROP FUNCTION IF EXISTS {target.reader_signature} CASCADE")
        if target.reader and target.collation:
            sql.run(f"DROP DOMAIN IF EXISTS {target.reader_type} CASCADE")
        sql.run(f"ALTER TABLE {target.table.sql} DROP COLUMN {target.new_sql} CASCADE")
        for each in lost:
            report.not_load(str(each), "it uses the new column, and the copy starts in phase 0")


def load_rows(
    sql: PrivateSql, sample: Sample, wording: Wording, report: Report, reverse: bool = False
) -> None:
    """Replaces the rows. No trigger fires, and no foreign key is checked."""
    db = sql.db
    for rows in sample.rows:
        columns = f"({rows.columns})" if rows.columns else ""
        try:
            with db.transaction(undo=False, **NO_TRIGGERS):
                db.execute(f"DELETE FROM ONLY {rows.table.sql}")
                statement = f"COPY {rows.table.sql} {columns} FROM STDIN"
                with db.connection.cursor().copy(statement) as copy:
                    copy.write(b"".join(reversed(rows.lines) if reverse else rows.lines))
        except psycopg.Error as error:
            if connection.is_lost(error):
                raise
            report.not_load(f"the rows of {rows.table}", wording.error(error))
    for name, value in sample.sequences:
        sql.attempt(f"SELECT setval({literal(name)}, {value})")


def refresh_views(sql: PrivateSql, settings_sql: str) -> None:
    views = """SELECT (pg_identify_object(tableoid, oid, 0)).identity FROM pg_class
        WHERE relkind = 'm' ORDER BY oid"""
    for view in sql.db.column(views):  # one that fails is reported when it is exercised
        with sql.db.transaction():
            sql.run(settings_sql)
            sql.attempt(f"REFRESH MATERIALIZED VIEW {view}", statement_timeout="20s")


def remove_dependents(sql: PrivateSql, target: Target, mode: Mode) -> list[tuple[str, Finding]]:
    """Clears the way for `drop`, which never cascades, and gives what was in it."""
    found = list(dependent_checks.findings(sql.db, target, mode))
    in_the_way = [
        (each, finding)
        for each in dependents.of_column(sql.db, target, target.legacy_column)
        for finding in found
        if f"The {each} depends" in finding.message
    ]
    for each, _ in in_the_way:
        name, _, table = each.name.rpartition(" on ")
        column = ident(each.name.rpartition(".")[2].strip('"'))
        ways = {
            "view": [f"DROP VIEW {each.name}", f"DROP MATERIALIZED VIEW {each.name}"],
            "table constraint": [f"ALTER TABLE {table} DROP CONSTRAINT {name}"],
            "statistics object": [f"DROP STATISTICS {each.name}"],
            "generated column": [f"ALTER TABLE {target.table.sql} DROP COLUMN {column}"],
        }
        for way in ways.get(each.kind, [f"DROP {each.kind} {each.name}"]):
            sql.attempt(f"{way} CASCADE")
    return [(str(each), finding) for each, finding in in_the_way]
