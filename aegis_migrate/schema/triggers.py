"""The triggers that each phase has on a column."""

import json
from collections.abc import Callable, Iterable, Sequence
from enum import StrEnum
from functools import partial

from aegis_migrate.database import user_types
from aegis_migrate.database.catalog import TREE
from aegis_migrate.database.connection import Database
from aegis_migrate.database.quoting import body, ident, literal, sql_file
from aegis_migrate.schema import clocks, closing, inheritance
from aegis_migrate.schema.facts import COPIED_INTO
from aegis_migrate.schema.state import State
from aegis_migrate.schema.target import Target

_KEEP_EMPTY = sql_file(__file__, "empty_trigger.sql")
_APPLICATION = sql_file(__file__, "application_trigger.sql")
_HELPERS = ("legacy", "new")


Builder = Callable[[Target], Sequence[str]]


class Duty(StrEnum):
    """What the main trigger does. The C trigger takes the last two as an argument."""

    KEEP_EMPTY = "keep empty"  # the new column may hold nothing yet
    FORWARD = "forward"  # the legacy column is the master
    REBUILD = "rebuild"  # the new column is


def _duty(state: State) -> Duty | None:
    if not state.has_begun or not state.has_legacy_column:
        return None
    if not state.seals_writes:
        return Duty.KEEP_EMPTY
    return Duty.REBUILD if state.new_is_master else Duty.FORWARD


def _is_native(state: State) -> bool:
    """Keeping a column empty needs no key, so that is PL/pgSQL in either mode."""
    return _duty(state) is not Duty.KEEP_EMPTY and state.mode.uses_extension


def _helpers(state: State) -> tuple[str, ...]:
    """The sides that need a helper. Phase 1's trigger fires only if the new column is named."""
    if _is_native(state):
        return ()
    return ("legacy",) if _duty(state) is Duty.KEEP_EMPTY else _HELPERS


def expected(target: Target, state: State) -> dict[str, str]:
    """Each trigger's name, and the name of the function that it runs."""
    if _duty(state) is None:
        return {}
    function = "aegis_dual_write" if _is_native(state) else f"watch_{target.slug}"
    helpers = {target.trigger(side): "note_named" for side in _helpers(state)}
    return {**helpers, target.trigger(): function}


def install(target: Target, state: State, extension_schema: str) -> list[str]:
    """Gives a column the triggers of `state`, whichever of ours it has."""
    return [statement for part in installers(state, extension_schema) for statement in part(target)]


def installers(state: State, extension_schema: str) -> list[Builder]:
    """The same in parts, in an order that loses no write if they commit one by one."""
    if _duty(state) is None:
        return []
    if _is_native(state):
        return [main(state, extension_schema), lambda t: remove_helpers(t) + _remove_function(t)]
    return [*map(helper, _helpers(state)), main(state, extension_schema)]


def around_added_column(state: State, side: str, extension_schema: str) -> tuple[Builder, Builder]:
    """What can be installed before that side's column is added, and what must commit with it."""
    before = [helper(each) for each in _helpers(state) if each != side]
    beside = [
        *(helper(each) for each in _helpers(state) if each == side),
        main(state, extension_schema),
    ]
    return (
        lambda target: [statement for build in before for statement in build(target)],
        lambda target: [statement for build in beside for statement in build(target)],
    )


def helper(side: str) -> Builder:
    """A helper only tells the main trigger that a statement names that column."""

    def install(target: Target) -> list[str]:
        column = target.legacy_sql if side == "legacy" else target.new_sql
        action = f"EXECUTE FUNCTION aegis_migrate.note_named({_flag(target, side)})"
        return target.create_trigger(target.trigger(side), f"UPDATE OF {column}", action)

    return install


def main(state: State, extension_schema: str) -> Builder:
    return partial(_install_main, state=state, extension_schema=extension_schema)


def function(target: Target, state: State) -> list[str]:
    """The main trigger's code, unless that is pg_aegis. Replacing it locks no table."""
    if _duty(state) is None or _is_native(state):
        return []
    code = body(f"\n{_code(target, state)}\n")
    name = f"aegis_migrate.watch_{target.slug}()"
    return [f"CREATE OR REPLACE FUNCTION {name} RETURNS trigger LANGUAGE plpgsql AS {code}"]


def _install_main(target: Target, state: State, extension_schema: str) -> list[str]:
    call = f"aegis_migrate.watch_{target.slug}()"
    if _is_native(state):
        arguments = (target.record, str(_duty(state)), *map(target.clock, _HELPERS))
        call = f"{ident(extension_schema)}.aegis_dual_write({', '.join(map(literal, arguments))})"
    # WHEN is always true. It keeps either column from being dropped by someone else's
    # migration, and tells the C trigger their positions, whatever they are renamed to.
    # A third column is the one that chooses the row's secret.
    tenant = "".join(f", NEW.{ident(name)}" for name in target.source.other_columns)
    both = f"pg_catalog.num_nulls(NEW.{target.legacy_sql}, NEW.{target.new_sql}{tenant}) >= 0"
    action = f"WHEN ({both}) EXECUTE FUNCTION {call}"
    events = "INSERT OR UPDATE" + (
        f" OF {target.new_sql}" if _duty(state) is Duty.KEEP_EMPTY else ""
    )
    return [
        *function(target, state),
        *target.create_trigger(target.trigger(), events, action),
        *inheritance.require_trigger(target),
    ]


def _drop(target: Target, side: str) -> list[str]:
    return target.drop_trigger(target.trigger(side))


def remove_helpers(target: Target) -> list[str]:
    return [statement for side in _HELPERS for statement in _drop(target, side)]


def remove_main(target: Target) -> list[str]:
    return [*_drop(target, ""), *_remove_function(target), *inheritance.remove_requirement(target)]


def remove_from_new_column(target: Target) -> list[str]:
    """Those that keep the new column from being dropped."""
    return [*_drop(target, "new"), *remove_main(target)]


def _remove_function(target: Target) -> list[str]:
    """CASCADE, since a child that has left its parent still has our trigger."""
    return [f"DROP FUNCTION IF EXISTS aegis_migrate.watch_{target.slug}() CASCADE"]


def _flag(target: Target, side: str) -> str:
    return literal(f"aegis_migrate.{side}_named_{target.slug}")


def _code(target: Target, state: State) -> str:
    columns = {"legacy": target.legacy_column, "new": target.new_column}
    if _duty(state) is Duty.KEEP_EMPTY:
        return _KEEP_EMPTY.format(
            legacy=target.legacy_sql,
            new=target.new_sql,
            new_name=literal(target.new_column),
            not_given=closing.NOT_GIVEN,
            named_legacy=_flag(target, "legacy"),
            both_clock=literal(clocks.name(target, clocks.BOTH)),
        )
    master, copy = ("new", "legacy") if _duty(state) is Duty.REBUILD else ("legacy", "new")
    repeats = {"legacy": str(target.source.may_repeat).lower(), "new": "false"}
    # A value with no tag would escape our unique index, on which the flipped application relies.
    needs_copy = copy == "new" and target.unique is not None and state.reads == "aegis"
    headers = [f"pg_catalog.substr({row}.{target.new_sql}, 1, 5)" for row in ("NEW", "OLD")]
    return _APPLICATION.format(
        master=ident(columns[master]),
        copy=ident(columns[copy]),
        master_changed=target.source.changed_sql(ident(columns[master])),
        copy_changed=target.source.changed_sql(ident(columns[copy])),
        master_name=literal(columns[master]),
        copy_name=literal(columns[copy]),
        copy_trigger=literal(target.trigger(copy)),
        named_master=_flag(target, master),
        named_copy=_flag(target, copy),
        master_clock=literal(target.clock(master)),
        copy_clock=literal(target.clock(copy)),
        is_closed=str(copy == "legacy" or not state.is_open).lower(),
        needs_copy=str(needs_copy).lower(),
        is_copied_into=literal(json.dumps({COPIED_INTO.key: [target.slug]})),
        master_repeats=repeats[master],
        copy_repeats=repeats[copy],
        tenant_check=_tenant_check(target, is_master=master == "legacy"),
        resealed=" <> ".join(headers) if copy == "new" else "false",
    )


def _tenant_check(target: Target, is_master: bool) -> str:
    """PL/pgSQL. With no key here, a value can't follow its row to another tenant's secret."""
    if not target.legacy.secret_by:
        return ""
    legacy, tenant = target.legacy_sql, target.legacy.secret_by
    message = f"{tenant} can't be changed without writing {target.legacy_column}"
    names_legacy = "names_master" if is_master else "names_copy"
    refuse = f"""RAISE object_not_in_prerequisite_state USING MESSAGE = {literal(message)},
            HINT = 'Encrypt the value for the new tenant in the same statement.';"""
    empty = f"NEW.{legacy} := NULL; RETURN NEW;"  # the rebuild fills it again
    # Under a raw form, two tenants with one key have the same bytes.
    return f"""    IF NEW.{legacy} = OLD.{legacy} AND NEW.{target.new_sql} IS NOT NULL
        AND {target.source.tenant_text("NEW")} <> {target.source.tenant_text("OLD")}
        AND NOT ({names_legacy} AND {target.legacy.is_raw}) THEN
        {refuse if is_master else empty}
    END IF;
"""


def stamps(db: Database, targets: Iterable[Target]) -> dict[str, str]:
    """Changes for a partition if our trigger there was ever disabled, detached or restored.

    It changes for all of them if a plain column's type is altered, since that alters its text.
    """
    found = {}
    for target in targets:
        of_type = user_types.stamp(db, target.column_type)
        for oid, stamp in db.rows(
            f"""SELECT c.oid, t.oid || '/' || t.xmin
            FROM pg_class c LEFT JOIN pg_trigger t ON t.tgrelid = c.oid AND t.tgname = $2
            WHERE c.oid IN {TREE} AND c.relkind = 'r'""",
            target.table.sql,
            target.trigger(),
        ):
            found[f"{target.slug} {oid}"] = stamp and stamp + of_type
    return found
