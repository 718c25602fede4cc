"""What a trial reads from production, apart from rows. Nothing here writes."""

import os
import shutil
import subprocess
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from psycopg.conninfo import conninfo_to_dict, make_conninfo

from aegis_migrate.checks.usersql import statements
from aegis_migrate.checks.usersql.tables import Tables
from aegis_migrate.database import catalog
from aegis_migrate.database.connection import Database
from aegis_migrate.database.quoting import Relation
from aegis_migrate.errors import AegisMigrateError, GateError
from aegis_migrate.sandbox.install import install_postgres
from aegis_migrate.trial import script
from aegis_migrate.trial.report import Report

# For a query that joins pg_namespace as n.
USERS_SCHEMA = """n.nspname !~ '^pg_'
    AND n.nspname NOT IN ('information_schema', 'aegis', 'aegis_migrate')"""
_LOGINS_PER_ROLE = 2
_UNREADABLE = f"""SELECT n.nspname, c.relname, format('%I.%I', n.nspname, c.relname)
    FROM pg_class c JOIN pg_namespace n ON n.oid = c.relnamespace
    WHERE c.relkind IN ('r', 'p') AND {USERS_SCHEMA}
      AND NOT (has_schema_privilege(n.oid, 'USAGE') AND has_table_privilege(c.oid, 'SELECT'))"""
# A role's settings are shared by all databases, and are in the encoding of the one that set them.
_SETTINGS = """SELECT coalesce(r.rolname::text, ''), textsend(item)
    FROM pg_db_role_setting s LEFT JOIN pg_roles r ON r.oid = s.setrole, unnest(s.setconfig) item
    WHERE s.setdatabase IN (0, (SELECT oid FROM pg_database WHERE datname = current_database()))
    ORDER BY s.setdatabase <> 0"""
_SERVER_PATH = """SELECT CASE WHEN source IN ('configuration file', 'command line') THEN reset_val
    ELSE boot_val END FROM pg_settings WHERE name = 'search_path'"""
_LOGINS = f"""SELECT m.rolname::text FROM pg_roles g, pg_roles m
    WHERE g.rolname::text = $1 AND m.rolcanlogin
      AND (m.oid = g.oid OR NOT m.rolsuper AND pg_has_role(m.oid, g.oid, 'USAGE'))
    ORDER BY m.oid <> g.oid, 1 LIMIT {_LOGINS_PER_ROLE}"""


@dataclass(frozen=True)
class Role:
    name: str
    is_superuser: bool
    inherits: bool
    bypasses_rls: bool
    member_of: list[str]


def roles(db: Database) -> list[Role]:
    found = db.rows(
        """SELECT rolname::text, rolsuper, rolinherit, rolbypassrls,
            ARRAY(SELECT DISTINCT pg_get_userbyid(roleid)::text FROM pg_auth_members
                  WHERE member = r.oid)
        FROM pg_roles r WHERE rolname !~ '^pg_' ORDER BY 1"""
    )
    return [Role(*row) for row in found]


def logins(db: Database, role: str) -> list[str]:
    """Settings apply to the role that logs in, so a group is tried as some of its members."""
    return db.column(_LOGINS, role) or [role]


@dataclass(frozen=True)
class Settings:
    """The search_path and the custom settings, such as app.key, that each role starts with."""

    by_role: Mapping[str, Mapping[str, str]] = field(repr=False)  # "" is every role

    @classmethod
    def read(cls, db: Database) -> "Settings":
        by_role = {"": {"search_path": db.value(_SERVER_PATH)}}
        built_in = set(db.column("SELECT name FROM pg_settings")) - {"search_path"}
        for role, item in db.rows(_SETTINGS):
            name, _, value = catalog.decode_text(item).partition("=")
            is_ours = name.startswith(("pg_", "aegis_migrate."))
            if name == "search_path" or ("." in name and name not in built_in and not is_ours):
                by_role.setdefault(role, {})[name] = value
        return cls(by_role)

    def of(self, role: str) -> dict[str, str]:
        return {**self.by_role[""], **self.by_role.get(role, {})}


def schema(db: Database, report: Report) -> list[script.Statement]:
    if db.value("SELECT pg_backend_pid()") != db.connection.info.backend_pid:
        raise GateError(
            "This connection goes through a pooler, where pg_dump would leave its settings behind.",
            "Give `trial` a --dsn that connects to PostgreSQL directly. A standby will do.",
        )
    options = ["--schema-only", "--encoding=UTF8", "--lock-wait-timeout=5000", "--no-password"]
    options += ["--no-comments", "--no-tablespaces", "--no-security-labels", "--no-publications"]
    options += ["--no-subscriptions", "--exclude-schema=aegis", "--exclude-schema=aegis_migrate"]
    for *name, pattern in db.rows(_UNREADABLE):
        options.append(f"--exclude-table={pattern}")
        report.not_load(f"table {Relation(*name)}", "this role may not read it")
    params = conninfo_to_dict(db.dsn)
    params.pop("sslpassword", None)
    password = str(params.pop("password", ""))
    result = subprocess.run(
        [_pg_dump(db), *options, f"--dbname={make_conninfo('', **params)}"],
        env=os.environ | ({"PGPASSWORD": password} if password else {}),
        stdin=subprocess.DEVNULL,
        capture_output=True,
    )
    if result.returncode:
        cause = result.stderr.decode(errors="replace").strip().split("\n")[0]
        raise AegisMigrateError(
            f"Can't read the schema. {cause}", "Run `trial` again once `pg_dump -s` works."
        )
    return list(script.split(catalog.decode_text(result.stdout)))


def major_version(db: Database) -> int:
    return db.connection.info.server_version // 10000


def _pg_dump(db: Database) -> str | Path:
    """The one on the PATH if it is of production's version, so that nothing need be downloaded."""
    if found := shutil.which("pg_dump"):
        said = subprocess.run([found, "--version"], capture_output=True, text=True).stdout
        if f"(PostgreSQL) {major_version(db)}." in said:
            return found
    return install_postgres(major_version(db)).bin("pg_dump")


def recent_statements(
    db: Database, tables: Collection[Relation], report: Report
) -> list[statements.Statement]:
    seen = statements.application_statements(db, Tables(db, tables))
    for spot in seen.blind_spots:
        report.not_exercise("some or all of the application's statements", spot.cause)
    return seen.statements
