"""`doctor`'s checks of the server, its replicas and our objects there. They change nothing."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any

import psycopg

from aegis_migrate.checks import (
    access,
    drift,
    extension_version,
    locks,
    replication,
    server,
)
from aegis_migrate.checks import modes as strategies
from aegis_migrate.checks.finding import Finding, judged
from aegis_migrate.checks.server import GIVE_KEY
from aegis_migrate.database import catalog, extension
from aegis_migrate.database.catalog import TREE
from aegis_migrate.database.connection import Database, explain, is_lost
from aegis_migrate.database.quoting import ident, shown
from aegis_migrate.errors import AegisMigrateError
from aegis_migrate.keys import rows
from aegis_migrate.playbook.model import Playbook
from aegis_migrate.reports import health
from aegis_migrate.reports.health import Check, Status
from aegis_migrate.schema import state_store
from aegis_migrate.schema.resolve import resolve
from aegis_migrate.schema.state import Activity, State

SERVER, MIGRATION = "server", "migration"


def checks(db: Database, playbook: Playbook | None, ours: Sequence[str]) -> Iterator[Check]:
    """`ours` are the fingerprints of the playbook's root keys."""
    yield from _versions(db)
    yield health.fips(SERVER, _is_in_fips_mode(db))
    states = [state for state in state_store.load_all(db) if state.phase]
    modes = {state.mode.name for state in states}
    modes |= {playbook.cutover.dual_write} if playbook else set()
    in_use = sorted({row.root_fingerprint for row in rows.fetch(db)})
    if in_use:
        yield _wrapping(in_use, ours)
    wanted = in_use or ours[:1]
    is_done = any(s.new_is_master for s in states if playbook and s.name == playbook.name)
    if modes == {"application"}:
        yield Check(SERVER, "extension", Status.OK, "not needed in application mode")
    else:
        yield from _extension(db, SERVER, wanted, is_needed=bool(modes))
        yield from _extension_version(db, SERVER, playbook, is_done)
    if playbook:
        yield from _replicas(db, playbook, wanted, is_done)
        yield from _fit(db, playbook)
    for each in access.missing_grants_of_others(db, playbook.name if playbook else None):
        yield Check(MIGRATION, "grants", Status.WARNING, each.message, each.remedy)
    for state in states:
        yield from _migration(db, state)
        if not state.new_is_master:
            found = strategies.of(state.mode).breakage(db, state.targets)
            is_ours = playbook is not None and playbook.name == state.name
            yield from _as_checks(MIGRATION, found, playbook if is_ours else None)
    if not states:
        yield Check(MIGRATION, "drift", Status.SKIPPED, "no migration has begun in this database")


def _versions(db: Database) -> Iterator[Check]:
    version, role, name, is_standby = db.rows(
        "SELECT current_setting('server_version'), current_user, current_database(),"
        " pg_is_in_recovery()"
    )[0]
    detail = f"PostgreSQL {version}, database {shown(name)}, as {shown(role)}"
    if db.connection.info.server_version // 10000 < server.OLDEST_VERSION:
        remedy = f"Upgrade to {server.OLDEST_VERSION} or later."
        yield Check(SERVER, "version", Status.PROBLEM, detail, remedy)
    elif is_standby:
        remedy = "A migration runs on the primary."
        yield Check(SERVER, "version", Status.WARNING, f"{detail}, on a standby", remedy)
    else:
        yield Check(SERVER, "version", Status.OK, detail)
    if pgcrypto := db.value("SELECT extversion FROM pg_extension WHERE extname = 'pgcrypto'"):
        yield Check(SERVER, "pgcrypto", Status.OK, f"version {pgcrypto}")
    else:
        remedy = "Check the database's name. A migration and its rollbacks need pgcrypto."
        yield Check(SERVER, "pgcrypto", Status.WARNING, "not in this database", remedy)


def _is_in_fips_mode(db: Database) -> bool:
    schema = catalog.extension_schema(db, "pgcrypto")
    try:
        function = f"{ident(schema or 'pg_catalog')}.fips_mode()"
        return bool(db.value(f"SELECT {function}"))
    except (psycopg.errors.UndefinedFunction, psycopg.errors.InsufficientPrivilege):
        pass
    # Before PostgreSQL 18 only this shows it: OpenSSL refuses MD5 in FIPS mode.
    try:
        db.value("SELECT md5('')")
    except psycopg.errors.InternalError_:
        return True
    return False


def _wrapping(in_use: Sequence[str], ours: Sequence[str]) -> Check:
    detail = f"wrapped under the root key {', '.join(in_use)}"
    if ours and not set(in_use) <= set(ours):
        remedy = "Point keys.root at the root key that this database was set up with."
        detail += f", but the playbook gives {', '.join(ours)}"
        return Check(SERVER, "data-keys", Status.PROBLEM, detail, remedy)
    return Check(SERVER, "data-keys", Status.OK, detail)


def _extension(
    db: Database, where: str, wanted: Collection[str], is_needed: bool
) -> Iterator[Check]:
    lacking = Status.PROBLEM if is_needed else Status.WARNING
    available = db.rows(
        "SELECT default_version, installed_version FROM pg_available_extensions"
        " WHERE name = 'pg_aegis'"
    )
    if not available:
        remedy = "Run `aegis-migrate extension install` there."
        if where == SERVER:
            remedy += ' On hosted PostgreSQL, set dual_write = "application" under [cutover].'
        yield Check(where, "extension", lacking, "pg_aegis is not installed on its host", remedy)
        return
    on_host, created = available[0]
    try:
        status = _status(db)
    except psycopg.errors.InsufficientPrivilege:
        remedy = f"Have a superuser run, in this database: {server.extension_access(db)}"
        detail = "this role may not create pg_aegis, or use its schema"
        yield Check(where, "extension", lacking, detail, remedy)
        return
    except psycopg.errors.ReadOnlySqlTransaction:
        yield Check(where, "extension", Status.OK, f"pg_aegis {on_host} is on its host")
        detail = "a standby can be asked only after CREATE EXTENSION pg_aegis on the primary"
        yield Check(where, "root-key", Status.SKIPPED, detail)
        return
    except psycopg.Error as error:
        if is_lost(error):
            raise
        remedy = "Run `aegis-migrate extension install` there again."
        yield Check(where, "extension", Status.PROBLEM, explain(error).cause, remedy)
        return
    when = "in this database" if created else "is on its host; `add-columns` creates it"
    yield Check(where, "extension", Status.OK, f"pg_aegis {status['version']} {when}")
    yield health.aes(where, status["aes"], [])
    yield health.sha(where, status["s2k"], [])
    yield _root_key(where, status, wanted)


def _extension_version(
    db: Database, where: str, playbook: Playbook | None, is_done: bool
) -> Iterator[Check]:
    found = extension_version.of_server(db, "This server", not is_done)
    return _as_checks(where, found, playbook)


def _as_checks(where: str, found: Iterable[Finding], playbook: Playbook | None) -> Iterator[Check]:
    """Without its playbook, nothing says whether a finding blocks, so it is a warning."""
    for each in judged(found, playbook) if playbook else found:
        status = Status.PROBLEM if each.blocks and playbook else Status.WARNING
        yield Check(where, each.name, status, each.message, each.remedy)


def _status(db: Database) -> dict[str, Any]:
    # Created for a moment if need be: only then can the server say which root key it has.
    with db.transaction(undo=True, lock_timeout="5s"):
        if catalog.extension_schema(db, "pg_aegis") is None:
            db.execute(extension.create_sql(db))
        return catalog.extension_status(db) or {}


def _root_key(where: str, status: dict[str, Any], wanted: Collection[str]) -> Check:
    if problem := server.missing_root_key(status, wanted):
        return Check(where, "root-key", Status.PROBLEM, problem, GIVE_KEY)
    if has := status["root_fingerprints"]:
        return Check(where, "root-key", Status.OK, f"{', '.join(has)}, by {status['key_source']}")
    return Check(where, "root-key", Status.WARNING, status["problem"] or "it has none", GIVE_KEY)


def _replicas(
    db: Database, playbook: Playbook, wanted: Collection[str], is_done: bool
) -> Iterator[Check]:
    listed, by_trigger = playbook.cutover.replicas, playbook.cutover.dual_write == "trigger"
    connected = db.value("SELECT count(*) FROM pg_stat_replication")
    if by_trigger and connected > len(listed):
        detail = f"{connected} connected, and the playbook lists {len(listed)}"
        remedy = "List each standby in cutover.replicas, so that it is checked too."
        yield Check(SERVER, "replicas", Status.WARNING, detail, remedy)
    for dsn in listed:
        where = f"replica {replication.replica_name(dsn)}"
        try:
            with Database(dsn) as replica:
                version = replica.value("SHOW server_version")
                yield Check(where, "version", Status.OK, f"PostgreSQL {version}")
                yield health.fips(where, _is_in_fips_mode(replica))
                if by_trigger:
                    yield from _extension(replica, where, wanted, is_needed=True)
                    yield from _extension_version(replica, where, playbook, is_done)
        except (AegisMigrateError, psycopg.Error) as error:
            cause = (error if isinstance(error, AegisMigrateError) else explain(error)).cause
            remedy = "Start it, or correct cutover.replicas."
            yield Check(where, "connection", Status.PROBLEM, cause, remedy)


def _fit(db: Database, playbook: Playbook) -> Iterator[Check]:
    state = state_store.load(db, playbook.name)
    try:
        columns = resolve(db, playbook, state)
    except AegisMigrateError as error:
        yield Check(MIGRATION, "playbook", Status.PROBLEM, error.cause, error.remedy)
        return
    yield Check(
        MIGRATION, "playbook", Status.OK, f"{playbook.path} fits; {state.name} is in {state}"
    )
    mode = strategies.of_playbook(playbook)
    for each in mode.missing_grants(db, state, columns):
        status = Status.PROBLEM if each.name == "missing-grant" else Status.WARNING
        yield Check(MIGRATION, "grants", status, each.message, each.remedy)
    yield from _as_checks(MIGRATION, mode.search_path(db, columns), playbook)
    if not state.phase:
        found = mode.breakage(db, columns)
        yield from _as_checks(MIGRATION, found, playbook)


def _migration(db: Database, state: State) -> Iterator[Check]:
    try:
        found = list(locks.unfinished_step(state)) or list(drift.findings(db, state))
        yield from _proof_checks(db, state)
    except psycopg.errors.InsufficientPrivilege as error:
        detail = f"{state.name}: {error.diag.message_primary}"
        yield Check(MIGRATION, "drift", Status.SKIPPED, detail)
        return
    for each in found:
        yield Check(
            MIGRATION, "drift", Status.PROBLEM, f"{state.name}: {each.message}", each.remedy
        )
    if not found:
        detail = f"{state.name}: our columns, triggers and readers are as they should be"
        yield Check(MIGRATION, "drift", Status.OK, detail)


def _proof_checks(db: Database, state: State) -> Iterator[Check]:
    for target in state.targets:
        if not db.has_relation(target.table.schema, target.table.name) or not db.value(
            f"SELECT true FROM pg_constraint WHERE conrelid IN {TREE} AND conname = $2 LIMIT 1",
            target.table.sql,
            target.proof_check,
        ):
            continue
        name = shown(target.proof_check)
        remedy = f"Run: ALTER TABLE {catalog.quote_table(db, target.table)} DROP CONSTRAINT {name};"
        if state.activity is Activity.DROP:
            remedy = "Unless a drop is running now, run `aegis-migrate drop` again, or `rollback`."
        elif state.activity is Activity.REBUILD:
            remedy = "Unless a rollback is running now, run `aegis-migrate rollback --to 4` again."
        detail = (
            f"{state.name}: the CHECK {name} is still on {target.table}, and fails any write that "
            "leaves one of the two columns empty"
        )
        yield Check(MIGRATION, "proof-check", Status.PROBLEM, detail, remedy)
