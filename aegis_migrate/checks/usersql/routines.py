"""What the user's functions, triggers and rules do with some tables, by their source text."""

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field

from aegis_migrate.checks.usersql import sqltext, until_the_drop
from aegis_migrate.checks.usersql.plpgsql import Body, Function
from aegis_migrate.checks.usersql.table_names import TableNames
from aegis_migrate.checks.usersql.usage import Column, Copy, Fit, Row, Usage, Value
from aegis_migrate.database import catalog
from aegis_migrate.database.connection import Database
from aegis_migrate.database.quoting import Relation, shown
from aegis_migrate.schema import bypass
from aegis_migrate.schema.target import TRIGGER_PREFIX

# Printing a parsed body, a WHEN clause or a rule locks its tables. So we print only those that
# depend on the tables in question, whose names are $1.
_DEPENDS = """IN (SELECT d.objid FROM pg_depend d JOIN pg_class c ON c.oid = d.refobjid
    WHERE d.classid = '{}'::regclass AND d.refclassid = 'pg_class'::regclass
      AND c.relname = ANY ($1::text[]))"""
_SOURCE = f"""CASE WHEN p.prosqlbody IS NOT NULL AND p.oid {_DEPENDS.format("pg_proc")}
    THEN pg_get_function_sqlbody(p.oid) ELSE p.prosrc END"""
# Readers and matchers are left out: they are ours, and each phase replaces them.
_FUNCTIONS = f"""
    SELECT p.oid, n.nspname, p.proname, p.oid::regprocedure::text, p.prokind = 'p', l.lanname,
        p.prosqlbody IS NOT NULL,
        {catalog.utf8_bytes_sql(_SOURCE)},
        (SELECT substr(s, 13) FROM unnest(p.proconfig) s WHERE s LIKE 'search\\_path=%'),
        p.proargnames, p.proargmodes::text[], r.typrelid,
        ARRAY(SELECT t.typrelid
              FROM unnest(coalesce(p.proallargtypes, p.proargtypes::oid[])) WITH ORDINALITY a(id, n)
              JOIN pg_type t ON t.oid = a.id ORDER BY a.n)
    FROM pg_proc p JOIN pg_language l ON l.oid = p.prolang
    JOIN pg_namespace n ON n.oid = p.pronamespace JOIN pg_type r ON r.oid = p.prorettype
    WHERE l.lanname NOT IN ('c', 'internal')
      AND NOT (l.lanname = 'sql'
          AND p.prosrc ~ '^SELECT .*aegis_(decrypt|legacy_decrypt|legacy_value).*[(][$]1[.]')
      AND NOT (p.proname ~ '_is$' AND p.prosrc ~ '^SELECT .*aegis_(lookups|legacy_encrypt).*[$]2')
      AND n.nspname NOT IN ('pg_catalog', 'information_schema', 'aegis_migrate') ORDER BY 4"""
_TRIGGERS = f"""
    SELECT t.tgrelid, t.tgargs,
        CASE WHEN t.tgqual IS NOT NULL AND root.relname = ANY ($1::text[])
            THEN {catalog.utf8_bytes_sql(bypass.users_definition("pg_get_triggerdef(t.oid)"))} END,
        t.tgname, t.tgrelid::regclass::text, t.tgfoid, t.tgfoid::regproc::text, t.tgtype,
        t.tgenabled <> 'D', array_remove(ARRAY[t.tgoldtable, t.tgnewtable]::text[], NULL),
        ARRAY(SELECT attname::text FROM pg_attribute
              WHERE attrelid = t.tgrelid AND attnum = ANY (t.tgattr))
    FROM pg_trigger t
    JOIN pg_class root ON root.oid = coalesce(pg_partition_root(t.tgrelid)::oid, t.tgrelid)
    WHERE NOT t.tgisinternal AND t.tgparentid = 0 AND t.tgname NOT LIKE '{TRIGGER_PREFIX}%'
    ORDER BY 5, 4"""
_RULES = f"""
    SELECT r.rulename, r.ev_class, {catalog.utf8_bytes_sql("pg_get_ruledef(r.oid)")}
    FROM pg_rewrite r
    WHERE r.ev_type <> '1' AND r.ev_enabled <> 'D' AND r.oid {_DEPENDS.format("pg_rewrite")}
    ORDER BY 1"""


@dataclass(frozen=True)
class Trigger:
    table: Relation
    arguments: list[str]
    definition: str  # only if it has a WHEN clause
    name: str
    on: str  # the table or the partition, as SQL
    function_oid: int
    function: str
    type: int  # pg_trigger.tgtype
    is_enabled: bool
    transition_tables: list[str]
    update_of: list[str]


@dataclass
class Routine:
    """A function, a trigger or a rule. The last two include the functions that they call."""

    label: str
    usage: Usage
    trigger: Trigger | None = None
    assigned: set[Column] = field(default_factory=set)  # in the row that a trigger returns
    encrypted: set[Column] = field(default_factory=set)  # by an UPDATE
    copies_of_new: list[Copy] = field(default_factory=list)  # of a trigger's NEW row


def scan(db: Database, names: TableNames) -> list[Routine]:
    """Every routine that may have to do with `names.tables`."""
    by_oid = _functions(db, names)
    by_name: dict[str, list[Function]] = {}
    for each in by_oid.values():
        by_name.setdefault(each.name, []).append(each)
    found, has_trigger, is_called = [], set(), set()
    for trigger in _triggers(db, names):
        function = by_oid.get(trigger.function_oid)
        text = " ".join([function.source if function else "", *trigger.arguments])
        if trigger.table in names.tables or names.may_be_in(text):
            body, other = (Body(names, by_name, [trigger.table.schema]) for _ in range(2))
            routine = _read_trigger(body, trigger, function, ("new", "old"))
            without_new = _read_trigger(other, trigger, function, ("old",)).usage.copies
            routine.copies_of_new = list(Counter(routine.usage.copies) - Counter(without_new))
            found.append(routine)
            has_trigger.add(trigger.function_oid)
            is_called |= {call[0] for call in body.followed}
    found += _rules(db, names, by_name)
    for oid, function in by_oid.items():
        rows = [function.returns, *(row for _, row in function.parameters)]
        has_row = any(row and row[0] in names.tables for row in rows)
        if oid not in has_trigger and (has_row or names.may_be_in(function.source)):
            body = Body(names, {}, [])
            body.run(function)
            if function.label in is_called:  # it was already read as part of its trigger
                body.usage.copies = [each for each in body.usage.copies if None not in each.source]
            found.append(Routine(function.label, body.usage))
    return found


def _triggers(db: Database, names: TableNames) -> Iterator[Trigger]:
    wanted = [table.name for table in names.tables]
    for oid, raw_arguments, raw_definition, *facts in db.rows(_TRIGGERS, wanted):
        if table := names.by_oid(oid):
            arguments = [
                catalog.decode_text(each) for each in bytes(raw_arguments).split(b"\0")[:-1]
            ]
            yield Trigger(table, arguments, catalog.decode_text(raw_definition), *facts)


def _read_trigger(
    body: Body, trigger: Trigger, function: Function | None, rows: tuple[str, ...]
) -> Routine:
    table, names = trigger.table, body.names
    body.variables |= dict.fromkeys(rows, (table,))
    body.queries |= dict.fromkeys(trigger.transition_tables, (table,))
    body.texts |= {f"tg_argv[{n}]": each for n, each in enumerate(trigger.arguments)}
    body.texts |= {"tg_table_name": table.name, "tg_relname": table.name}
    body.texts |= {"tg_table_schema": table.schema, "tg_relid": str(table)}
    body.texts |= {"new": "new", "old": "old"}
    if function:
        body.run(function)
    # A generic history trigger, such as that of temporal_tables, gets its table as an argument.
    for argument in trigger.arguments:
        name = sqltext.dotted(sqltext.tokens(argument))[0]
        other = names.find(name, [table.schema]) or names.find((argument,))
        is_known = any(each.into == (other,) for each in body.usage.copies)
        if other and not is_known and names.columns(table).keys() <= names.columns(other).keys():
            body.usage.copies.append(Copy((table,), (other,), Fit.BY_NAME))
    label = f"trigger {shown(trigger.name)} on {table} (function {trigger.function}())"
    return Routine(label, body.usage, trigger, body.assigned, body.encrypted)


def _rules(
    db: Database, names: TableNames, functions: dict[str, list[Function]]
) -> Iterator[Routine]:
    for name, oid, raw in db.rows(_RULES, [table.name for table in names.tables]):
        if table := names.by_oid(oid):
            body = Body(names, functions, [], variables={"new": (table,), "old": (table,)})
            rule = sqltext.tokens(catalog.decode_text(raw))
            actions = rule[sqltext.find(rule, {"do"}) + 1 : -1]
            actions = actions[sqltext.at(actions, 0).key == "instead" :]
            for action in sqltext.split(actions[0].inner if len(actions) == 1 else actions, ";"):
                body.statement(action)
            yield Routine(f"rule {shown(name)} on {table}", body.usage)


def _functions(db: Database, names: TableNames) -> dict[int, Function]:
    def row(oid: int) -> Row | None:
        return (table,) if (table := names.by_oid(oid)) else None

    found = {}
    for oid, schema, name, signature, is_procedure, language, is_parsed, raw, *more in db.rows(
        _FUNCTIONS, [table.name for table in names.tables]
    ):
        path, labels, modes, returns, types = more
        source = until_the_drop.left_out(catalog.decode_text(raw))
        if language not in ("sql", "plpgsql"):  # its SQL is in its strings
            source = re.sub(r"""['"`]""", ";", source)
        listed = list(
            zip(labels or [""] * len(types), modes or "i" * len(types), types, strict=True)
        )
        outputs = tuple(Value(label) for label, mode, _ in listed if mode in "obt")
        schemas = [each.name for each in sqltext.tokens(path or "") if each.name]
        found[oid] = Function(
            name=name,
            label=f"{'procedure' if is_procedure else 'function'} {signature}",
            source=source,
            # PostgreSQL prints a parsed body for our own search_path.
            schemas=[] if is_parsed else schemas or [schema],
            has_path=bool(schemas),
            is_sql=language == "sql",
            parameters=[(label, row(of)) for label, mode, of in listed if mode in "ibv"],
            returns=row(returns) or (outputs if len(outputs) > 1 else None),
        )
    return found
