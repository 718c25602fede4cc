"""Logical replication of the table: its subscribers must end with every value."""

from collections.abc import Callable, Iterator, Sequence
from operator import attrgetter

from aegis_migrate.checks.finding import Finding, Remedy, run
from aegis_migrate.database import catalog
from aegis_migrate.database.catalog import TREE
from aegis_migrate.database.connection import Database
from aegis_migrate.database.quoting import Relation, literal
from aegis_migrate.schema import publications
from aegis_migrate.schema.publications import Entry
from aegis_migrate.schema.target import Target, by_table

ColumnOf = Callable[[Target], str]
_NEW: ColumnOf = attrgetter("new_column")
_LEGACY: ColumnOf = attrgetter("legacy_column")
_USER_SCHEMAS = """SELECT quote_ident(nspname) FROM pg_namespace
    WHERE nspname !~ '^(pg_|(information_schema|aegis|aegis_migrate|repack)$)' ORDER BY 1"""
_SEND_AGAIN = (
    "If the back-fill has ended, then run `aegis-migrate backfill`, to send what was missed."
)
_FIT = "a replica identity that holds the columns of its row filter, and that is in its column list"


def for_updates(db: Database, targets: Sequence[Target]) -> Iterator[Finding]:
    """What must hold before we update every row of one table."""
    table = targets[0].table
    for entry in publications.entries(db, table):
        carried = [target for target in targets if entry.carries(target)]
        if carried:
            yield _subscribers_need_column(db, entry, carried)
        if entry.is_for_all_tables:
            yield _publishes_ours(db, entry, table)
        if carried or "update" in entry.actions:
            yield from _replica_identity(db, entry, table)
    yield from gaps(db, targets, _NEW, _SEND_AGAIN)
    if db.value(f"SELECT count(*) FROM pg_subscription_rel WHERE srrelid IN {TREE}", table.sql):
        yield Finding.of(
            "subscription",
            table,
            f"{table} is filled by a subscription, which stops when a published column is dropped.",
            "Migrate the publisher instead: dual-write on both sides can lose updates.",
        )


def _subscribers_need_column(db: Database, entry: Entry, targets: Sequence[Target]) -> Finding:
    table = targets[0].table
    changes = [
        f"ADD COLUMN IF NOT EXISTS {catalog.quote_ident(db, target.new_column)} bytea"
        + f", ALTER COLUMN {catalog.quote_ident(db, target.column)} DROP NOT NULL"
        * target.source.has_column
        for target in targets
    ]
    return Finding.of(
        "publication",
        table,
        f"{table} is in the publication {entry.publication_sql}. A subscriber without the new "
        "column stops, and each one receives every row once more.",
        run(
            "First run this on every subscriber, for the parent if the table is a partition there:",
            f"ALTER TABLE {entry.table_sql} {', '.join(changes)};",
            rest="Drop the legacy column there last. To read the new one, a subscriber needs "
            "aegis.keys and the root key.",
        ),
    )


def _publishes_ours(db: Database, entry: Entry, table: Relation) -> Finding:
    name, schemas = entry.publication_sql, ", ".join(db.column(_USER_SCHEMAS))
    options = f"{_publish(entry.actions)}, publish_via_partition_root = {entry.is_via_root}"
    create = f"CREATE PUBLICATION {name} FOR TABLES IN SCHEMA {schemas} WITH ({options});"
    return Finding.of(
        "publication",
        table,
        f"The publication {name} is FOR ALL TABLES, so it also publishes ours, in aegis and "
        "aegis_migrate. A subscriber that lacks those stops.",
        run(
            "To publish only your schemas, run:",
            f"BEGIN; DROP PUBLICATION {name}; {create} COMMIT;",
        ),
    )


def _publish(actions: Sequence[str]) -> str:
    return f"publish = {literal(', '.join(actions))}"


def _replica_identity(db: Database, entry: Entry, table: Relation) -> Iterator[Finding]:
    for each in publications.identities(db, entry.publication, table):
        if not each.is_asked_for or (each.has_key and each.fits):
            continue
        leaf, name = each.table, "replica-identity"
        remedy = run(
            "Give it a primary key, and run:", f"ALTER TABLE {leaf} REPLICA IDENTITY DEFAULT;"
        )
        if each.has_key:
            how = f"an identity that does not fit {entry.publication_sql}, so it can't be updated"
            remedy = Remedy(f"Give it {_FIT}.")
        elif each.allows_updates:
            name = "replica-identity-full"
            how = (
                "REPLICA IDENTITY FULL. A subscriber finds rows by all their columns, and so "
                "silently skips updates after a rollback of dual-write"
            )
        else:
            how = "no replica identity that it can use, so it can't be updated"
        yield Finding.of(name, leaf, f"{leaf} is published with {how}.", remedy)


def gaps(db: Database, targets: Sequence[Target], column: ColumnOf, then: str) -> Iterator[Finding]:
    """They block dual-write, since the back-fill passes over the rows that the trigger filled."""
    for entry, carried in publications.carrying(db, targets):
        columns, table = [*map(column, carried)], carried[0].table
        if not (gap := publications.gap(entry, columns)):
            continue
        text, sql = "", list[str]()
        if not all(map(entry.lists, columns)):
            text, sql = "Once the table has that column, ", [entry.relist_sql(db, columns)]
        if "update" not in entry.actions:
            actions = _publish([*entry.actions, "update"])
            sql.append(f"ALTER PUBLICATION {entry.publication_sql} SET ({actions});")
            found = publications.identities(db, entry.publication, table)
            if unfit := ", ".join(each.table for each in found if not each.allows_updates):
                first = f"First give each of {unfit} {_FIT}, or its updates will fail."
                text = f"{first} {text or 'Then '}"
        yield Finding.of(
            "publication-gap",
            table,
            f"The publication {gap}, so its subscribers would not get the values that we write.",
            run(f"{text}run:" if text else "Run:", *sql, rest=then),
            phase=2,
        )


def against_drop(db: Database, targets: Sequence[Target]) -> Iterator[Finding]:
    """PostgreSQL drops no column that a column list or a row filter names."""
    yield from _naming(db, targets, _LEGACY, _NEW, "`drop`", phase=5)


def against_rollback(db: Database, targets: Sequence[Target]) -> Iterator[Finding]:
    yield from _naming(db, targets, _NEW, _LEGACY, "this rollback", phase=1)


def _naming(
    db: Database,
    targets: Sequence[Target],
    going: ColumnOf,
    staying: ColumnOf,
    step: str,
    phase: int,
) -> Iterator[Finding]:
    for table, of_table in by_table(targets).items():
        for entry in publications.entries(db, table):
            listed = [target for target in of_table if going(target) in (entry.columns or ())]
            if named := [target for target in of_table if going(target) in entry.filtered_by]:
                part = "row filter"
                remedy = Remedy(
                    f"No filter can open a sealed value. Before {step}, filter by other columns, "
                    f"with ALTER PUBLICATION {entry.publication_sql} SET TABLE."
                )
            elif named := listed:
                part, kept = "column list", [*map(staying, listed)]
                sql = entry.relist_sql(db, kept, [*map(going, listed)])
                is_stale = staying is _LEGACY and not all(map(entry.lists, kept))
                rest = "Then copy the table anew on each subscriber." if is_stale else ""
                remedy = run(f"Just before {step}, run:", sql, rest=rest)
            else:
                continue
            yield Finding.of(
                "dependent",
                f"publication {entry.publication_sql}",
                f"The {part} of {entry.table_sql} in the publication {entry.publication_sql} has "
                f"{', '.join(map(going, named))}, which {step} removes.",
                remedy,
                phase=phase,
            )


def private_column(db: Database, targets: Sequence[Target], is_rebuild: bool) -> Iterator[Finding]:
    """A subscriber matches columns by name, and we can't see which it has."""
    for entry, carried in publications.carrying(db, targets):
        before, after = [], []
        for target in carried:
            own, private = (
                catalog.quote_ident(db, n) for n in (target.column, target.rehearsal_column)
            )
            alter = f"ALTER TABLE {entry.table_sql}"
            if is_rebuild:
                drop = f"DROP COLUMN IF EXISTS {own}, DROP COLUMN IF EXISTS {private}"
                before.append(f"{alter} {drop}, ADD COLUMN {private} {target.column_type};")
                after.append(f"{alter} RENAME COLUMN {private} TO {own};")
            elif entry.lists(target.column):
                after.append(f"{alter} RENAME COLUMN {own} TO {private};")
        table, name = carried[0].table, entry.publication_sql
        if before:
            yield Finding.of(
                "private-column",
                table,
                f"A rebuild fills the legacy column of {table} under a private name, and a "
                f"subscriber to {name} stops without a column of that name.",
                run("First run this on each that has caught up:", *before),
            )
        if after:
            yield Finding.of(
                "private-column",
                table,
                f"The {'rebuild' if is_rebuild else 'rehearsal'} renames the legacy column of "
                f"{table}, and a subscriber to {name} then stops until it does too.",
                run(
                    "After that rename, run this on each that has caught up or has stopped at it:",
                    *after,
                    rest="" if is_rebuild else "If you call the drop off, rename it back likewise.",
                ),
            )
