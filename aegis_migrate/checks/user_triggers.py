"""The user's triggers that would come between the two columns, or break without the legacy one."""

from collections.abc import Collection, Iterator

from aegis_migrate.checks.dependents import how_to_rewrite
from aegis_migrate.checks.finding import Finding, Remedy, run
from aegis_migrate.checks.usersql import syntax
from aegis_migrate.checks.usersql.routines import Routine, Trigger
from aegis_migrate.checks.usersql.syntax import Node
from aegis_migrate.checks.usersql.tables import Tables
from aegis_migrate.database import catalog
from aegis_migrate.database.catalog import TREE
from aegis_migrate.database.connection import Database
from aegis_migrate.database.quoting import Relation, ident, literal, shown
from aegis_migrate.schema.sealed import TRIGGER_PREFIX
from aegis_migrate.schema.target import Target

_BY_USER = f"t.tgrelid IN {TREE} AND NOT t.tgisinternal AND t.tgname NOT LIKE '{TRIGGER_PREFIX}%'"
_EACH_ROW, _BEFORE, _ON_INSERT, _ON_UPDATE = 1, 2, 4, 16  # bits of tgtype
_BEFORE_EACH_ROW, _ON_INSERT_OR_UPDATE = _BEFORE | _EACH_ROW, _ON_INSERT | _ON_UPDATE


def fired_after_ours(db: Database, table: Relation) -> Iterator[Finding]:
    for name in db.column(
        f"""SELECT DISTINCT t.tgname FROM pg_trigger t WHERE {_BY_USER} AND t.tgname > $2::name
        AND t.tgtype & {_BEFORE_EACH_ROW} = {_BEFORE_EACH_ROW}
        AND t.tgtype & {_ON_INSERT_OR_UPDATE} <> 0""",
        table.sql,
        TRIGGER_PREFIX,
    ):
        yield Finding.of(
            "trigger-order",
            table,
            f"The trigger {shown(name)} on {table} fires after ours, which would miss its changes.",
            f"Triggers fire by name: ALTER TRIGGER {shown(name)} ON {table} RENAME TO a name that "
            "starts with a letter from a to z.",
        )


def _on_tables(
    found: list[Routine], targets: Collection[Target]
) -> Iterator[tuple[Routine, Trigger, Target]]:
    triggers = [(each, each.trigger) for each in found if each.trigger]
    for target in targets:
        yield from (
            (r, trigger, target) for r, trigger in triggers if trigger.table == target.table
        )


def naming_legacy_column(
    db: Database, found: list[Routine], targets: Collection[Target]
) -> Iterator[Finding]:
    for routine, trigger, target in _on_tables(found, targets):
        column = (target.table, target.column)
        if column in routine.usage.columns or column in routine.assigned:
            yield Finding.of(
                "dependent",
                target,
                f"The trigger {shown(trigger.name)} runs {trigger.function}(), which names "
                f"{target}: after the drop it would fail every write.",
                "Before the drop, rewrite the function or remove the trigger. "
                + how_to_rewrite(db, target),
                phase=5,
            )


def calling_reader(
    db: Database, found: list[Routine], targets: Collection[Target]
) -> Iterator[Finding]:
    """For columns with a value that does not open. The reader raises an error on such a row."""
    for routine, trigger, target in _on_tables(found, targets):
        if (target.table, target.reader) in routine.usage.columns:
            name = catalog.quote_ident(db, trigger.name)
            disable, enable = (
                f"ALTER TABLE {trigger.on} {verb} TRIGGER {name};" for verb in ("DISABLE", "ENABLE")
            )
            yield Finding.of(
                "trigger-reads",
                target,
                f"The trigger {shown(trigger.name)} reads {target} through its reader, so it can "
                "fail each write of a row whose value does not open, even one that replaces it.",
                "To overwrite or delete such a row, put your statement between these two, in one "
                f"transaction, during which other writes wait: {disable} {enable}",
            )


def assigning(
    found: list[Routine], targets: Collection[Target]
) -> Iterator[tuple[Trigger, Target]]:
    """The triggers that give a legacy column a value of their own."""
    for routine, trigger, target in _on_tables(found, targets):
        column = (target.table, target.column)
        is_before = trigger.type & _BEFORE_EACH_ROW == _BEFORE_EACH_ROW
        assigns = column in routine.usage.encrypted or (is_before and column in routine.assigned)
        if assigns and trigger.type & _ON_INSERT_OR_UPDATE:
            yield trigger, target


def stale_copies(
    found: list[Routine], names: Tables, targets: Collection[Target]
) -> Iterator[Finding]:
    """Our trigger fires last, so until then NEW has the old value in the column not written."""
    legacy = {(target.table, target.column) for target in targets}
    too_early = _BEFORE_EACH_ROW | _ON_UPDATE
    for routine in found:
        if not routine.trigger or routine.trigger.type & too_early != too_early:
            continue
        for copy in routine.copies_of_new:
            for source, into in names.pairs(copy):
                if {source, into} <= legacy and source[0] != into[0] and source[0] in copy.source:
                    yield Finding.of(
                        "stale-copy",
                        routine.label,
                        f"The {routine.label} copies NEW to {into[0]} before the two columns are "
                        "in step. After a write to the new column, the copy has the old value.",
                        "Make the copy in an AFTER trigger.",
                    )


def needs_legacy_write(trigger: Trigger, target: Target) -> bool:
    """True if the trigger does not fire for a statement that writes only the new column."""
    if trigger.type & _ON_UPDATE and trigger.update_of != [target.legacy_column]:
        return False
    wanted = syntax.parse(f"SELECT new.{target.legacy_sql} IS NOT NULL".encode())[0]
    condition = syntax.parse(trigger.definition.encode())
    tests = _conjuncts(condition[0]["when_clause"]) if condition else []
    return wanted["target_list"][0]["val"] in tests or not trigger.type & _ON_INSERT


def _conjuncts(test: Node) -> list[Node]:
    if test["boolop"] != "AND_EXPR":
        return [test]
    return [part for each in test["args"] for part in _conjuncts(each)]


def guard(trigger: Trigger, target: Target) -> Remedy | None:
    """How to make a trigger ignore writes to the new column, if a WHEN clause can be added."""
    if not trigger.type & _EACH_ROW or trigger.definition:
        return None
    column = target.legacy_sql
    events = {_ON_INSERT: "INSERT", _ON_UPDATE: f"UPDATE OF {column}"}
    return run(
        "Move any other work that it does to another trigger. Then, so that it fires only when "
        "the legacy column is written, run:",
        f"CREATE OR REPLACE TRIGGER {ident(trigger.name)} "
        f"{'BEFORE' if trigger.type & _BEFORE else 'AFTER'} "
        f"{' OR '.join(text for bit, text in events.items() if trigger.type & bit)} "
        f"ON {trigger.on} FOR EACH ROW WHEN (NEW.{column} IS NOT NULL) EXECUTE FUNCTION "
        f"{trigger.function}({', '.join(map(literal, trigger.arguments))});",
    )


def overwrite(trigger: Trigger, target: Target, remedy: Remedy | None = None) -> Finding:
    return Finding.of(
        "assigning-trigger",
        target,
        f"The trigger {shown(trigger.name)} on {target.table} assigns {target}, and so would "
        "overwrite what the application writes to the new column.",
        remedy
        or "Have the application give the column's final value, and take that out of the trigger.",
    )
