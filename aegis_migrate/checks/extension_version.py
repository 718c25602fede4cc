"""Whether each server runs the pg_aegis that this release needs."""

import re
from collections.abc import Iterator

import psycopg

from aegis_migrate.checks.finding import Finding, enforce, run
from aegis_migrate.database import catalog, extension
from aegis_migrate.database.connection import Database, Unreachable, is_lost
from aegis_migrate.locking.standbys import replica_name
from aegis_migrate.playbook.model import Playbook

NAME = "extension-version"
NEEDED = "1.2"
_UPDATE = "ALTER EXTENSION pg_aegis UPDATE;"
_RECONNECT = (
    "Open connections keep the old library until they reconnect, so then renew the application's "
    "and the pooler's. If shared_preload_libraries has pg_aegis, restart the server instead."
)


def findings(db: Database, playbook: Playbook) -> Iterator[Finding]:
    """Other findings report a server that lacks pg_aegis, or that can't be reached."""
    yield from of_server(db, "The database host")
    for dsn in playbook.cutover.replicas:
        try:
            with Database(dsn) as replica:
                yield from of_server(replica, f"The replica {replica_name(dsn)}")
        except (Unreachable, psycopg.OperationalError):
            continue


def of_server(db: Database, who: str) -> Iterator[Finding]:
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
            NAME,
            who,
            f"{who} runs pg_aegis {oldest}, and this release needs {NEEDED}.",
            then_update if created and not is_standby else install,
        )
    elif created and _number(created) < _number(NEEDED) and not is_standby:
        yield Finding.of(
            NAME,
            who,
            f"This database has pg_aegis {created}, and this release needs {NEEDED}.",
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
            "has since been replaced. Their writes follow its rules, which may lose a value.",
            run(
                f"{_RECONNECT} This lists them:",
                f"SELECT pid, usename, application_name {sessions};",
            ),
        )


def require(db: Database) -> None:
    """For work outside a migration. A database with no pg_aegis passes."""
    if catalog.extension_schema(db, "pg_aegis"):
        enforce([each for each in of_server(db, "The database host") if each.name == NAME], 1)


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
