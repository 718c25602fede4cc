"""Logical replication of the table, and the standbys that will serve its reads."""

from collections.abc import Collection, Iterator

import psycopg

from aegis_migrate.checks.finding import Finding, run
from aegis_migrate.checks.server import missing_root_key
from aegis_migrate.database import catalog, monitoring
from aegis_migrate.database.catalog import TREE
from aegis_migrate.database.connection import Database, Unreachable
from aegis_migrate.database.quoting import Relation, shown
from aegis_migrate.locking.standbys import replica_name
from aegis_migrate.playbook.model import Playbook


def logical(db: Database, table: Relation) -> Iterator[Finding]:
    publications = db.rows(
        f"""SELECT DISTINCT p.pubname, p.pubupdate, p.puballtables
        FROM pg_publication p JOIN pg_publication_tables t USING (pubname)
        JOIN pg_namespace n ON n.nspname = t.schemaname
        JOIN pg_class c ON c.relnamespace = n.oid AND c.relname = t.tablename
        WHERE c.oid IN {TREE} ORDER BY 1""",
        table.sql,
    )
    for name, _, all_tables in publications:
        ours = (
            " Being FOR ALL TABLES, it also publishes ours, in aegis and aegis_migrate: a "
            "subscriber that lacks those stops too, so list your tables by name instead."
        ) * all_tables
        yield Finding.of(
            "publication",
            table,
            f"{table} is in the publication {shown(name)}. A subscriber without the new column "
            f"stops, and each one receives every row once more.{ours}",
            "First add the new column (bytea, with no trigger) on every subscriber, and drop the "
            "legacy column there last. A subscriber needs aegis.keys and the root key to read it.",
        )
    if any(publishes_updates for _, publishes_updates, _ in publications):
        yield from _replica_identity(db, table)
    if db.value(f"SELECT count(*) FROM pg_subscription_rel WHERE srrelid IN {TREE}", table.sql):
        yield Finding.of(
            "subscription",
            table,
            f"{table} is filled by a subscription, which stops when a published column is dropped.",
            "Migrate the publisher instead: dual-write on both sides can lose updates.",
        )


def _replica_identity(db: Database, table: Relation) -> Iterator[Finding]:
    for identity, leaf in db.rows(
        f"""SELECT c.relreplident::text, min(c.oid::regclass::text) FROM pg_class c
        WHERE c.oid IN {TREE} AND c.relkind = 'r' AND pg_get_replica_identity_index(c.oid) IS NULL
        GROUP BY 1""",
        table.sql,
    ):
        remedy = run(
            "Give it a primary key, and run:", f"ALTER TABLE {leaf} REPLICA IDENTITY DEFAULT;"
        )
        if identity == "f":
            yield Finding.of(
                "replica-identity-full",
                leaf,
                f"{leaf} is published with REPLICA IDENTITY FULL. A subscriber finds rows by all "
                "their columns, and so silently skips updates after a rollback of dual-write.",
                remedy,
            )
        else:
            yield Finding.of(
                "replica-identity",
                leaf,
                f"{leaf} is published with no replica identity, so it can't be updated.",
                remedy,
            )


def unlisted_standbys(db: Database, playbook: Playbook, also: str) -> Iterator[Finding]:
    if unlisted := monitoring.unlisted_standbys(db, len(playbook.cutover.replicas)):
        yield Finding.of(
            "standbys",
            "",
            f"{unlisted} We can't wait for the readers of one that is not listed, so a long query "
            f"there turns our brief lock into a stall of the table.{also}",
            "List each in cutover.replicas, so that every step and `doctor` check it.",
        )


def can_serve_reads(playbook: Playbook, wanted: Collection[str]) -> Iterator[Finding]:
    for dsn in playbook.cutover.replicas:
        if problem := standby_problem(dsn, wanted):
            yield Finding.of(
                "replicas",
                replica_name(dsn),
                f"The replica {replica_name(dsn)} could not serve reads: {problem}",
                "Install pg_aegis and the root key there, or take it out of cutover.replicas.",
                phase=4,
            )


def standby_problem(dsn: str, wanted: Collection[str]) -> str | None:
    try:
        with Database(dsn) as replica:
            if not catalog.is_extension_available(replica):
                return "pg_aegis is not installed on its host."
            status = catalog.extension_status(replica)
    except Unreachable as error:
        return error.cause
    except psycopg.Error as error:
        return f"{error.diag.message_primary or 'the connection failed'}."
    # Its key can be asked for only once CREATE EXTENSION has reached it.
    return missing_root_key(status, wanted) if status else None
