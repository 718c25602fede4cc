"""Records where a finished migration's columns are, or that their table was dropped."""

from dataclasses import replace

from aegis_migrate.database import locks, tracking
from aegis_migrate.database import state as state_store
from aegis_migrate.database.target import Target
from aegis_migrate.errors import GateError, Stale, UsageError
from aegis_migrate.phases.session import Session
from aegis_migrate.preflight import finding
from aegis_migrate.preflight.locks import unfinished_step
from aegis_migrate.preflight.resolve import resolve


def locate(session: Session) -> tuple[Target, ...]:
    """Marks each column where the catalog shows it, or else where the playbook says it is."""
    state = session.state
    finding.enforce(unfinished_step(state), 1)
    if state.phase != 5:
        raise GateError(
            f"{state.name} is in {state}. Only a finished migration follows a rename.",
            "Give the table and its columns their names back until `aegis-migrate drop` is done.",
        )
    record(session, tuple(resolve(session.db, session.playbook, state, confirmed=True)))
    return session.state.targets


def follow_playbook(session: Session) -> None:
    """Records a lost column's new name, if the playbook was edited to give one."""
    state = session.state
    lost = {t.slug for t in state.targets if t.lost and not tracking.is_declared_dropped(state, t)}
    if not lost:
        return
    try:
        found = tuple(resolve(session.db, session.playbook, state))
    except UsageError:  # it names no table, so the column stays lost and is reported as that
        return
    if any(target.slug in lost and not target.lost for target in found):
        record(session, found)


def record(session: Session, found: tuple[Target, ...]) -> None:
    db, state = session.db, session.state
    present = {target.slug: target for target in found if not target.lost}
    targets = tuple(present.get(target.slug, target) for target in state.targets)
    after = replace(state, revision=state.revision + 1, targets=targets)
    statements = [each for target in present.values() for each in tracking.mark(target)]
    with db.transaction(lock_timeout=f"{session.playbook.cutover.lock_wait * 1000:.0f}ms"):
        db.execute(locks.migration(state.name))
        if state_store.load(db, state.name).revision != state.revision:
            raise Stale
        for statement in (*statements, state_store.save_sql(state, after, tracking.MARKED)):
            db.execute(statement)
        places = {t.stable_name: f"{t.table}.{t.new_column}" for t in present.values()}
        session.record("keys locate", "".join(f"{each};\n" for each in statements), columns=places)
    session.state = after


def to_declare_dropped(session: Session, table: str) -> list[tuple[str, Target]]:
    """The columns of `table` that can't be found, in any migration, with that migration's name."""
    missing = [
        (state.name, target)
        for state in state_store.load_all(session.db)
        for target in (state.targets if state.phase else ())
        if not tracking.has_column(session.db, target)
    ]
    named = [each for each in missing if table in (str(each[1].table), each[1].table.name)]
    if len({target.table for _, target in named}) != 1:
        tables = ", ".join(sorted({str(target.table) for _, target in missing}))
        raise UsageError(
            f"{table} does not name one migrated table whose new column is missing.",
            f"Name one of: {tables}." if tables else "Every migrated column is in its place.",
        )
    return named


def declare_dropped(session: Session, columns: list[tuple[str, Target]]) -> None:
    db = session.db
    with db.transaction():
        for migration, target in columns:
            db.execute(locks.migration(migration))
            state = state_store.load(db, migration)
            declared = state.notes.get("declared_dropped", {}) | {target.slug: state.epoch}
            state_store.note(db, state, "declared_dropped", declared)
        session.record("keys locate --dropped", columns=[str(target) for _, target in columns])
