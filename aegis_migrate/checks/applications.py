"""What adding and dropping a column does to the SQL around it. The user must fix these."""

from collections.abc import Collection, Iterator

from aegis_migrate.checks import row_copies, user_triggers
from aegis_migrate.checks.dependents import how_to_rewrite
from aegis_migrate.checks.finding import Finding
from aegis_migrate.checks.row_copies import Layouts, Stage
from aegis_migrate.checks.usersql import routines, statements
from aegis_migrate.checks.usersql.routines import Routine
from aegis_migrate.checks.usersql.statements import Statement
from aegis_migrate.checks.usersql.tables import Tables
from aegis_migrate.checks.usersql.usage import Answer
from aegis_migrate.database import hosting
from aegis_migrate.database.connection import Database
from aegis_migrate.database.quoting import Relation
from aegis_migrate.playbook.model import Cutover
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
NAME_THE_COLUMNS = (
    "Before the drop, name the columns that are needed, or take the legacy one out, as in "
    "to_jsonb(t) - 'column'."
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
        self.names = Tables.of(db, targets)
        self.layouts = Layouts.of(self.names, targets)
        self.routines = routines.scan(db, self.names)
        self.enabled = [r for r in self.routines if not r.trigger or r.trigger.is_enabled]

    def row_copies(self) -> Iterator[Finding]:
        return row_copies.findings(self.layouts, self.enabled, self.targets)


def findings(
    db: Database, code: UserCode, cutover: Cutover, unseen_sql_risk: str
) -> Iterator[Finding]:
    layouts, found, targets = code.layouts, code.routines, code.targets
    seen = statements.application_statements(db, code.names, cutover.replicas)
    yield from user_triggers.naming_legacy_column(db, found, targets)
    yield from user_triggers.calling_reader(db, code.enabled, _with_kept_values(db, targets))
    yield from _positional(db, layouts, found, seen.statements, cutover.quiet)
    yield from _select_star(db, layouts, seen.statements)
    users = [(each.label, each.usage) for each in found]
    users += [(str(each), each.usage) for each in seen.statements]
    stars = {str(each) for each in seen.statements if layouts.moved(each.returns)}
    for target in targets:
        answers = [(name, used.answer((target.table, target.column))) for name, used in users]
        # Stars and copies of rows have findings of their own.
        told = stars | {n for n, u in users for c in u.copies if target.table in c.source + c.into}
        named = [name for name, answer in answers if answer is Answer.BY_NAME]
        by_row = [name for name, answer in answers if answer is Answer.BY_ROW and name not in told]
        if named:
            yield Finding.of(
                "legacy-users",
                target,
                f"These name {target}, and will fail after the drop: {_some(named)}.",
                f"Rewrite them before the drop. {how_to_rewrite(db, target)}",
            )
        if by_row:
            message = f"These use {target} as part of a whole row: {_some(by_row)}."
            yield Finding.of("whole-row", target, message, NAME_THE_COLUMNS)
    for spot in seen.blind_spots:
        message = f"The application's SQL was not searched in full: {spot.cause}.{unseen_sql_risk}"
        yield Finding.of("statements", "", message, spot.remedy)
    yield from _GENERAL


def _with_kept_values(db: Database, targets: Collection[Target]) -> list[Target]:
    if not db.has_relation("aegis_migrate", "kept"):
        return []
    query = "SELECT true FROM aegis_migrate.kept WHERE target = $1 LIMIT 1"
    return [each for each in targets if db.value(query, each.slug)]


def _positional(
    db: Database, layouts: Layouts, found: list[Routine], seen: list[Statement], quiet: float
) -> Iterator[Finding]:
    """What `row_copies` does not judge. It blocks the first step that shifts its positions."""
    copies = [
        (each.label, copy)
        for each in found
        for copy in each.usage.copies
        if layouts.is_unknown(copy) and not layouts.is_unchecked(copy)
    ]
    copies += [(str(e), copy) for e in seen for copy in e.usage.copies]
    users: dict[tuple[Relation, int], dict[str, None]] = {}
    for name, copy in copies:
        stage = Stage.ADDED if layouts.is_unknown(copy) else layouts.misfit(copy)
        for table in layouts.moved(copy.source + copy.into) if stage else ():
            phase = layouts.next_change(table) if stage is Stage.ADDED else 5
            users.setdefault((table, phase), {})[name] = None
    seeds = {str(each) for each in seen if _is_seed(each, quiet)}
    for (table, phase), names in users.items():
        if in_use := [name for name in names if name not in seeds]:
            yield _by_position(db, table, in_use, "Once those change", phase)
        if once := [name for name in names if name in seeds]:
            yield Finding.of(
                "positional-seed",
                table,
                f"These ran once, and rely on the order of {table}'s columns: {_some(once)}.",
                "Name the columns there before you run one again.",
            )


def against_rollback(
    db: Database, targets: Collection[Target], quiet: float, to: int
) -> Iterator[Finding]:
    """PostgreSQL can only add a column last, so a rebuilt one never gets its old place back."""
    layouts = Layouts.of(Tables.of(db, targets), targets)
    stages = [Stage.REBUILT] * any(map(layouts.lacks_legacy, layouts.moves))
    stages += [Stage.UNDONE] * (to == 0 and any(map(layouts.is_reordered, layouts.moves)))
    if not stages:
        return
    seen = statements.application_statements(db, layouts.names).statements
    users = [(str(each), each.usage) for each in seen if not _is_seed(each, quiet)]
    if to == 0:  # the rebuild has a check of its own for these
        users += [(each.label, each.usage) for each in routines.scan(db, layouts.names)]
    for table in layouts.moves:
        if names := [
            name
            for name, usage in users
            for copy in usage.copies
            if table in copy.source + copy.into and layouts.is_shifted(copy, stages)
        ]:
            when = "A rebuilt column comes last in the table, so after this rollback"
            yield _by_position(db, table, list(dict.fromkeys(names)), when, 5)


def _by_position(db: Database, table: Relation, users: list[str], when: str, phase: int) -> Finding:
    return Finding.of(
        "positional-sql",
        table,
        f"These rely on the order or number of {table}'s columns, through * or a missing column "
        f"list: {_some(users)}. {when}, they fail or put values in the wrong columns.",
        _name_the_columns(db),
        phase=phase,
    )


def _is_seed(statement: Statement, quiet: float) -> bool:
    """It ran once, as a bulk load or a while ago. The `readers` gate would see it run again."""
    is_recent = statement.age is not None and statement.age < quiet
    return statement.calls == 1 and (statement.rows > 1 or not is_recent)


def _name_the_columns(db: Database) -> str:
    return (
        f"Name the columns there, and have {hosting.administrator(db)} clear each old entry with "
        "pg_stat_statements_reset(0, 0, queryid)."
    )


def _select_star(db: Database, layouts: Layouts, seen: list[Statement]) -> Iterator[Finding]:
    """pg_stat_statements does not say whether a statement is prepared."""
    for table in layouts.moves:
        if not (found := [each for each in seen if table in each.returns]):
            continue
        message = f"These return all of {table}'s columns: {_some([*map(str, found)])}. "
        remedy = f"{_name_the_columns(db)} {_RECOVERY}"
        if all(each.calls < _PREPARED_AFTER for each in found):
            yield Finding.of("select-star-seen", table, message + _STAYS_BROKEN, remedy)
        else:
            phase = layouts.next_change(table)
            yield Finding.of("select-star", table, message + _STAYS_BROKEN, remedy, phase=phase)


def _some(names: list[str]) -> str:
    return ", ".join(names[:5]) + (f" and {len(names) - 5} more" if len(names) > 5 else "")
