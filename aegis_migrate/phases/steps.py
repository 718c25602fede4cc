"""The two kinds of step, and the runner that executes or prints them."""

import logging
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import Enum

from aegis_migrate.database import state as state_store
from aegis_migrate.database.quoting import Relation, literal
from aegis_migrate.database.state import State, Unfinished
from aegis_migrate.database.target import Target
from aegis_migrate.errors import GateError, Stale
from aegis_migrate.locking import ddl
from aegis_migrate.phases.parts import Part, PartQueue
from aegis_migrate.phases.session import Session

log = logging.getLogger(__name__)


class Stops(Enum):
    """Which runs a change deletes. Their workers stop, and no write of theirs lands after it."""

    NOTHING = "false"
    WORKERS = "(job <> 'fill' OR finished_at IS NULL)"
    WORKERS_AND_PROGRESS = "true"


@dataclass(frozen=True)
class Change:
    """DDL and the state that describes it.

    It is one transaction where that is brief. With many partitions or busy tables its parts are
    spread over several, and the state then says which parts are left.
    """

    event: str
    summary: str
    after: State
    parts: Sequence[Part] = ()  # each needs its table's exclusive lock
    statements: Sequence[str] = ()  # these lock no table, and go with the last transaction
    notes: Mapping[str, object] = field(default_factory=dict)  # merged into the state's
    stops: Stops = Stops.NOTHING
    is_rollback: bool = False
    # Runs in each transaction, for its targets, once no other DDL can come between.
    last_look: Callable[[Sequence[Target]], None] | None = None
    midway: State | None = None  # stored between transactions, in place of the state before
    starts_over: bool = False  # if it is cut short, so that what is left needs no record

    @property
    def tables(self) -> list[Relation]:
        return _tables(self.parts)


@dataclass(frozen=True)
class Task:
    """Work or a check that blocks no query and is safe to repeat."""

    summary: str
    run: Callable[[], object]
    sql: Sequence[str] = ()  # shown by a dry run
    scans: Sequence[
        Relation
    ] = ()  # held against other DDL while it runs, but never against queries


Step = Change | Task


def for_each(targets: Iterable[Target], *builders: Callable[[Target], Sequence[str]]) -> list[str]:
    return [statement for target in targets for build in builders for statement in build(target)]


def execute(session: Session, steps: Iterable[Step]) -> None:
    for step in steps:
        log.info("%s", step.summary)
        if isinstance(step, Task):
            step.run()
        else:
            _apply(session, step)


def _queue(session: Session, change: Change) -> PartQueue:
    unfinished = session.state.unfinished
    parts = change.parts
    if unfinished and unfinished.event == change.event:
        parts = [part for part in parts if unfinished.is_left(part.target, part.number)]
    return PartQueue(session.db, parts)


def _apply(session: Session, change: Change) -> None:
    queue, revision = _queue(session, change), session.state.revision
    if change.parts:
        session.warn_of_unlisted_standbys()
    while True:
        batch = queue.next_batch()
        began = time.monotonic()
        try:
            _commit(session, change, batch, queue)
        except ddl.Crowded:
            log.info("The tables are never free at the same time. Taking them one by one.")
            queue.take_tables_singly()
            continue
        except GateError as error:
            done = "This step changed nothing."
            if session.state.unfinished or session.state.revision != revision:
                done = "The step is partly done. That is safe, and it can be rolled back."
            raise GateError(error.cause, f"{error.remedy} {done}".strip()) from None
        if not queue.remove(batch):
            return
        if set(_tables(batch)) & set(_tables(queue.next_batch())):
            time.sleep(time.monotonic() - began)  # the queries that we held up catch up


def _commit(session: Session, change: Change, batch: Sequence[Part], queue: PartQueue) -> None:
    db, before, name = session.db, session.state, session.playbook.name
    left = queue.left_after(batch)
    statements = [statement for part in batch for statement in part.statements]
    if left:
        unfinished = None if change.starts_over else Unfinished(change.event, left)
        after = replace(change.midway or before, unfinished=unfinished)
    else:
        after = replace(change.after, unfinished=None)
        statements += change.statements
    after = replace(after, revision=before.revision + 1, epoch=before.epoch + change.is_rollback)
    event = f"{change.event} (in part)" if left else change.event
    details = {"from": str(before), "to": str(after)}
    runs = f"migration = {literal(name)} AND {change.stops.value}"
    overridden = set(session.overridden)

    def recheck() -> None:
        # An override that an earlier attempt recorded was rolled back with it.
        session.overridden = set(overridden)
        if change.last_look:
            change.last_look(list(dict.fromkeys(part.target for part in batch)))

    transaction = ddl.Transaction(
        _tables(batch),
        [
            *statements,
            state_store.save_sql(before, after, change.notes),
            *session.history_sql(event, details, "".join(f"{each};\n" for each in statements)),
        ],
        before.revision,
        recheck,
        # Even if it deletes nothing, its fence keeps a run from opening on the old state.
        f"DELETE FROM aegis_migrate.runs WHERE {runs}",
        queue.is_divisible(batch),
    )
    try:
        ddl.run(db, session.playbook, transaction)
    except BaseException:
        session.overridden = overridden
        raise
    session.state = state_store.load(db, name)
    if session.state.revision != after.revision:
        raise Stale


def batches(session: Session, change: Change) -> Iterator[list[Part]]:
    """The parts of each transaction, if no table turns out to be busy."""
    queue = _queue(session, change)
    while batch := queue.next_batch():
        yield batch
        queue.remove(batch)


def script(session: Session, steps: Iterable[Step]) -> Iterator[str]:
    """The steps as SQL, with comments for what is not SQL."""
    budget = session.playbook.cutover.lock_timeout
    for step in steps:
        yield f"-- {step.summary}"
        if isinstance(step, Task):
            yield from (f"{statement};" for statement in step.sql)
            continue
        transactions = [
            [
                ddl.weak_lock(_tables(batch)),
                *ddl.strong_lock(_tables(batch), budget),
                *(statement for part in batch for statement in part.statements),
            ]
            for batch in batches(session, step)
        ] or [[]]
        transactions[-1] += step.statements
        for statements in filter(None, transactions):
            yield from (f"{each};" for each in ("BEGIN", *statements, "COMMIT"))


def _tables(parts: Iterable[Part]) -> list[Relation]:
    return sorted({part.target.table for part in parts})
