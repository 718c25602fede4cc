"""What adding and dropping a column does to the SQL around it. The user must fix these."""

from collections.abc import Collection, Iterator

from aegis_migrate.checks import row_copies, user_triggers
from aegis_migrate.checks.dependents import how_to_rewrite
from aegis_migrate.checks.finding import Finding
from aegis_migrate.checks.row_copies import Layouts
from aegis_migrate.checks.usersql import routines, statements
from aegis_migrate.checks.usersql.routines import Routine
from aegis_migrate.checks.usersql.statements import Statement
from aegis_migrate.checks.usersql.table_names import TableNames
from aegis_migrate.checks.usersql.usage import Copy
from aegis_migrate.database import hosting
from aegis_migrate.database.connection import Database
from aegis_migrate.schema.target import Target

_PREPARED_AFTER = 5  # psycopg and JDBC prepare a statement once it has run this often
_STAYS_BROKEN = (
    'Adding or dropping a column fails a prepared SELECT * on the table with "cached plan must not '
    'change result type", and it keeps failing until it is prepared again. Some drivers never do '
    "that, and PgBouncer hands the broken statement to new clients too."
)
_RECOVERY = (
    "If one fails, have the application reconnect; behind PgBouncer, run RECONNECT on its console."
)
_GENERAL = (
    Finding.of(
        "prepared-select-star",
        "",
        f"{_STAYS_BROKEN} COPY or INSERT with no column list, INSERT ... SELECT * and NEW.* break "
        "for good.",
        f"Name the columns in such statements. {_RECOVERY}",
    ),
    Finding.of(
        "repeatable-read",
        "",
        "A worker's write can fail a REPEATABLE READ or SERIALIZABLE transaction that then "
        "writes the same row. Change-data-capture sees every row once more.",
        "Such transactions must retry on SQLSTATE 40001, as for any other writer.",
    ),
    Finding.of(
        "stale-legacy-write",
        "",
        "A model that maps both columns can undo its own change. Its first save makes our "
        "trigger update the legacy column. Its second writes the stale legacy value back, and "
        "that column wins.",
        'Unless dual_write is "application", the new version must not write the legacy column, '
        "not even unchanged.",
    ),
    Finding.of(
        "old-ciphertext",
        "",
        "After the drop, each old value stays in the heap until a rewrite, and in WAL "
        "archives and backups until they expire.",
        "`aegis-migrate reclaim` rewrites the heap. Guard the old passphrase like the backups.",
    ),
)


class UserCode:
    """The user's functions, triggers and rules that touch the migrated tables."""

    def __init__(self, db: Database, targets: Collection[Target]) -> None:
        self.targets = targets
        self.names = TableNames(db, {target.table for target in targets})
        self.layouts = Layouts.of(self.names, targets)
        self.routines = routines.scan(db, self.names)
        self.enabled = [r for r in self.routines if not r.trigger or r.trigger.is_enabled]

    def row_copies(self) -> Iterator[Finding]:
        return row_copies.findings(self.layouts, self.enabled, self.targets)


def findings(db: Database, code: UserCode, unseen_sql_risk: str) -> Iterator[Finding]:
    layouts, found, targets = code.layouts, code.routines, code.targets
    seen = statements.application_statements(db, code.names)
    yield from user_triggers.naming_legacy_column(db, found, targets)
    yield from user_triggers.calling_reader(db, code.enabled, _with_kept_values(db, targets))
    yield from _positional(layouts, found, seen.statements)
    yield from _select_star(db, layouts, seen.statements)
    users = [(each.label, each.usage) for each in found]
    users += [(str(each), each.usage) for each in seen.statements]
    for target in targets:
        if using := [name for name, used in users if (target.table, target.column) in used.columns]:
            yield Finding.of(
                "legacy-users",
                target,
                f"These name {target}, and will fail after the drop: {_some(using)}.",
                f"Rewrite them before the drop. {how_to_rewrite(db, target)}",
            )
    for spot in seen.blind_spots:
        message = f"The application's SQL was not searched in full: {spot.cause}.{unseen_sql_risk}"
        yield Finding.of("statements", "", message, spot.remedy)
    yield from _GENERAL


def _with_kept_values(db: Database, targets: Collection[Target]) -> list[Target]:
    if not db.has_relation("aegis_migrate", "kept"):
        return []
    query = "SELECT true FROM aegis_migrate.kept WHERE target = $1 LIMIT 1"
    return [each for each in targets if db.value(query, each.slug)]


def _positional(layouts: Layouts, found: list[Routine], seen: list[Statement]) -> Iterator[Finding]:
    """A statement that was seen may never run again, so it is not a blocker."""
    doubtful: list[tuple[str, Copy]] = [
        (each.label, copy)
        for each in found
        for copy in each.usage.copies
        if layouts.is_unknown(copy) and not layouts.is_unchecked(copy)
    ]
    doubtful += [(str(each), copy) for each in seen for copy in each.usage.copies]
    users: dict[str, dict[str, None]] = {}
    for name, copy in doubtful:
        if layouts.is_unknown(copy) or layouts.misfit(copy):
            for table in layouts.moved(copy.source + copy.into):
                users.setdefault(str(table), {})[name] = None
    for name, each in users.items():
        yield Finding.of(
            "positional-sql",
            name,
            f"These rely on the order or number of {name}'s columns, through * or a missing "
            f"column list: {_some(list(each))}.",
            "Name the columns there before `add-columns`.",
        )


def _select_star(db: Database, layouts: Layouts, seen: list[Statement]) -> Iterator[Finding]:
    """pg_stat_statements does not say whether a statement is prepared."""
    for table, moves in layouts.moves.items():
        if not (found := [each for each in seen if table in each.returns]):
            continue
        message = f"These return all of {table}'s columns: {_some([*map(str, found)])}. "
        remedy = (
            f"Name the columns there, and have {hosting.administrator(db)} clear each old entry "
            f"with pg_stat_statements_reset(0, 0, queryid). {_RECOVERY}"
        )
        if all(each.calls < _PREPARED_AFTER for each in found):
            yield Finding.of("select-star-seen", table, message + _STAYS_BROKEN, remedy)
        else:
            is_added = set(moves.values()) <= layouts.names.columns(table).keys()
            yield Finding.of(
                "select-star", table, message + _STAYS_BROKEN, remedy, phase=5 if is_added else 1
            )


def _some(names: list[str]) -> str:
    return ", ".join(names[:5]) + (f" and {len(names) - 5} more" if len(names) > 5 else "")
