"""Partitions that were detached during the migration, and so miss what is done to their table."""

import logging
from collections.abc import Callable, Iterator, Sequence

from aegis_migrate.database.quoting import Relation, ident, shown
from aegis_migrate.locking import ddl
from aegis_migrate.locking.locks import Lock
from aegis_migrate.migration.session import Session
from aegis_migrate.migration.steps import Task
from aegis_migrate.schema import state_store
from aegis_migrate.schema.target import Target

log = logging.getLogger(__name__)

_RENAME_LOCKS = (Lock.WEAK, Lock.EXCLUSIVE)  # on a detached table, if there is one
# Tables that stand alone, and have the columns $2 and all the other columns of $1.
_LOOKALIKES = """SELECT n.nspname, c.relname, pg_has_role(c.relowner, 'USAGE')
    FROM pg_class c JOIN pg_namespace n ON n.oid = c.relnamespace,
         pg_class parent, LATERAL (SELECT ARRAY(SELECT attname::text FROM pg_attribute
             WHERE attrelid = parent.oid AND attnum > 0 AND NOT attisdropped)) own (names)
    WHERE parent.oid = to_regclass($1) AND parent.relkind = 'p'
      AND c.oid IN (SELECT attrelid FROM pg_attribute WHERE attname = ($2::text[])[1])
      AND c.oid <> parent.oid AND c.relkind IN ('r', 'p') AND NOT c.relispartition
      AND c.relpersistence <> 't'
      AND ARRAY(SELECT attname::text FROM pg_attribute WHERE attrelid = c.oid) @> ($2 || ARRAY(
          SELECT name FROM unnest(own.names) name WHERE name <> ALL ($3)))
    ORDER BY 1, 2"""


def restore_names(session: Session, targets: Sequence[Target]) -> Task:
    """A table that left during a rehearsal or a rebuild still has the private column name."""

    def restore() -> None:
        for target in targets:
            old, new = target.rehearsal_column, target.column
            for table, is_ours in _lookalikes(session, target, [old, target.new_column]):
                rename = f"ALTER TABLE {table.sql} RENAME COLUMN {ident(old)} TO {ident(new)}"
                if is_ours:
                    log.info("Giving %s the column name %s back.", table, shown(new))
                    ddl.run(session.db, session.playbook, ddl.Transaction([table], [rename]))
                    session.history.record("detached partition renamed", rename, table=str(table))
                else:
                    log.warning("%s has the private name. Have its owner run: %s;", table, rename)

    return Task("Looking for partitions that were detached meanwhile.", restore, _RENAME_LOCKS)


def warn_after_drop(session: Session, targets: Sequence[Target]) -> Task:
    """Nothing kept such a table's columns in step, so only a verify can vouch for it."""

    def remedy(table: Relation, column: str) -> str:
        return "run `aegis-migrate rollback --to 4`, attach it, and run `aegis-migrate drop`."

    return _warning(session, {target: target.column for target in targets}, remedy)


def warn_after_rollback(session: Session, targets: Sequence[Target]) -> Task:
    def remedy(table: Relation, column: str) -> str:
        return f"first run: ALTER TABLE {table.sql} DROP COLUMN {ident(column)};"

    return _warning(session, {target: target.new_column for target in targets}, remedy)


def _warning(
    session: Session, removed: dict[Target, str], remedy: Callable[[Relation, str], str]
) -> Task:
    def warn() -> None:
        for target, column in removed.items():
            for table, _ in _lookalikes(session, target, [column, target.new_column]):
                log.warning(
                    "%s looks like a detached partition of %s, and still has the column %s. To "
                    "attach it again, %s",
                    *(table, target.table, shown(column), remedy(table, column)),
                )

    return Task("Looking for detached partitions.", warn)


def _lookalikes(
    session: Session, target: Target, columns: list[str]
) -> Iterator[tuple[Relation, bool]]:
    """Each table, and whether we may alter it. A table that is itself being migrated is not one."""
    db = session.db
    migrated = {
        t.table for state in state_store.load_all(db) if state.has_begun for t in state.targets
    }
    ours = [name for t in session.targets for name in (t.column, t.rehearsal_column, t.new_column)]
    for schema, name, is_ours in db.rows(_LOOKALIKES, target.table.sql, columns, ours):
        if (table := Relation(schema, name)) not in migrated:
            yield table, is_ours
