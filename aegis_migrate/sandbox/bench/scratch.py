"""The benchmarks' scratch schema. All that we add to a user's database is removed again."""

import json
import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress

import psycopg

from aegis_migrate.checks import finding, server
from aegis_migrate.database import catalog, extension
from aegis_migrate.database.connection import Database
from aegis_migrate.database.quoting import literal
from aegis_migrate.errors import AegisMigrateError, GateError
from aegis_migrate.keys.keyring import Keyring
from aegis_migrate.keys.root import fingerprint
from aegis_migrate.locking import advisory
from aegis_migrate.playbook.model import Playbook
from aegis_migrate.schema import clocks, state_store

log = logging.getLogger(__name__)

# Also the name of the migration, and the start of each key's name.
SCHEMA = "aegis_migrate_bench"
_RECORDS = (f"legacy:{SCHEMA}.", f"guard:{SCHEMA}.")
_COMMENT = "Scratch space of `aegis-migrate bench`. The database did not have: "


@contextmanager
def scratch_schema(db: Database, playbook: Playbook, roots: Sequence[bytes]) -> Iterator[None]:
    _check(db, playbook, roots)
    # An idle transaction holds the lock. It has no snapshot, so it does not hold vacuum back.
    with (
        Database(db.dsn) as holder,
        holder.transaction(idle_in_transaction_session_timeout="0"),
    ):
        if not holder.value(advisory.TRY_BENCHMARK):
            raise GateError("Another benchmark is running in this database.", "Wait for its end.")
        _remove(db)  # what a killed benchmark left
        try:
            _create(db)
            yield
        except BaseException:
            try:
                db.close()
                _remove(db)
            except (psycopg.Error, AegisMigrateError):  # must not hide the first failure
                log.warning("The schema %s is still there. The next benchmark removes it.", SCHEMA)
            raise
        _remove(db)


def _check(db: Database, playbook: Playbook, roots: Sequence[bytes]) -> None:
    if name := db.value("SELECT min(pubname::text) FROM pg_publication WHERE puballtables"):
        raise GateError(
            f"The publication {name} takes in every table, so the benchmark's tables would stop "
            "its subscribers.",
            "Name another database on this server in --dsn.",
        )
    wanted = {fingerprint(Keyring(roots).refresh(db).wrapping_root)}
    found = [*server.basics(db, playbook), *server.privileges(db, ())]
    finding.enforce(found, 1)
    finding.enforce(server.has_extension(db, wanted), 1)


def _has_schema(db: Database, name: str) -> bool:
    return bool(db.value("SELECT true FROM pg_namespace WHERE nspname = $1", name))


def _create(db: Database) -> None:
    lacking = [name for name in ("aegis", "aegis_migrate") if not _has_schema(db, name)]
    if catalog.extension_schema(db, "pg_aegis") is None:
        lacking.append("pg_aegis")
    with db.transaction():
        db.execute(f"CREATE SCHEMA {SCHEMA}")
        db.execute(f"COMMENT ON SCHEMA {SCHEMA} IS {literal(_COMMENT + json.dumps(lacking))}")
        db.execute(extension.create_sql(db))


def forget_migration(db: Database) -> None:
    """Removes our migration's state, its tables and its records."""
    if not state_store.exists(db):
        return
    with db.transaction():
        db.execute(advisory.fence(SCHEMA))
        for target in state_store.load(db, SCHEMA).targets:
            db.execute(f"DROP TABLE IF EXISTS {target.table.sql} CASCADE")
            db.execute(";".join(clocks.remove(target)))
        db.execute(
            """WITH gone AS (DELETE FROM aegis_migrate.runs WHERE migration = $1 RETURNING id)
            DELETE FROM aegis_migrate.workers WHERE run IN (SELECT id FROM gone)""",
            SCHEMA,
        )
        db.execute("DELETE FROM aegis_migrate.controls WHERE migration = $1", SCHEMA)
        db.execute("DELETE FROM aegis_migrate.migrations WHERE name = $1", SCHEMA)
        _delete_keys(db, *_RECORDS)


def _delete_keys(db: Database, *prefixes: str) -> None:
    if db.has_relation("aegis", "keys"):
        db.execute(advisory.KEYS)
        db.execute("DELETE FROM aegis.keys WHERE name ^@ ANY ($1::text[])", list(prefixes))


def _remove(db: Database) -> None:
    if not _has_schema(db, SCHEMA):
        return
    comment = db.value("SELECT obj_description($1::regnamespace, 'pg_namespace')", SCHEMA) or ""
    if not comment.startswith(_COMMENT):
        raise GateError(
            f"The schema {SCHEMA} exists, and no benchmark made it.", "Rename it, or drop it."
        )
    with db.transaction():
        forget_migration(db)
        db.execute(f"DROP SCHEMA {SCHEMA} CASCADE")
        db.execute(advisory.SCHEMA)
        _delete_keys(db, *_RECORDS, f"{SCHEMA}.")
        if not _is_in_use(db):
            _remove_shared(db, json.loads(comment.removeprefix(_COMMENT)))


def _is_in_use(db: Database) -> bool:
    """A real migration may have begun since we made the schemas that it shares with ours."""
    tables = (("aegis", "keys"), ("aegis_migrate", "migrations"), ("aegis_migrate", "history"))
    return any(
        db.has_relation(schema, name) and db.value(f"SELECT true FROM {schema}.{name} LIMIT 1")
        for schema, name in tables
    )


def _remove_shared(db: Database, lacking: Sequence[str]) -> None:
    removals = {
        "aegis": "DROP TABLE IF EXISTS aegis.keys; DROP SCHEMA IF EXISTS aegis",
        "aegis_migrate": "DROP SCHEMA IF EXISTS aegis_migrate CASCADE",
        "pg_aegis": "DROP EXTENSION IF EXISTS pg_aegis",
    }
    for name in lacking:
        with suppress(psycopg.errors.DependentObjectsStillExist), db.transaction():
            db.execute(removals[name])
