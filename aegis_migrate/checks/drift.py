"""Whether our objects are still as the state says: another tool may have changed them."""

from collections.abc import Iterator

from aegis_migrate.checks.finding import Finding
from aegis_migrate.database import catalog, extension, indexes, plain, user_types
from aegis_migrate.database.catalog import TREE
from aegis_migrate.database.connection import Database
from aegis_migrate.database.quoting import ident, shown
from aegis_migrate.schema import (
    closing,
    domains,
    lookup_indexes,
    matcher,
    reader,
    state_store,
    tracking,
    triggers,
)
from aegis_migrate.schema.facts import OBJECTS_VERSION
from aegis_migrate.schema.state import State
from aegis_migrate.schema.target import Target

_REPAIR = "Run `aegis-migrate doctor --repair`; the next gate then verifies every row again."
LOCATE = (
    "Put its present `table` and `new_column` in the migration's playbook, and run "
    "`aegis-migrate keys locate`."
)


def missing_parts(db: Database, state: State, target: Target) -> Iterator[Finding]:
    """Drift that only the user can undo."""
    if not tracking.has_table(db, target):
        yield Finding.of(
            "drift",
            target,
            f"The table {target.table} was renamed or dropped"
            + f", or its column {shown(target.new_column)} was" * state.was_dropped
            + ".",
            f"{LOCATE if state.was_dropped else 'Give it its name back.'} "
            "If it is gone for good, take its columns out of the playbook; "
            "if it was the only one, run `aegis-migrate rollback --to 0 --override drift "
            "--reason ...`.",
        )
        return
    expected = {target.new_column: "bytea"}
    if state.has_legacy_column:
        expected[target.legacy_column] = target.column_type
    if (target.reader or state.has_legacy_column) and (gone := list(unusable_type(db, target))):
        yield from gone
        return
    for name, column_type in expected.items():
        facts = catalog.column(db, target.table, name)
        is_other = facts and name == target.legacy_column and facts.type != column_type
        if is_other and domains.is_domain(db, target):
            column_type = plain.base_type(db, column_type)  # a rebuild may have had to use it
        if facts is None or facts.type.split("(")[0] != column_type.split("(")[0]:
            yield Finding.of(
                "drift",
                target,
                f"The column {shown(name)} of {target.table} was renamed, dropped or retyped.",
                "Put it back. If the new column is gone, run `aegis-migrate rollback --to 0` and "
                "start again.",
            )


def unusable_type(db: Database, target: Target) -> Iterator[Finding]:
    kind = target.column_type
    if not user_types.exists(db, kind):
        message = f"The type {kind} of {target} was renamed or dropped."
        yield Finding.of("drift", target, message, "Give it its name back, or create it again.")
    elif target.reader and domains.is_domain(db, target) and user_types.refuses_null(db, kind):
        message = f"The domain {kind} has come to refuse NULL, so the reader of {target} fails."
        yield Finding.of("drift", target, message, "Undo that ALTER DOMAIN.")


def missing_tables(db: Database, state: State) -> dict[str, Finding]:
    """By their last known names."""
    return {
        str(target.table): next(missing_parts(db, state, target))
        for target in (state.targets if state.has_begun else ())
        if not tracking.has_table(db, target)
        and not (state.was_dropped and tracking.is_declared_dropped(state, target))
    }


def repairable(db: Database, state: State, target: Target) -> Iterator[Finding]:
    for name, function in triggers.expected(target, state).items():
        for table, exists in db.rows(
            f"""SELECT c.oid::regclass::text, t.oid IS NOT NULL FROM pg_class c
            LEFT JOIN pg_trigger t ON t.tgrelid = c.oid AND t.tgname = $2
            LEFT JOIN pg_proc p ON p.oid = t.tgfoid
            WHERE c.oid IN {TREE} AND (t.tgenabled = 'A' AND p.proname = $3) IS NOT TRUE
            ORDER BY c.relispartition, 1 LIMIT 1""",
            *(target.table.sql, name, function),
        ):
            what = "is changed, or no longer ENABLE ALWAYS" if exists else "is missing"
            yield Finding.of(
                "drift", table, f"Our trigger {shown(name)} on {table} {what}.", _REPAIR
            )
    if target.reader:
        source = db.value(
            "SELECT prosrc FROM pg_proc WHERE oid = to_regprocedure($1)", target.reader_signature
        )
        if _differs(state, source, reader.code(target, state, extension.home(db))):
            what = "is missing" if source is None else "was changed"
            if source and any(f"$1.{ident(old)}" in source for old in _old_names(target)):
                what = f"reads {shown(target.new_column)} by its old name"
            yield Finding.of(
                "drift",
                target,
                f"The reader {shown(target.reader)} of {target.table} {what}.",
                _REPAIR,
            )
    if target.matcher:
        query = "SELECT prosrc FROM pg_proc WHERE oid = to_regprocedure($1)"
        source = db.value(query, matcher.signature(target))
        is_old = source and state.fact(OBJECTS_VERSION) < state_store.VERSION
        if not is_old and source != matcher.code(target, state, extension.home(db)):
            what = "is missing" if source is None else "was changed, or uses an old name"
            yield Finding.of(
                "drift",
                target,
                f"The matcher {shown(target.matcher)} of {target.table} {what}.",
                _REPAIR,
            )
    if (
        state.seals_writes
        and state.mode.uses_extension
        and closing.is_held_closed(db, target) == state.is_open
    ):
        message = f"The new column of {target} should be {'open' if state.is_open else 'closed'}."
        yield Finding.of("drift", target, message, _REPAIR)
    yield from missing_indexes(db, state, target)


def _differs(state: State, source: str | None, expected: str) -> bool:
    return source is None or (source != expected and not state_store.has_old_functions(state))


def missing_indexes(db: Database, state: State, target: Target) -> Iterator[Finding]:
    """Before phase 4 this is no drift, since `flip` builds them."""
    for index in lookup_indexes.needed(target, state) if state.is_flipped else ():
        if not indexes.stands(db, target.table, index):
            name = shown(index.name)
            yield Finding.of(
                "drift", target, f"Our index {name} on {target.table} is missing.", _REPAIR
            )


def _old_names(target: Target) -> set[str]:
    return set(target.former_new_columns) - {target.new_column}


def findings(db: Database, state: State) -> Iterator[Finding]:
    for target in state.targets if state.has_begun else ():
        missing = list(missing_parts(db, state, target))
        if not (missing and state.was_dropped and tracking.is_declared_dropped(state, target)):
            yield from missing or repairable(db, state, target)
