"""The empty database that holds the copy, with stand-ins for production's roles.

This is what keeps the copy from reaching out. A superuser makes the database and a few harmless
extensions, and is gone before any of the user's SQL arrives. No role in the copy is a superuser, so
PostgreSQL itself refuses programs, files, foreign servers and untrusted languages.
"""

import logging
import secrets
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field

import psycopg
from psycopg.conninfo import make_conninfo

from aegis_migrate.database import catalog, extension
from aegis_migrate.database.connection import Database, Unreachable
from aegis_migrate.database.plain import TEXT_SETTINGS
from aegis_migrate.database.quoting import ident, literal
from aegis_migrate.errors import AegisMigrateError, UsageError
from aegis_migrate.keys import root
from aegis_migrate.sandbox.server import Server
from aegis_migrate.trial import production
from aegis_migrate.trial.report import Report

log = logging.getLogger(__name__)

_HARMLESS_EXTENSIONS = """autoinc bloom btree_gin btree_gist citext cube dict_int earthdistance
    fuzzystrmatch hstore insert_username intarray isn lo ltree moddatetime pg_trgm pgcrypto postgis
    refint seg tablefunc tsm_system_rows tsm_system_time unaccent uuid-ossp vector"""
_NOT_NEEDED = {"plpgsql", "pg_aegis", "pg_stat_statements"}
_HARMLESS_ROLES = {"pg_read_all_data", "pg_write_all_data"}
# The PG* variables describe production, and would not suit a server of our own.
_NOT_FROM_THE_ENVIRONMENT = {
    "sslmode": "disable",
    "sslrootcert": "",
    "gssencmode": "disable",
    "channel_binding": "disable",
    "target_session_attrs": "any",
    "options": "",
}
# An error can quote a row, and a nested statement a secret, so the server must record neither.
_SETTINGS = {
    "log_min_messages": "panic",
    "log_min_error_statement": "panic",
    "log_statement": "none",
    "log_min_duration_statement": "-1",
    "log_min_duration_sample": "-1",
    "log_transaction_sample_rate": "0",
    "auto_explain.log_min_duration": "-1",
    "pgaudit.log": "none",
    "pg_stat_statements.track": "none",
    "synchronous_commit": "off",
    "jit": "off",
}


@dataclass(frozen=True)
class Scratch:
    dsn: str = field(repr=False)
    root_key: bytes = field(repr=False)
    owner: str  # logs in, is a member of every other role, and stands in for each superuser
    stand_ins: Mapping[str, str]  # by the name in production


@contextmanager
def database(source: Database, dsn: str, needs_aegis: bool, report: Report) -> Iterator[Scratch]:
    """On the server at `dsn`, or else on one of our own. Either way it is gone afterwards."""
    name = f"aegis_trial_{secrets.token_hex(4)}"
    if not dsn:
        with Server(production.major_version(source), {"fsync": "off"}) as server:
            own = make_conninfo(server.dsn(), hostaddr=server.host, **_NOT_FROM_THE_ENVIRONMENT)
            yield _create(source, own, name, needs_aegis, report, keeps_names=True)
        return
    _check(source, dsn, needs_aegis)
    try:
        yield _create(source, dsn, name, needs_aegis, report, keeps_names=False)
    finally:
        _remove(dsn, name)


def _check(source: Database, dsn: str, needs_aegis: bool) -> None:
    wanted, started = production.major_version(source), "SELECT pg_postmaster_start_time()"
    instead = "Or leave --scratch-dsn out, and `trial` starts a server of its own."
    with Database(dsn) as db:
        try:
            found = production.major_version(db)
        except Unreachable as error:
            raise Unreachable(error.cause, f"Check --scratch-dsn. {instead}") from None
        if found != wanted:
            cause = f"The scratch server is PostgreSQL {found}, and production is {wanted}."
            raise UsageError(cause, f"Name a server of the same major version. {instead}")
        if db.value("SELECT current_setting('is_superuser')") != "on":
            cause = "The role in --scratch-dsn is not a superuser, so it can't set up the copy."
            raise UsageError(cause, f"Connect as one. {instead}")
        if needs_aegis and not catalog.is_extension_available(db):
            remedy = f"Run `aegis-migrate extension install` there. {instead}"
            raise UsageError("The scratch server has no pg_aegis.", remedy)
        if db.value(started) == source.value(started):
            log.warning("--scratch-dsn is production's own server, so the copy is made there.")


def _create(
    source: Database, dsn: str, name: str, needs_aegis: bool, report: Report, keeps_names: bool
) -> Scratch:
    password, root_key = secrets.token_hex(16), root.generate()
    with Database(dsn) as admin:
        verifier = admin.connection.pgconn.encrypt_password(password.encode(), name.encode())
        admin.execute(f"CREATE ROLE {name} LOGIN BYPASSRLS PASSWORD {literal(verifier.decode())}")
        admin.execute(f"GRANT SET ON PARAMETER session_replication_role TO {name}")
        stand_ins = _create_roles(source, admin, name, keeps_names)
        admin.execute(
            f"CREATE DATABASE {name} OWNER {name} TEMPLATE template0 TABLESPACE pg_default"
            f" ENCODING {literal(source.encoding)} LOCALE 'C' LOCALE_PROVIDER libc"
            " ALLOW_CONNECTIONS false"
        )
        admin.execute(f"REVOKE CONNECT ON DATABASE {name} FROM PUBLIC")
        admin.execute(f"ALTER DATABASE {name} ALLOW_CONNECTIONS true")
        for setting, value in (_SETTINGS | TEXT_SETTINGS).items():
            admin.execute(f"ALTER DATABASE {name} SET {setting} = {literal(value)}")
    with Database(make_conninfo(dsn, dbname=name)) as admin:
        # A function of the user's that ends sessions would end the trial's.
        admin.execute("REVOKE EXECUTE ON FUNCTION pg_terminate_backend FROM PUBLIC")
        _create_extensions(source, admin, name, report)
        if needs_aegis:
            _create_extension(admin, "pg_aegis", extension.home(source), name)
            _install_root_key(admin, name, root_key)
    login = make_conninfo(dsn, dbname=name, user=name, password=password, options="")
    try:
        with Database(login) as db:
            db.execute("SELECT")
    except Unreachable as error:
        remedy = "The scratch server's pg_hba.conf must admit a new role and database by password."
        raise Unreachable(error.cause, remedy) from None
    return Scratch(login, root_key, name, stand_ins)


def _create_roles(
    source: Database, admin: Database, owner: str, keeps_names: bool
) -> dict[str, str]:
    """A scratch server's own roles are never used, whatever their names."""
    roles, stand_ins = production.roles(source), {}
    taken = set(admin.column("SELECT rolname::text FROM pg_roles"))
    for number, role in enumerate(roles):
        name = role.name if keeps_names and role.name not in taken else f"{owner}_{number}"
        stand_ins[role.name] = owner if role.is_superuser else name
        if not role.is_superuser:
            traits = "NOINHERIT " * (not role.inherits) + "BYPASSRLS" * role.bypasses_rls
            admin.execute(f"CREATE ROLE {ident(name)} NOLOGIN {traits} ROLE {owner}")
    for role in roles:
        for group in () if role.is_superuser else role.member_of:
            granted = group if group in _HARMLESS_ROLES else stand_ins.get(group, owner)
            if granted != owner:
                admin.execute(f"GRANT {ident(granted)} TO {ident(stand_ins[role.name])}")
    return stand_ins


def _create_extensions(source: Database, admin: Database, owner: str, report: Report) -> None:
    available = set(admin.column("SELECT name::text FROM pg_available_extensions"))
    for name, schema in source.rows(
        """SELECT extname::text, nspname::text FROM pg_extension e
        JOIN pg_namespace n ON n.oid = extnamespace ORDER BY e.oid"""
    ):
        if name in _NOT_NEEDED:
            continue
        if name not in _HARMLESS_EXTENSIONS.split():
            report.not_load(f"extension {name}", "it might reach outside the copy")
        elif name not in available:
            report.not_load(f"extension {name}", "the copy's server does not have it")
        else:
            _create_extension(admin, name, schema, owner)


def _create_extension(admin: Database, name: str, schema: str, owner: str) -> None:
    if not admin.value("SELECT true FROM pg_namespace WHERE nspname = $1", schema):
        admin.execute(f"CREATE SCHEMA {ident(schema)} AUTHORIZATION {owner}")
    admin.execute(f"CREATE EXTENSION {ident(name)} SCHEMA {ident(schema)}")


def _install_root_key(admin: Database, name: str, key: bytes) -> None:
    """The key goes by COPY into the database's own folder, which DROP DATABASE removes."""
    oid = admin.value("SELECT oid FROM pg_database WHERE datname = current_database()")
    folder, path = admin.value("SHOW data_directory"), f"base/{oid}/trial_root_key"
    admin.execute("CREATE TEMP TABLE root_key (digits text)")
    with admin.connection.cursor().copy("COPY root_key FROM STDIN") as copy:
        copy.write_row((key.hex(),))
    admin.execute(f"COPY root_key TO {literal(f'{folder}/{path}')}")
    admin.execute(f"ALTER DATABASE {name} SET pg_aegis.key_file = ''")
    admin.execute(f"ALTER DATABASE {name} SET pg_aegis.key_command = 'cat {path}'")


def _remove(dsn: str, name: str) -> None:
    try:
        with Database(dsn) as admin:
            admin.execute(f"DROP DATABASE IF EXISTS {name} WITH (FORCE)")
            ours = "SELECT rolname::text FROM pg_roles WHERE starts_with(rolname, $1)"
            if roles := ", ".join(admin.column(ours, name)):
                admin.execute(f"REVOKE ALL ON PARAMETER session_replication_role FROM {name}")
                admin.execute(f"DROP ROLE {roles}")
    except KeyboardInterrupt:  # an impatient second Ctrl-C must not leave personal data behind
        _remove(dsn, name)
        raise
    except (psycopg.Error, AegisMigrateError):  # it must not hide the first failure
        log.warning(
            "The copy may still be on the scratch server. Run there: DROP DATABASE %s WITH "
            "(FORCE); Then drop the roles whose names start like that.",
            name,
        )
