"""The two kinds of step, and the runner that executes or prints them."""

import logging
import math
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from enum import Enum
from functools import partial

from aegis_migrate.checks import modes as mode_checks
from aegis_migrate.database.quoting import Relation, literal
from aegis_migrate.errors import GateError, Stale
from aegis_migrate.locking import ddl, locks
from aegis_migrate.locking.locks import Lock
from aegis_migrate.migration.parts import Part, PartQueue
from aegis_migrate.migration.session import Session
from aegis_migrate.schema import state_store
from aegis_migrate.schema.facts import Unfinished, Update
from aegis_migrate.schema.position import Event
from aegis_migrate.schema.state import State
from aegis_migrate.schema.target import Target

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

    event: Event | str  # if it is cut short, an Event goes on, and any other starts over
    summary: str
    after: State
    parts: Sequence[Part] = ()  # each needs its table's exclusive lock
    statements: Sequence[str] = ()  # these lock no table, and go with the last transaction
    facts: Sequence[Update] = ()  # these go with every transaction, the first too
    stops: Stops = Stops.NOTHING
    is_rollback: bool = False
    # Runs in each transaction, for its targets, once no other DDL can come between.
    recheck: Callable[[Sequence[Target]], None] | None = None
    midway: State | None = None  # stored between transactions, in place of the state before

    @property
    def tables(self) -> list[Relation]:
        return _tables(self.parts)

    @property
    def locks(self) -> Sequence[Lock]:
        return locks.OF_DDL if self.parts else locks.OF_STATE_CHANGE


@dataclass(frozen=True)
class Task:
    """Work or a check that is safe to repeat, and does not move the state. It lists its locks."""

    summary: str
    run: Callable[[], object]
    locks: Sequence[Lock] = ()
    sql: Sequence[str] = ()  # shown by a dry run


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
    step, parts = session.state.unfinished, change.parts
    if step and step.event is change.event:
        parts = [p for p in parts if p.number >= step.next_parts.get(p.target.slug, math.inf)]
    return PartQueue(session.db, parts)


def _apply(session: Session, change: Change) -> None:
    queue, revision = _queue(session, change), session.state.revision
    if change.parts:
        mode = mode_checks.of_playbook(session.playbook)
        for warning in mode.unlisted_standbys(session.db, session.playbook):
            session.warn_once(str(warning))
    while True:
        batch, began = queue.next_batch(), time.monotonic()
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
            raise GateError(error.cause, f"{error.remedy} {done}".strip(), error.names) from None
        if not queue.remove(batch):
            return
        if set(_tables(batch)) & set(_tables(queue.next_batch())):
            time.sleep(time.monotonic() - began)  # the queries that we held up catch up


def _commit(session: Session, change: Change, batch: Sequence[Part], queue: PartQueue) -> None:
    before, left = session.state, queue.left_after(batch)
    statements = [statement for part in batch for statement in part.statements]
    if left:
        unfinished = Unfinished(change.event, left) if isinstance(change.event, Event) else None
        after = replace(change.midway or before, unfinished=unfinished)
    else:
        after = replace(change.after, unfinished=None)
        statements += change.statements
    after = replace(after, revision=before.revision + 1, epoch=before.epoch + change.is_rollback)
    event = f"{change.event} (in part)" if left else str(change.event)
    details = {"from": str(before), "to": str(after)}
    targets = list(dict.fromkeys(part.target for part in batch))
    runs = f"migration = {literal(before.name)} AND {change.stops.value}"
    transaction = ddl.Transaction(
        _tables(batch),
        [
            *statements,
            state_store.save_sql(before, after, change.facts),
            *session.history.sql(event, details, "".join(f"{each};\n" for each in statements)),
        ],
        revision=before.revision,
        recheck=change.recheck and partial(change.recheck, targets),
        # Even if it deletes nothing, its fence keeps a run from opening on the old state.
        stop_workers=f"DELETE FROM aegis_migrate.runs WHERE {runs}",
        is_divisible=queue.is_divisible(batch),
        around_attempt=session.overrides.in_transaction,
    )
    ddl.run(session.db, session.playbook, transaction)
    session.reload_state()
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
