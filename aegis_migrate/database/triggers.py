"""The triggers that each phase has on a column."""

from collections.abc import Callable
from enum import StrEnum
from functools import partial

from aegis_migrate.database.quoting import body, ident, literal, sql_file
from aegis_migrate.database.state import State
from aegis_migrate.database.target import Target

_GUARD = sql_file(__file__, "guard_trigger.sql")
_APPLICATION = sql_file(__file__, "application_trigger.sql")
_HELPERS = ("legacy", "new")


class Mode(StrEnum):
    GUARD = "guard"  # keeps the new column empty
    FORWARD = "forward"  # the legacy column is the master
    REBUILD = "rebuild"  # the new column is


def mode(state: State) -> Mode | None:
    if state.phase == 0 or not state.has_legacy_column:
        return None
    if state.phase == 1:
        return Mode.GUARD
    return Mode.REBUILD if state.new_is_master else Mode.FORWARD


def _is_native(state: State) -> bool:
    return mode(state) is not Mode.GUARD and not state.by_application


def expected(target: Target, state: State) -> dict[str, str]:
    """Each trigger's name, and the name of the function that it runs."""
    if mode(state) is None:
        return {}
    if _is_native(state):
        return {target.trigger(): "aegis_dual_write"}
    helpers = {target.trigger(side): "note_named" for side in _HELPERS}
    return {**helpers, target.trigger(): f"watch_{target.slug}"}


def install(target: Target, state: State, extension_schema: str) -> list[str]:
    """Gives a column the triggers of `state`, whichever of ours it has."""
    return [statement for part in installers(state, extension_schema) for statement in part(target)]


def installers(state: State, extension_schema: str) -> list[Callable[[Target], list[str]]]:
    """The same in parts, in an order that loses no write if they commit one by one."""
    main = partial(install_main, state=state, extension_schema=extension_schema)
    if _is_native(state):
        return [main, lambda target: remove_helpers(target) + _remove_function(target)]
    return [*(partial(install_helper, side=side) for side in _HELPERS), main]


def install_helper(target: Target, side: str) -> list[str]:
    """It only tells the main trigger that a statement names one of the columns."""
    column = target.legacy_sql if side == "legacy" else target.new_sql
    call = f"aegis_migrate.note_named({_flag(target, side)})"
    return _create(target, target.trigger(side), f"UPDATE OF {column}", f"EXECUTE FUNCTION {call}")


def install_main(target: Target, state: State, extension_schema: str) -> list[str]:
    statements = []
    if _is_native(state):
        arguments = (target.record, str(mode(state)), *map(target.clock, _HELPERS))
        call = f"{ident(extension_schema)}.aegis_dual_write({', '.join(map(literal, arguments))})"
    else:
        call = f"aegis_migrate.watch_{target.slug}()"
        code = body(f"\n{_code(target, state)}\n")
        statements.append(
            f"CREATE OR REPLACE FUNCTION {call} RETURNS trigger LANGUAGE plpgsql AS {code}"
        )
    # WHEN is always true. It keeps either column from being dropped by someone else's
    # migration, and tells the C trigger their positions, whatever they are renamed to.
    both = f"pg_catalog.num_nulls(NEW.{target.legacy_sql}, NEW.{target.new_sql}) >= 0"
    action = f"WHEN ({both}) EXECUTE FUNCTION {call}"
    return statements + _create(target, target.trigger(), "INSERT OR UPDATE", action)


def _create(target: Target, name: str, events: str, action: str) -> list[str]:
    """Replacing a trigger takes no lock slots, where dropping it takes one for each partition."""
    table = target.table.sql
    return [
        f"CREATE OR REPLACE TRIGGER {ident(name)} BEFORE {events} ON {table} FOR EACH ROW {action}",
        # ALWAYS: bulk loaders and logical replication switch ordinary triggers off.
        f"ALTER TABLE {table} ENABLE ALWAYS TRIGGER {ident(name)}",
    ]


def remove_helper(target: Target, side: str) -> list[str]:
    return [f"DROP TRIGGER IF EXISTS {ident(target.trigger(side))} ON {target.table.sql}"]


def remove_helpers(target: Target) -> list[str]:
    return [statement for side in _HELPERS for statement in remove_helper(target, side)]


def remove_main(target: Target) -> list[str]:
    return [*remove_helper(target, ""), *_remove_function(target)]


def _remove_function(target: Target) -> list[str]:
    return [f"DROP FUNCTION IF EXISTS aegis_migrate.watch_{target.slug}()"]


def version_2_flag(target: Target) -> str:
    """A sequence that exists only under playbook version 2. The C trigger derives the same name."""
    return f"{target.clock('new')}_strict"


def _flag(target: Target, side: str) -> str:
    return literal(f"aegis_migrate.{side}_named_{target.slug}")


def _code(target: Target, state: State) -> str:
    columns = {"legacy": target.legacy_column, "new": target.new_column}
    if mode(state) is Mode.GUARD:
        return _GUARD.format(
            legacy=target.legacy_sql,
            new=target.new_sql,
            new_name=literal(target.new_column),
            named_legacy=_flag(target, "legacy"),
            named_new=_flag(target, "new"),
        )
    master, copy = ("new", "legacy") if mode(state) is Mode.REBUILD else ("legacy", "new")
    # A raw form gives the same bytes for the same plaintext, so a write can look like none.
    repeats = {"legacy": str(target.legacy.is_raw).lower(), "new": "false"}
    headers = [f"pg_catalog.substr({row}.{target.new_sql}, 1, 5)" for row in ("NEW", "OLD")]
    return _APPLICATION.format(
        master=ident(columns[master]),
        copy=ident(columns[copy]),
        master_name=literal(columns[master]),
        copy_name=literal(columns[copy]),
        copy_trigger=literal(target.trigger(copy)),
        named_master=_flag(target, master),
        named_copy=_flag(target, copy),
        master_clock=literal(target.clock(master)),
        copy_clock=literal(target.clock(copy)),
        version_2_flag=literal(f"aegis_migrate.{version_2_flag(target)}"),
        master_repeats=repeats[master],
        copy_repeats=repeats[copy],
        resealed=" <> ".join(headers) if copy == "new" else "false",
    )
