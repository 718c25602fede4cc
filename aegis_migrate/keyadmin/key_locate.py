"""Records where a finished migration's columns are, or that their table was dropped."""

from aegis_migrate.checks import finding
from aegis_migrate.checks.locks import unfinished_step
from aegis_migrate.errors import GateError, UsageError
from aegis_migrate.locking import advisory
from aegis_migrate.migration.session import Session
from aegis_migrate.schema import locating, state_store, tracking
from aegis_migrate.schema.facts import DECLARED_DROPPED
from aegis_migrate.schema.resolve import resolve
from aegis_migrate.schema.target import Target


def locate(session: Session) -> tuple[Target, ...]:
    """Marks each column where the catalog shows it, or else where the playbook says it is."""
    state = session.state
    finding.enforce(unfinished_step(state), 1)
    if state.phase != 5:
        raise GateError(
            f"{state.name} is in {state}. Only a finished migration follows a rename.",
            "Give the table and its columns their names back until `aegis-migrate drop` is done.",
        )
    found = resolve(session.db, session.playbook, state, confirmed=True)
    locating.record(session.db, state, found, session.history)
    session.reload_state()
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
        locating.record(session.db, state, found, session.history)
        session.reload_state()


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
            db.execute(advisory.migration(migration))
            state = state_store.load(db, migration)
            declared = {**state.fact(DECLARED_DROPPED), target.slug: state.epoch}
            state_store.remember(db, state, DECLARED_DROPPED.to(declared))
        session.history.record(
            "keys locate --dropped", columns=[str(target) for _, target in columns]
        )
