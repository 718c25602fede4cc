"""The SQL that the application should use, and whether its roles can find what that names."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from aegis_migrate.checks.finding import Finding, grant, run
from aegis_migrate.database import catalog, extension, plain
from aegis_migrate.database.connection import Database
from aegis_migrate.database.quoting import literal
from aegis_migrate.playbook.model import Column
from aegis_migrate.schema.names import folded
from aegis_migrate.schema.target import Target

# Settings apply to the role that logs in, so for a group we check its members. They are in the
# encoding of the database that set them, so they are fetched as bytes.
_LOGINS = """
    SELECT r.rolname::text, quote_ident(r.rolname), (
        SELECT substr(textsend(item), length('search_path=') + 1)
        FROM pg_db_role_setting s, unnest(s.setconfig) item
        WHERE s.setrole IN (r.oid, 0) AND starts_with(item, 'search_path=') AND s.setdatabase IN (
            0, (SELECT oid FROM pg_database WHERE datname = current_database()))
        ORDER BY s.setrole = 0, s.setdatabase = 0 LIMIT 1),
        ARRAY(SELECT nspname::text FROM pg_namespace n
              WHERE nspname = ANY ($2) AND has_schema_privilege(r.oid, n.oid, 'USAGE'))
    FROM pg_roles g, LATERAL (
        SELECT coalesce(array_agg(m.oid), ARRAY[g.oid]) AS oids FROM pg_roles m
        WHERE m.rolcanlogin
          AND (m.oid = g.oid OR NOT m.rolsuper AND pg_has_role(m.oid, g.oid, 'USAGE'))) members,
        pg_roles r
    WHERE g.rolname::text = $1 AND r.oid = ANY (members.oids) ORDER BY 1"""
# Our own role's setting hides the server's, which only a privileged role can read from its files.
_SERVER_PATH = """SELECT CASE WHEN source IN ('configuration file', 'command line') THEN reset_val
    ELSE boot_val END, has_function_privilege('pg_show_all_file_settings()', 'EXECUTE')
    AND has_table_privilege('pg_catalog.pg_file_settings', 'SELECT') AND source <> 'command line'
    FROM pg_settings WHERE name = 'search_path'"""
_FILE_PATH = "SELECT setting FROM pg_file_settings WHERE name = 'search_path' AND applied"


@dataclass(frozen=True)
class _Login:
    sql: str
    path: tuple[str, ...]  # as it is set, with $user
    searched: frozenset[str]
    usable: frozenset[str]  # of the schemas that matter here


@dataclass(frozen=True)
class Usage:
    """For a query that gives the table the alias p."""

    read: str
    write: str


def usage(db: Database, columns: Mapping[Target, Column]) -> dict[Target, Usage]:
    """A name is schema-qualified unless it is on the search_path of all the column's roles."""
    home, logins = extension.home(db), _logins(db, columns)
    names = [home, *(n for t in columns for n in (t.table.schema, t.reader or "", t.new_column))]
    query = "SELECT name, quote_ident(name) FROM unnest($1::text[]) name"
    typed = {row[0]: row[1] for row in db.rows(query, names)}
    found = {}
    for target, users in logins.items():
        schema, reader = target.table.schema, typed[target.reader or ""]
        prefix = "" if all(home in each.searched for each in users) else f"{typed[home]}."
        twin, key = "" if target.legacy.is_text else "_bytea", literal(target.key)
        new = typed[target.new_column]
        if not target.reader:
            read = f"{prefix}aegis_decrypt{twin}(p.{new}, {key})"
        elif all(schema in each.searched for each in users):
            read = f"p.{reader}"
        else:
            read = f"{typed[schema]}.{reader}(p.*)"
        value = "$1"
        if target.has_spellings:
            value = f"{prefix}aegis_text($1::{plain.for_cast(target.value_type)})"
            if not target.reader:
                read = f"{prefix}aegis_value({read}, NULL::{target.column_type})"
        found[target] = Usage(read, f"{new} = {prefix}aegis_encrypt{twin}({value}, {key})")
    return found


def findings(db: Database, columns: Mapping[Target, Column]) -> Iterator[Finding]:
    home = extension.home(db)
    examples: dict[tuple[_Login, str], Target] = {}
    for target, users in _logins(db, columns).items():
        for login in users:
            # An application chooses a tenant's schema for itself, as it must to find the table.
            needs_own = target.reader and not target.schemas
            for schema in (target.table.schema, home) if needs_own else (home,):
                examples.setdefault((login, schema), target)
    for (login, schema), target in examples.items():
        if schema not in login.usable:
            yield _no_usage(db, login, schema)
        if schema not in login.searched:
            # One statement must add all that the role lacks, since each replaces the setting.
            lacking = [s for each, s in examples if each == login and s not in login.searched]
            yield _off_path(db, login, schema, target if schema != home else None, lacking)


def _no_usage(db: Database, login: _Login, schema: str) -> Finding:
    name = catalog.quote_ident(db, schema)
    return Finding.of(
        "reader-path",
        login.sql,
        f"{login.sql} may not use the schema {name}, so it could not read or write the new way.",
        grant(
            f"GRANT USAGE ON SCHEMA {name} TO {login.sql};",
            text="Before the application's deploy, have a superuser run:",
        ),
    )


def _off_path(
    db: Database, login: _Login, schema: str, target: Target | None, lacking: list[str]
) -> Finding:
    name = catalog.quote_ident(db, schema)
    what, instead = "pg_aegis's functions or a reader there", f"{name}.aegis_encrypt(...)"
    if target:
        reader = catalog.quote_ident(db, target.reader)
        what, instead = f"p.{reader}", f"{name}.{reader}(p.*)"
    query = "SELECT string_agg(quote_ident(name), ', ') FROM unnest($1::text[]) name"
    path = db.value(query, [*login.path, *lacking])
    database = db.value("SELECT quote_ident(current_database())")
    return Finding.of(
        "reader-path",
        login.sql,
        f"The schema {name} is not on the search_path of {login.sql}, which would not find {what}.",
        run(
            f"Name the schema, as in {instead}; our Django and SQLAlchemy types do. Or, for its "
            "new connections, run:",
            f"ALTER ROLE {login.sql} IN DATABASE {database} SET search_path = {path};",
        ),
    )


def _logins(db: Database, columns: Mapping[Target, Column]) -> dict[Target, list[_Login]]:
    default, may_read_files = db.rows(_SERVER_PATH)[0]
    default = (db.value(_FILE_PATH) if may_read_files else None) or default
    ours = (db.value("SELECT current_user"),)
    roles = {target: column.roles or ours for target, column in columns.items()}
    schemas = [extension.home(db), *{target.table.schema for target in columns}]
    by_role = {
        role: [
            _login(name, sql, default if path is None else catalog.decode_text(path), usable)
            for name, sql, path, usable in db.rows(_LOGINS, role, schemas)
        ]
        for role in {role for listed in roles.values() for role in listed}
    }
    return {
        target: [login for role in listed for login in by_role[role]]
        for target, listed in roles.items()
    }


def _login(name: str, sql: str, setting: str, usable: list[str]) -> _Login:
    listed = re.findall(r'"(?:[^"]|"")*"|[^,\s]+', setting)
    path = tuple(folded(each) for each in listed if each != '""')
    searched = {"pg_catalog", *(name if each == "$user" else each for each in path)}
    return _Login(sql, path, frozenset(searched), frozenset(usable))
