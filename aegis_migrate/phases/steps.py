"""The two kinds of step, and the runner that executes or prints them."""

import logging
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import Enum

from aegis_migrate.database import ddl, locks
from aegis_migrate.database import state as state_store
from aegis_migrate.database.quoting import Relation, literal
from aegis_migrate.database.state import State
from aegis_migrate.database.target import Target, by_table
from aegis_migrate.errors import Stale
from aegis_migrate.phases.session import Session

log = logging.getLogger(__name__)


class Stops(Enum):
    """Which runs a change deletes. Their workers stop, and no write of theirs lands after it."""

    NOTHING = "false"
    WORKERS = "(job <> 'fill' OR finished_at IS NULL)"
    WORKERS_AND_PROGRESS = "true"


@dataclass(frozen=True)
class Change:
    """DDL and the state that describes it, in one transaction."""

    event: str
    summary: str
    after: State
    statements: Sequence[str] = ()
    tables: Sequence[Relation] = ()  # locked against everything, within the budget
    notes: Mapping[str, object] = field(default_factory=dict)  # merged into the state's
    stops: Stops = Stops.NOTHING
    is_rollback: bool = False
    last_look: Callable[[], None] | None = None  # runs once no other DDL can come between


@dataclass(frozen=True)
class Task:
    """Work or a check that blocks no query and is safe to repeat."""

    summary: str
    run: Callable[[], object]
    sql: Sequence[str] = ()  # shown by a dry run


Step = Change | Task


def tables_of(targets: Iterable[Target]) -> list[Relation]:
    return list(by_table(targets))


def for_each(targets: Iterable[Target], *builders: Callable[[Target], Sequence[str]]) -> list[str]:
    return [statement for target in targets for build in builders for statement in build(target)]


def execute(session: Session, steps: Iterable[Step]) -> None:
    for step in steps:
        log.info("%s", step.summary)
        if isinstance(step, Task):
            step.run()
        else:
            _commit(session, step)


def _commit(session: Session, change: Change) -> None:
    db, before, name = session.db, session.state, session.playbook.name
    after = replace(
        change.after, revision=before.revision + 1, epoch=before.epoch + change.is_rollback
    )

    def claim_the_state() -> None:
        db.execute(locks.migration(name))
        query = "SELECT revision FROM aegis_migrate.migrations WHERE name = $1"
        if (db.value(query, name) or 0) != before.revision:
            raise Stale

    def under_weak_lock() -> None:
        if change.last_look:
            change.last_look()
        # Also keeps a run from being opened on the strength of the state that we replace.
        db.execute(locks.fence(name))
        runs = f"migration = {literal(name)} AND {change.stops.value}"
        db.execute(f"DELETE FROM aegis_migrate.runs WHERE {runs}")

    details = {"from": str(before), "to": str(after)}
    script = "".join(f"{statement};\n" for statement in change.statements)
    statements = [
        *change.statements,
        state_store.save_sql(before, after, change.notes),
        *session.history_sql(change.event, details, script),
    ]
    ddl.run(db, session.playbook, change.tables, statements, claim_the_state, under_weak_lock)
    session.state = state_store.load(db, name)
    if session.state.revision != after.revision:
        raise Stale


def script(session: Session, steps: Iterable[Step]) -> Iterator[str]:
    """The steps as SQL, with comments for what is not SQL."""
    for step in steps:
        yield f"-- {step.summary}"
        if isinstance(step, Task):
            yield from (f"{statement};" for statement in step.sql)
        elif step.statements:
            locking = []
            if step.tables:
                budget = session.playbook.cutover.lock_timeout
                locking = [ddl.weak_lock(step.tables), *ddl.strong_lock(step.tables, budget)]
            yield from (f"{each};" for each in ("BEGIN", *locking, *step.statements, "COMMIT"))
