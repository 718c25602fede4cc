"""Refuses a rollback that would remove something that the user's objects depend on."""

from collections.abc import Iterable

from aegis_migrate.database.connection import Database
from aegis_migrate.errors import GateError
from aegis_migrate.schema import dependents
from aegis_migrate.schema.state import State
from aegis_migrate.schema.target import Target


def refuse(db: Database, state: State, targets: Iterable[Target], readers_too: bool) -> None:
    """Removing the new column would fail on a view, and silently take an index along."""
    remedy = "Point it back at the legacy column or drop it, then run the rollback again."
    if state.new_is_master:
        first = "First run `aegis-migrate rollback --to 4`, which brings the legacy column back."
        remedy = f"{first} {remedy}"
    for target in targets:
        found = dependents.of_column(db, target, target.new_column)
        if readers_too and target.reader:
            found += dependents.of_function(db, target.reader_signature)
        if found:
            raise GateError(
                f"The {', '.join(map(str, found))} depends on the new column or the reader of "
                f"{target}, which this rollback removes.",
                remedy,
            )
