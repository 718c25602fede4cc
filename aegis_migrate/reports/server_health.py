"""`doctor`'s checks of the server, its replicas and our objects there. They change nothing."""

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import psycopg

from aegis_migrate.applying import differences
from aegis_migrate.checks import access, drift, extension_version, guards, limits, locks, server
from aegis_migrate.checks import modes as strategies
from aegis_migrate.checks.finding import Finding, judged
from aegis_migrate.database import catalog, hosting, monitoring
from aegis_migrate.database.catalog import TREE
from aegis_migrate.database.connection import Database, explain, is_lost
from aegis_migrate.database.quoting import ident, shown
from aegis_migrate.errors import AegisMigrateError
from aegis_migrate.finding_kinds import Severity
from aegis_migrate.keys import rows
from aegis_migrate.locking.standbys import replica_name
from aegis_migrate.playbook.model import DEFAULT_PLAYBOOK, Playbook
from aegis_migrate.reports import health, next_step
from aegis_migrate.reports.health import at, ok, problem, skipped, warning
from aegis_migrate.schema import bypass, sources, state_store, uniqueness
from aegis_migrate.schema.modes import mode_of
from aegis_migrate.schema.resolve import born, migrated, resolve
from aegis_migrate.schema.state import Activity, State
from aegis_migrate.wording import counted

SERVER, MIGRATION = "server", "migration"


def checks(db: Database, playbook: Playbook | None, ours: Sequence[str]) -> Iterator[Finding]:
    """`ours` are the fingerprints of the playbook's root keys."""
    yield from at(SERVER, _versions(db, playbook))
    states = state_store.load_parts(db)
    modes = {state.mode for state in states}
    modes |= {mode_of(playbook)} if playbook else set()
    in_use = sorted({row.root_fingerprint for row in rows.fetch(db)})
    if in_use:
        yield from at(SERVER, [_wrapping(in_use, ours)])
    wanted = in_use or ours[:1]

    def pg_aegis(host: Database, is_primary: bool = False) -> Iterator[Finding]:
        yield from _extension(host, wanted, is_primary, is_needed=bool(modes))
        yield from _judged(extension_version.of_server(host, "This server"), playbook)

    if modes and not any(mode.uses_extension for mode in modes):
        yield from at(SERVER, [ok("extension", "not needed in application mode")])
    else:
        yield from at(SERVER, pg_aegis(db, is_primary=True))
    if playbook:
        yield from _replicas(db, playbook, pg_aegis)
        yield from at(MIGRATION, _playbook(db, playbook))
    yield from at(MIGRATION, _migrations(db, playbook, states))
    yield from at(MIGRATION, _open_bypass(db))


def _migrations(db: Database, playbook: Playbook | None, states: list[State]) -> Iterator[Finding]:
    for each in access.missing_grants_of_others(db, playbook.name if playbook else None):
        yield replace(each, name="grants")
    for state in states:
        is_born = not state.targets[0].source.has_column
        if playbook and playbook.name == state.name:  # it may leave out tables that are gone
            with suppress(AegisMigrateError):
                declared = (born if is_born else migrated)(
                    db, playbook, replace(state, born=state.targets)
                )
                state = replace(state, targets=tuple(filter(None, (e.stored for e in declared))))
        state = replace(state, born=())  # those are a part of their own
        yield from _drift(db, state)
        yield from _guards(db, state)
        yield from _lapsed_unique(db, playbook, state)
        if not state.new_is_master:
            found = strategies.of(state.mode).breakage(db, state.targets)
            is_ours = playbook is not None and playbook.name == state.name
            yield from _judged(found, playbook if is_ours else None)
    if not states:
        yield skipped("drift", "no migration has begun in this database")


def _open_bypass(db: Database) -> Iterator[Finding]:
    if found := bypass.in_place(db):
        yield warning(
            "bypass",
            f"it is open in {bypass.listed(found)}",
            "A command that is at work closes it when it ends. If none is, run `aegis-migrate "
            "doctor --repair` as the table's owner, with the playbook of that table.",
        )


def _lapsed_unique(db: Database, playbook: Playbook | None, state: State) -> Iterator[Finding]:
    path = playbook.path if playbook else DEFAULT_PLAYBOOK
    for key in uniqueness.lapsed_keys(db, state):
        names = ", ".join(str(t) for t in state.targets if t.key == key and t.unique is not None)
        yield warning(
            "unique",
            f"a duplicate may have got into {names}, since {key} has a new lookup key",
            f"Run: {next_step.command(path, uniqueness.reencrypt(key))}",
        )


def _versions(db: Database, playbook: Playbook | None) -> Iterator[Finding]:
    version, role, name, is_standby = db.rows(
        "SELECT current_setting('server_version'), current_user, current_database(),"
        " pg_is_in_recovery()"
    )[0]
    detail = f"PostgreSQL {version}, database {shown(name)}, as {shown(role)}"
    if service := hosting.service(db):
        detail += f", on {service.name}"
    if db.connection.info.server_version // 10000 < server.OLDEST_VERSION:
        yield problem("version", detail, f"Upgrade to {server.OLDEST_VERSION} or later.")
    elif is_standby:
        yield warning("version", f"{detail}, on a standby", "A migration runs on the primary.")
    else:
        yield ok("version", detail)
    yield from _judged(server.untested_version(db), playbook)
    if pgcrypto := db.value("SELECT extversion FROM pg_extension WHERE extname = 'pgcrypto'"):
        yield ok("pgcrypto", f"version {pgcrypto}")
    elif playbook and not any(
        sources.kind_of(each.legacy).has_secrets for each in playbook.columns
    ):
        yield ok("pgcrypto", "not in this database, and plain columns don't need it")
    else:
        remedy = "Check the database's name. A migration and its rollbacks need pgcrypto."
        yield warning("pgcrypto", "not in this database", remedy)
    yield health.fips(_is_in_fips_mode(db))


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


def _wrapping(in_use: Sequence[str], ours: Sequence[str]) -> Finding:
    detail = f"wrapped under the root key {', '.join(in_use)}"
    if ours and not set(in_use) <= set(ours):
        remedy = "Point keys.root at the root key that this database was set up with."
        detail += f", but the playbook gives {', '.join(ours)}"
        return problem("data-keys", detail, remedy)
    return ok("data-keys", detail)


def _extension(
    db: Database, wanted: Collection[str], is_primary: bool, is_needed: bool
) -> Iterator[Finding]:
    lacking = problem if is_needed else warning
    available = db.rows(
        "SELECT default_version, installed_version FROM pg_available_extensions"
        " WHERE name = 'pg_aegis'"
    )
    if not available:
        remedy = "Run `aegis-migrate extension install` there."
        if is_primary:
            remedy = server.how_to_get_extension(db)
        yield lacking("extension", "pg_aegis is not installed on its host", remedy)
        return
    on_host, created = available[0]
    try:
        status = _status(db)
    except psycopg.errors.InsufficientPrivilege:
        remedy = f"Have a superuser run, in this database: {server.extension_access(db)}"
        yield lacking("extension", "this role may not create pg_aegis, or use its schema", remedy)
        return
    except psycopg.errors.ReadOnlySqlTransaction:
        yield ok("extension", f"pg_aegis {on_host} is on its host")
        detail = "a standby can be asked only after CREATE EXTENSION pg_aegis on the primary"
        yield skipped("root-key", detail)
        return
    except psycopg.Error as error:
        if is_lost(error):
            raise
        remedy = "Run `aegis-migrate extension install` there again."
        yield problem("extension", explain(error).cause, remedy)
        return
    when = "in this database" if created else "is on its host; `add-columns` creates it"
    yield ok("extension", f"pg_aegis {status['version']} {when}")
    yield health.aes(status["aes"], [])
    yield health.sha(status["s2k"], [])
    yield _root_key(status, wanted)


def _judged(found: Iterable[Finding], playbook: Playbook | None) -> Iterator[Finding]:
    """Without its playbook, nothing says whether a risk was accepted, so it is a warning."""
    for each in judged(found, playbook) if playbook else found:
        blocks = each.blocks if playbook else each.severity is Severity.BLOCKER
        yield each if blocks else replace(each, severity=Severity.WARNING)


def _status(db: Database) -> dict[str, Any]:
    # Only pg_aegis can say which root key the server has, so it is created and rolled back.
    with db.transaction(undo=True, lock_timeout="5s"):
        server.create_extension(db)
        return catalog.extension_status(db) or {}


def _root_key(status: dict[str, Any], wanted: Collection[str]) -> Finding:
    if missing := server.missing_root_key(status, wanted):
        return problem("root-key", missing, server.GIVE_KEY)
    if has := status["root_fingerprints"]:
        return ok("root-key", f"{', '.join(has)}, by {status['key_source']}")
    return warning("root-key", status["problem"] or "it has none", server.GIVE_KEY)


def _replicas(
    db: Database, playbook: Playbook, pg_aegis: Callable[[Database], Iterator[Finding]]
) -> Iterator[Finding]:
    listed = playbook.cutover.replicas
    uses_extension = mode_of(playbook).uses_extension
    if unlisted := monitoring.unlisted_standbys(db, len(listed)):
        remedy = "List each standby in cutover.replicas, so that it is checked too."
        yield from at(SERVER, [warning("replicas", unlisted.rstrip("."), remedy)])
    yield from at(SERVER, limits.findings(db, playbook))

    def examine(dsn: str) -> Iterator[Finding]:
        try:
            with Database(dsn) as replica:
                yield ok("version", f"PostgreSQL {replica.value('SHOW server_version')}")
                yield health.fips(_is_in_fips_mode(replica))
                if uses_extension:
                    yield from pg_aegis(replica)
        except (AegisMigrateError, psycopg.Error) as error:
            cause = (error if isinstance(error, AegisMigrateError) else explain(error)).cause
            yield problem("connection", cause, "Start it, or correct cutover.replicas.")

    for dsn in listed:
        yield from at(f"replica {replica_name(dsn)}", examine(dsn))


def _playbook(db: Database, playbook: Playbook) -> Iterator[Finding]:
    state = state_store.load(db, playbook.name)
    try:
        columns = resolve(db, playbook, state)
        changes = differences.find(db, playbook, state, at_a_glance=True).lines()
    except AegisMigrateError as error:
        yield problem("playbook", error.cause, error.remedy)
        return
    yield ok("playbook", f"{playbook.path} fits; {state.name} is in {state}")
    if changes:
        detail = f"the database lacks {counted(len(changes), 'change')} that the playbook has"
        yield warning("apply", detail, f"Run: {next_step.command(playbook.path, 'apply')}")
    mode = strategies.of_playbook(playbook)
    for each in mode.missing_grants(db, state, columns):
        severity = Severity.BLOCKER if each.name == "missing-grant" else each.severity
        yield replace(each, name="grants", severity=severity)
    yield from _judged(mode.search_path(db, columns), playbook)
    if not state.has_begun:
        yield from _judged(mode.breakage(db, columns), playbook)


def _drift(db: Database, state: State) -> Iterator[Finding]:
    try:
        found = list(locks.unfinished_step(state)) or list(drift.findings(db, state))
        yield from _proof_checks(db, state)
    except psycopg.errors.InsufficientPrivilege as error:
        yield skipped("drift", f"{state.name}: {error.diag.message_primary}")
        return
    for each in found:
        yield replace(each, name="drift", message=f"{state.name}: {each.message}")
    if not found:
        yield ok("drift", f"{state.name}: our columns, triggers and readers are as they should be")


def _guards(db: Database, state: State) -> Iterator[Finding]:
    try:
        for each in guards.findings(db, state):
            yield replace(each, message=f"{state.name}: {each.message}")
    except psycopg.errors.InsufficientPrivilege as error:
        yield skipped("guard", f"{state.name}: {error.diag.message_primary}")


def _proof_checks(db: Database, state: State) -> Iterator[Finding]:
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
        yield problem("proof-check", detail, remedy)
