"""Records where a finished migration's columns are, or that their table was dropped."""

from aegis_migrate.checks import finding
from aegis_migrate.checks.locks import unfinished_step
from aegis_migrate.database.connection import Database
from aegis_migrate.errors import GateError, UsageError
from aegis_migrate.locking import advisory
from aegis_migrate.playbook.model import Playbook
from aegis_migrate.schema import locating, state_store, tracking
from aegis_migrate.schema.facts import DECLARED_DROPPED
from aegis_migrate.schema.history import History
from aegis_migrate.schema.resolve import resolve
from aegis_migrate.schema.state import State
from aegis_migrate.schema.target import Target


def locate(db: Database, playbook: Playbook, state: State) -> State:
    """Marks each column where the catalog shows it, or else where the playbook says it is."""
    finding.enforce(unfinished_step(state), 1)
    if not state.was_dropped:
        raise GateError(
            f"{state.name} is in {state}. Only a finished migration follows a rename.",
            "Give the table and its columns their names back until `aegis-migrate drop` is done.",
        )
    found = resolve(db, playbook, state, confirmed=True)
    locating.record(db, state, found, History(db, playbook))
    return state_store.load(db, state.name)


def follow_playbook(db: Database, playbook: Playbook, state: State) -> None:
    """Records a lost column's new name, if the playbook was edited to give one."""
    lost = {t.slug for t in state.targets if t.lost and not tracking.is_declared_dropped(state, t)}
    if not lost:
        return
    try:
        found = tuple(resolve(db, playbook, state))
    except UsageError:  # it names no table, so the column stays lost and is reported as that
        return
    if any(target.slug in lost and not target.lost for target in found):
        locating.record(db, state, found, History(db, playbook))


def missing_columns(db: Database, table: str) -> list[tuple[str, Target]]:
    """The columns of `table` that can't be found, in any migration, with that migration's name."""
    missing = [
        (state.name, target)
        for state in state_store.load_parts(db)
        for target in state.targets
        if not tracking.has_column(db, target)
    ]
    named = [each for each in missing if table in (str(each[1].table), each[1].table.name)]
    if len({target.table for _, target in named}) != 1:
        tables = ", ".join(sorted({str(target.table) for _, target in missing}))
        raise UsageError(
            f"{table} does not name one migrated table whose new column is missing.",
            f"Name one of: {tables}." if tables else "Every migrated column is in its place.",
        )
    return named


def declare_dropped(db: Database, history: History, dropped: list[tuple[str, Target]]) -> None:
    with db.transaction():
        for migration, target in dropped:
            db.execute(advisory.migration(migration))
            state = state_store.load(db, migration)
            declared = {**state.fact(DECLARED_DROPPED), target.slug: state.epoch}
            state_store.remember(db, state, DECLARED_DROPPED.to(declared))
        history.record("keys locate --dropped", columns=[str(target) for _, target in dropped])
