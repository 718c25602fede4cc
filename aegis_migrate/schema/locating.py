"""Records where a finished migration's columns are, and marks them so that they are followed."""

from collections.abc import Iterable
from dataclasses import replace

from aegis_migrate.database.connection import Database
from aegis_migrate.errors import Stale
from aegis_migrate.locking import advisory
from aegis_migrate.schema import state_store, tracking
from aegis_migrate.schema.facts import HAS_MARKERS
from aegis_migrate.schema.history import History
from aegis_migrate.schema.state import State
from aegis_migrate.schema.target import Target


def record(db: Database, state: State, found: Iterable[Target], history: History) -> None:
    present = {target.slug: target for target in found if not target.lost}
    targets = tuple(present.get(target.slug, target) for target in state.targets)
    after = replace(state, revision=state.revision + 1, targets=targets)
    statements = [each for target in present.values() for each in tracking.mark(target)]
    with db.transaction(lock_timeout=f"{history.playbook.cutover.lock_wait * 1000:.0f}ms"):
        db.execute(advisory.migration(state.name))
        if state_store.load(db, state.name).revision != state.revision:
            raise Stale
        for statement in (*statements, state_store.save_sql(state, after, [HAS_MARKERS.to(True)])):
            db.execute(statement)
        places = {t.stable_name: f"{t.table}.{t.new_column}" for t in present.values()}
        history.record("keys locate", "".join(f"{each};\n" for each in statements), columns=places)
