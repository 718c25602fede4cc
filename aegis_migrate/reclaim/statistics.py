"""Gets a dropped column's sampled values out of the files of the statistics catalogs.

ANALYZE copies values there, for tables, partitioned parents, expression indexes and extended
statistics. Dropping the column deletes those rows, but only a rewrite removes their bytes.
"""

import math
from collections.abc import Sequence

import psycopg

from aegis_migrate.database import catalog
from aegis_migrate.database.connection import Database, is_contention
from aegis_migrate.database.quoting import Relation
from aegis_migrate.errors import GateError
from aegis_migrate.locking import replication_slots
from aegis_migrate.locking.waiting import Obstacle, Pace, until_clear
from aegis_migrate.playbook import durations

CATALOGS = ("pg_catalog.pg_statistic", "pg_catalog.pg_statistic_ext_data")
SCRIPT = f"VACUUM (FULL) {', '.join(CATALOGS)};"
_ATTEMPTS = 6

# The transaction that last dropped a column here. One that has wrapped around is ignored.
_LAST_DROP = f"""SELECT xmin::text, age(xmin) FROM pg_attribute
    WHERE attrelid IN {catalog.TREE} AND attisdropped AND age(xmin) > 0 ORDER BY 2 LIMIT 1"""
# A transaction id in any database counts, since it holds back the rewrite's own snapshot.
_HOLDERS = """
    SELECT CASE WHEN datid IS NULL THEN 'the standby behind pid ' ELSE 'the transaction of pid ' END
        || pid
    FROM pg_stat_activity
    WHERE pid <> pg_backend_pid() AND pid NOT IN (SELECT pid FROM pg_stat_progress_vacuum)
      AND (age(backend_xid) >= age($1::xid)
        OR age(backend_xmin) >= age($1::xid) AND coalesce(datname = current_database(), true))
    UNION ALL
    SELECT 'the replication slot ' || quote_ident(slot_name) FROM pg_replication_slots
    WHERE greatest(age(xmin), age(catalog_xmin)) >= age($1::xid)
    UNION ALL
    SELECT 'the prepared transaction ' || quote_literal(gid) FROM pg_prepared_xacts
    WHERE age(transaction) >= age($1::xid)"""

_IDLE_SLOTS = """SELECT slot_name FROM pg_replication_slots
    WHERE NOT active AND greatest(age(xmin), age(catalog_xmin)) >= age($1::xid)"""


class NotCleared(Exception):
    """Says why the old values remain, and what to do first."""


def may_rewrite(db: Database) -> bool:
    query = """SELECT pg_has_role(datdba, 'USAGE') OR CASE
            WHEN current_setting('server_version_num')::int >= 170000
            THEN has_table_privilege($1, 'MAINTAIN') AND has_table_privilege($2, 'MAINTAIN')
            ELSE false END
        FROM pg_database WHERE datname = current_database()"""
    return bool(db.value(query, *CATALOGS))


def files(db: Database) -> list[int]:
    return [db.value("SELECT pg_relation_filenode($1::regclass)", name) for name in CATALOGS]


def last_drop(db: Database, tables: Sequence[Relation]) -> str | None:
    found = [row for table in tables for row in db.rows(_LAST_DROP, table.sql)]
    return str(min(found, key=lambda row: row[1])[0]) if found else None


def wait_until_removable(db: Database, drop: str | None, limit: float) -> None:
    """A rewrite copies every deleted row that some snapshot can still see."""

    def look() -> Obstacle | None:
        holders = " and ".join(db.column(_HOLDERS, drop)[:3])
        remedy = "Wait until that has ended or caught up."
        for idle in db.column(_IDLE_SLOTS, drop):
            remedy += f" Nothing reads {idle}. {replication_slots.start_or_drop(idle)}"
        return Obstacle(f"{holders}, from before the drop", remedy, holders) if holders else None

    try:
        until_clear(look, limit)
    except GateError as error:
        raise NotCleared(str(error)) from None


def rewrite(db: Database, drop: str | None, budget: float) -> None:
    for name, before in zip(CATALOGS, files(db), strict=True):
        _vacuum_full(db, name, budget)
        # VACUUM FULL leaves in relfrozenxid the oldest transaction whose deleted rows it kept.
        if not db.value(
            """SELECT relfilenode <> $2 AND coalesce(age(relfrozenxid) < age($3::xid), true)
            FROM pg_class WHERE oid = $1::regclass""",
            name,
            before,
            drop,
        ):
            raise NotCleared(
                f"The rewrite of {name} kept rows from before the drop, for an old snapshot or for "
                "vacuum_defer_cleanup_age. Wait until that has passed."
            )


def _vacuum_full(db: Database, name: str, budget: float) -> None:
    failures, pause = 0, max(0.25, budget)
    # One timeout covers the wait and the rewrite, and the commit waits for no standby.
    settings = {
        "statement_timeout": str(max(1, round(budget * 1000))),
        "synchronous_commit": "local",
    }

    def attempt() -> Obstacle | None:
        nonlocal failures
        try:
            db.execute_alone(f"VACUUM (FULL) {name}", **settings)
            return None
        except psycopg.Error as error:
            if not is_contention(error):
                raise
        if (failures := failures + 1) < _ATTEMPTS:
            return Obstacle(f"a lock on {name}", "")
        raise NotCleared(
            f"{name} could not be locked and rewritten within {durations.show(budget)}. Choose a "
            "quieter time, or raise cutover.lock_timeout, for which queries then wait."
        )

    until_clear(attempt, math.inf, pace=Pace(pause, 5 * pause))
