"""Whether each server runs the pg_aegis that this release needs."""

import re
from collections.abc import Iterator

import psycopg

from aegis_migrate.checks.finding import Finding, run
from aegis_migrate.database import catalog, extension
from aegis_migrate.database.connection import Database, Unreachable, is_lost
from aegis_migrate.errors import GateError
from aegis_migrate.locking.standbys import replica_name
from aegis_migrate.playbook.model import Playbook

NAME = "extension-version"
NEEDED = "1.1"  # the first library that applies the erasure rule
_UPDATE = "ALTER EXTENSION pg_aegis UPDATE;"
_RECONNECT = (
    "Open connections keep the old library until they reconnect, so then renew the application's "
    "and the pooler's. If shared_preload_libraries has pg_aegis, restart the server instead."
)


def findings(db: Database, playbook: Playbook, is_dual_write_ahead: bool) -> Iterator[Finding]:
    """Other findings report a server that lacks pg_aegis, or that can't be reached."""
    yield from of_server(db, "The database host", is_dual_write_ahead)
    for dsn in playbook.cutover.replicas:
        try:
            with Database(dsn) as replica:
                yield from of_server(
                    replica, f"The replica {replica_name(dsn)}", is_dual_write_ahead
                )
        except (Unreachable, psycopg.OperationalError):
            continue


def of_server(db: Database, who: str, is_dual_write_ahead: bool) -> Iterator[Finding]:
    found = db.rows(
        """SELECT default_version, installed_version, pg_is_in_recovery()
        FROM pg_available_extensions WHERE name = 'pg_aegis'"""
    )
    if not found:
        return
    on_host, created, is_standby = found[0]
    library = _library(db)
    oldest = min(on_host, library or on_host, key=_number)
    if _number(oldest) < _number(NEEDED):
        install = f"Install this release's pg_aegis there: {extension.HOW_TO_INSTALL} {_RECONNECT}"
        then_update = run(f"{install} Last, have a superuser run, in this database:", _UPDATE)
        yield Finding.of(
            NAME if is_dual_write_ahead else "extension-update",
            who,
            f"{who} runs pg_aegis {oldest}. Before {NEEDED}, dual-write can erase a value that "
            "an UPDATE meant to keep.",
            then_update if created and not is_standby else install,
        )
    elif created and _number(created) < _number(on_host) and not is_standby:
        is_needed = is_dual_write_ahead and _number(created) < _number(NEEDED)
        yield Finding.of(
            NAME if is_needed else "extension-update",
            who,
            f"This database has pg_aegis {created}, and its host has {on_host}.",
            run("Have a superuser run, in this database:", _UPDATE, rest=_RECONNECT),
        )
    elif library:
        yield from _old_sessions(db, who)


def _old_sessions(db: Database, who: str) -> Iterator[Finding]:
    """A process never loads a library twice, so an upgrade does not reach the open sessions."""
    function = db.value(
        """SELECT p.oid::regproc::text FROM pg_proc p
        JOIN pg_extension e ON e.extnamespace = p.pronamespace AND e.extname = 'pg_aegis'
        JOIN pg_language l ON l.oid = p.prolang AND l.lanname = 'c'
        WHERE p.proname = 'aegis_has_old_library' AND has_function_privilege(p.oid, 'EXECUTE')"""
    )
    if function is None:
        return
    sessions = f"FROM pg_stat_activity WHERE datname = current_database() AND {function}(pid)"
    if count := db.value(f"SELECT count(*) {sessions}"):
        yield Finding.of(
            "old-sessions",
            who,
            f"{who} has {count} session{'s' * (count > 1)} still using a pg_aegis library that "
            "has since been replaced.",
            run(
                f"{_RECONNECT} This lists them:",
                f"SELECT pid, usename, application_name {sessions};",
            ),
        )


def require_for_lookups(db: Database) -> None:
    """For a key that is made outside a migration. A database with no pg_aegis passes."""
    created = db.value("SELECT extversion FROM pg_extension WHERE extname = 'pg_aegis'")
    if created and min(_number(created), _number(_library(db) or created)) < _number(NEEDED):
        raise GateError(
            f"A key with a lookup needs pg_aegis {NEEDED}.",
            f"Install this release's pg_aegis on each host: {extension.HOW_TO_INSTALL} "
            f"{_RECONNECT} Last, have a superuser run, in this database: {_UPDATE}",
        )


def _library(db: Database) -> str | None:
    """The loaded library's version, which can be older than the files on the host."""
    try:
        status = catalog.extension_status(db)
    except psycopg.Error as error:
        if is_lost(error):
            raise
        return None
    return status["version"] if status else None


def _number(version: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", version)))
