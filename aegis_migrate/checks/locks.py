"""Whether our exclusive locks fit the server: its lock table, the lock budget, and its standbys."""

import math
from collections.abc import Collection, Iterator

import psycopg

from aegis_migrate.checks.finding import Finding, Remedy, run
from aegis_migrate.database import hosting
from aegis_migrate.database.connection import Database, Unreachable
from aegis_migrate.database.quoting import Relation
from aegis_migrate.locking import footprint, standbys
from aegis_migrate.playbook import durations
from aegis_migrate.playbook.model import Playbook
from aegis_migrate.schema.position import Position
from aegis_migrate.schema.state import State
from aegis_migrate.schema.target import Target, by_table


def findings(
    db: Database, playbook: Playbook, state: State, targets: Collection[Target]
) -> Iterator[Finding]:
    if state.position is Position.DROPPED:
        return
    yield from list(slots(db, targets, 1.0)) or slots(db, targets, footprint.OUR_SHARE_OF_SLOTS)
    yield from _hold_time(db, playbook, targets)
    if locks_a_table(playbook, state.position.next_phase):
        yield from unreachable_standbys(playbook)


def locks_a_table(playbook: Playbook, phase: int) -> bool:
    return phase not in (3, 4) or playbook.backfill.bypass is not None


def slots(db: Database, targets: Collection[Target], share: float) -> Iterator[Finding]:
    """A step must fit in `share` of the lock table. A rollback needs no more slots than that."""
    table, relations = _largest(db, targets)
    processes, slots_each = footprint.lock_table_size(db)
    needed, size = relations * footprint.SLOTS_PER_RELATION, processes * slots_each
    if needed > size * share:
        enough = math.ceil(2 * needed / processes)
        outcome = "fail, and could not be rolled back" if share == 1 else "leave few to spare"
        yield Finding.of(
            "lock-slots" if share == 1 else "lock-headroom",
            table,
            f"A step on {table} takes up to {needed:,} lock slots, and the server has {size:,}. It "
            f"would {outcome}. Queries of any table fail while no slot is free.",
            _more_slots(db, enough),
        )


def _more_slots(db: Database, enough: int) -> Remedy:
    order = "on each standby and then on the primary, and restart each."
    if where := hosting.where_to_set(db):
        return Remedy(f"Set max_locks_per_transaction to {enough}{where}, {order}")
    sql = f"ALTER SYSTEM SET max_locks_per_transaction = {enough};"
    return run("Have a superuser run:", sql, rest=order)


def _hold_time(db: Database, playbook: Playbook, targets: Collection[Target]) -> Iterator[Finding]:
    table, relations = _largest(db, targets)
    seconds, budget = footprint.hold_seconds(db, relations), playbook.cutover.lock_timeout
    if seconds > max(budget, 0.1):
        yield Finding.of(
            "lock-time",
            table,
            f"PostgreSQL repeats our DDL for each of the {relations - 1:,} partitions of {table}, "
            f"so queries will wait up to about {durations.show(seconds)} at a time, after the "
            f"{durations.show(budget)} that we may wait for the lock.",
            "If that is too long, choose a quiet time, or first detach unused partitions.",
        )


def _largest(db: Database, targets: Collection[Target]) -> tuple[Relation | None, int]:
    counts = footprint.relations(db, by_table(targets))
    return max(counts.items(), key=lambda pair: pair[1], default=(None, 0))


def unreachable_standbys(playbook: Playbook) -> Iterator[Finding]:
    for dsn in playbook.cutover.replicas:
        try:
            with standbys.connect(dsn) as standby:
                standby.value("SELECT count(*) FROM pg_locks")
        except (Unreachable, psycopg.Error):
            yield Finding.of(
                "standby-readers",
                standbys.replica_name(dsn),
                f"The replica {standbys.replica_name(dsn)} does not answer, so we can't wait for "
                "its readers before an exclusive lock.",
                "Make it reachable from here, or take it out of cutover.replicas.",
            )


def unfinished_step(state: State) -> Iterator[Finding]:
    if state.unfinished:
        yield Finding.of(
            "unfinished-step",
            state.name,
            f"{state.name} is in {state}.",
            f"Run `aegis-migrate {state.next_command}` to finish that step.",
        )
