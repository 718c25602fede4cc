"""The server's version, extensions and root key, and what the migrating role may do there."""

from collections.abc import Collection, Iterator, Mapping
from typing import Any

import psycopg

from aegis_migrate.checks.finding import Finding, Remedy, grant, run
from aegis_migrate.ciphers.envelope import FORMATS
from aegis_migrate.database import catalog, extension, hosting
from aegis_migrate.database.catalog import TREE
from aegis_migrate.database.connection import Database
from aegis_migrate.database.extension_build import SUPPORTED_VERSIONS
from aegis_migrate.database.quoting import Relation, shown
from aegis_migrate.keys.keyring import Keyring
from aegis_migrate.locking import advisory
from aegis_migrate.playbook.model import Column, Playbook
from aegis_migrate.schema import sources
from aegis_migrate.schema.target import Target

OLDEST_VERSION, NEWEST_VERSION = SUPPORTED_VERSIONS[0], SUPPORTED_VERSIONS[-1]
GIVE_KEY = (
    "To give the host that key, run `aegis-migrate keys export FILE`, and put the file on the "
    "host, with mode 0600 and the server's user as its owner. Then, as a superuser, one at a time "
    "and with the file's absolute path there: LOAD 'pg_aegis'; "
    "ALTER SYSTEM SET pg_aegis.key_file = 'FILE'; SELECT pg_reload_conf();"
)


def extension_access(db: Database) -> str:
    """The statement that a role needs when it can't create pg_aegis, or can't call it."""
    if schema := catalog.extension_schema(db, "pg_aegis"):
        name, role = catalog.quote_ident(db, schema), catalog.quote_ident(db)
        if not db.value("SELECT has_schema_privilege($1, 'USAGE')", schema):
            return f"GRANT USAGE ON SCHEMA {name} TO {role};"
        return f"GRANT EXECUTE ON FUNCTION {name}.aegis_status() TO {role};"
    return f"{extension.create_sql(db)};"


def basics(db: Database, playbook: Playbook) -> Iterator[Finding]:
    version = db.connection.info.server_version // 10000
    if version < OLDEST_VERSION:
        yield Finding.of(
            "server-version",
            "",
            f"This is PostgreSQL {version}.",
            f"Upgrade to {OLDEST_VERSION} or later.",
        )
    needs_pgcrypto = any(sources.kind_of(each.legacy).has_secrets for each in playbook.columns)
    if needs_pgcrypto and catalog.extension_schema(db, "pgcrypto") is None:
        yield Finding.of(
            "pgcrypto",
            "",
            "This database has no pgcrypto.",
            run(f"{hosting.allow(db, 'pgcrypto')}Run:", "CREATE EXTENSION pgcrypto;"),
        )
    deadlock_ms = db.value("SELECT setting::int FROM pg_settings WHERE name = 'deadlock_timeout'")
    if playbook.cutover.lock_timeout * 1000 >= deadlock_ms:
        yield Finding.of(
            "lock-timeout",
            "",
            "cutover.lock_timeout is not below deadlock_timeout, so PostgreSQL could fail one of "
            "the application's transactions instead of ours.",
            f"Set it below {deadlock_ms}ms.",
        )


def untested_version(db: Database) -> Iterator[Finding]:
    if (version := db.connection.info.server_version // 10000) > NEWEST_VERSION:
        yield Finding.of(
            "untested-version",
            version,
            f"This is PostgreSQL {version}. This release was never run on it, in either mode.",
            "Use a release that supports it.",
        )


def missing_root_key(status: Mapping[str, Any], wanted: Collection[str]) -> str | None:
    has = status["root_fingerprints"] or []
    missing = sorted(set(wanted) - set(has))
    if not missing:
        return None
    found = f"it has {', '.join(has)}" if has else status["problem"] or "it has none"
    return f"it lacks the root key with fingerprint {missing[0]} ({str(found).rstrip('.')})."


def how_to_get_extension(db: Database) -> str:
    instead = 'set dual_write = "application" under [cutover]'
    if service := hosting.service(db):
        return f"{service.name} does not allow it, so {instead}."
    return f"Run `aegis-migrate extension install` there. If you can't, {instead} instead."


def create_extension(db: Database) -> None:
    """Call it in a transaction. IF NOT EXISTS alone fails if another command is creating it."""
    if catalog.extension_schema(db, "pg_aegis") is None:
        db.execute(advisory.SCHEMA)
        db.execute(extension.create_sql(db))


def has_extension(db: Database, wanted: Collection[str]) -> Iterator[Finding]:
    if not catalog.is_extension_available(db):
        cause = "pg_aegis is not installed on the database host."
        yield Finding.of("extension", "", cause, how_to_get_extension(db))
        return
    try:
        # Created for a moment if need be: only then can the server say which root key it has.
        with db.transaction(undo=True):
            create_extension(db)
            status = catalog.extension_status(db)
    except psycopg.errors.InsufficientPrivilege:
        exists = catalog.extension_schema(db, "pg_aegis") is not None
        yield Finding.of(
            "extension",
            "",
            "This role may not create pg_aegis, or use its schema.",
            Remedy(
                "Have a superuser run, in this database:", (extension_access(db),), is_grant=exists
            ),
        )
        return
    except psycopg.errors.ReadOnlySqlTransaction:
        return
    if status and (problem := missing_root_key(status, wanted)):
        yield Finding.of(
            "root-key",
            "",
            f"The database host can't use the playbook's root key: {problem}",
            f"Check keys.root. {GIVE_KEY}",
        )


def can_alter(db: Database, table: Relation) -> Iterator[Finding]:
    """This role must be able to use the table's schema, and must own the table's partitions."""
    role, schema = catalog.quote_ident(db), table.schema
    if not db.value("SELECT has_schema_privilege($1, 'USAGE')", schema):
        name = catalog.quote_ident(db, schema)
        yield _privilege(db, f"use the schema {name}", f"GRANT USAGE ON SCHEMA {name} TO {role};")
        return
    for part, owner, cannot_be_joined in db.rows(
        f"""SELECT CASE c.relnamespace WHEN to_regnamespace('public') THEN c.oid::regclass::text
                   ELSE (pg_identify_object(c.tableoid, c.oid, 0)).identity END,
            quote_ident(r.rolname),
            r.rolsuper OR r.rolname = 'pg_database_owner'
            OR pg_has_role(r.oid, current_user, 'MEMBER')
        FROM pg_class c JOIN pg_roles r ON r.oid = c.relowner
        WHERE c.oid IN {TREE} AND NOT pg_has_role(r.oid, 'USAGE') ORDER BY 1""",
        table.sql,
    ):
        # A member of a superuser's role could become that superuser.
        way = (
            (f"ALTER TABLE {part} OWNER TO {role};",)
            if cannot_be_joined
            else _membership(db, owner)
        )
        yield Finding.of(
            "privilege",
            table,
            f"Only the owner of {table} can alter it.",
            grant(*way, text=f"Connect as {owner}, or have {hosting.administrator(db)} run:"),
        )


def _membership(db: Database, group: str) -> tuple[str, ...]:
    """SQL that gives this role a group's privileges. The membership must be inherited."""
    role = catalog.quote_ident(db)
    inherits, is_member = db.rows(
        """SELECT rolinherit, pg_has_role($1::regrole, 'MEMBER')
        FROM pg_roles WHERE rolname = current_user""",
        group,
    )[0]
    if db.connection.info.server_version >= 160000:
        return (f"GRANT {group} TO {role}{' WITH INHERIT TRUE' * (is_member or not inherits)};",)
    member = f"GRANT {group} TO {role};"
    return (member,) if inherits else (member, f"ALTER ROLE {role} INHERIT;")


def privileges(db: Database, targets: Collection[Target]) -> Iterator[Finding]:
    role, database = catalog.quote_ident(db), db.value("SELECT quote_ident(current_database())")
    for schema, table in (("aegis", "keys"), ("aegis_migrate", "migrations")):
        owners = db.rows(
            """SELECT quote_ident(r.rolname), pg_has_role(r.oid, 'USAGE'), r.rolsuper
            FROM pg_namespace n JOIN pg_roles r ON r.oid = n.nspowner WHERE n.nspname = $1""",
            schema,
        )
        owner, is_ours, is_superuser = owners[0] if owners else (None, False, False)
        if owner is None and not db.value(
            "SELECT has_database_privilege(current_database(), 'CREATE')"
        ):
            yield _privilege(
                db, "create our schemas", f"GRANT CREATE ON DATABASE {database} TO {role};"
            )
        elif is_superuser and not is_ours:
            yield Finding.of(
                "privilege",
                f"{schema}.{table}",
                f"This role may not change {schema}.{table}, which belongs to {owner}.",
                f"Connect as {owner}, or have it make {role} the owner of the schema {schema} and "
                "of each table, sequence and function in it.",
            )
        elif owner and not is_ours:
            yield Finding.of(
                "privilege",
                f"{schema}.{table}",
                f"This role may not change {schema}.{table}, which belongs to {owner}.",
                grant(*_membership(db, owner), text=f"Have {hosting.administrator(db)} run:"),
            )
    if not db.value("SELECT has_database_privilege(current_database(), 'TEMP')"):
        yield _privilege(
            db,
            "create the temporary tables that keep secrets out of the log",
            f"GRANT TEMP ON DATABASE {database} TO {role};",
        )
    needed = [(t.table.schema, "CREATE", "create the reader") for t in targets if t.reader]
    if schema := catalog.extension_schema(db, "pgcrypto") or "":
        needed.append((schema, "USAGE", "call pgcrypto"))
    for schema, privilege, purpose in dict.fromkeys(needed):
        lacks = "SELECT NOT has_schema_privilege(oid, $2) FROM pg_namespace WHERE nspname = $1"
        if db.value(lacks, schema, privilege):
            name = catalog.quote_ident(db, schema)
            yield _privilege(db, purpose, f"GRANT {privilege} ON SCHEMA {name} TO {role};")


def _privilege(db: Database, purpose: str, sql: str) -> Finding:
    remedy = grant(sql, text=f"Have {hosting.grantor(db)} run:")
    return Finding.of("privilege", "", f"This role may not {purpose}.", remedy)


def roles(target: Target, column: Column, known_roles: Collection[str]) -> Iterator[Finding]:
    for role in column.roles or ():
        if role not in known_roles:
            yield Finding.of(
                "unknown-role",
                shown(role),
                f"The playbook grants the key of {target} to {shown(role)}, which is not a role.",
                "Correct `roles`, or create the role. A key can't be granted to PUBLIC.",
            )


def cipher(keyring: Keyring, target: Target, column: Column) -> Iterator[Finding]:
    versions = keyring.versions(target.key)
    if (
        column.cipher
        and versions
        and all(FORMATS[v.format].cipher != column.cipher for v in versions)
    ):
        yield Finding.of(
            "cipher",
            target,
            f"The key of {target} exists already, for {FORMATS[versions[-1].format].cipher}.",
            "Name that cipher, or another key.",
        )
