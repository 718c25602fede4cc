"""What the user's functions, triggers and rules do with some tables, by their source text."""

import re
from dataclasses import dataclass, field

from aegis_migrate.database import catalog, sqltext
from aegis_migrate.database.connection import Database
from aegis_migrate.database.plpgsql import Body, Function
from aegis_migrate.database.quoting import Relation, shown
from aegis_migrate.database.table_names import TableNames
from aegis_migrate.database.target import TRIGGER_PREFIX
from aegis_migrate.database.usage import Column, Copy, Fit, Row, Usage, Value

# Readers are left out: they are ours, and each phase replaces them.
_FUNCTIONS = f"""
    SELECT p.oid, n.nspname, p.proname, p.oid::regprocedure::text, p.prokind = 'p', l.lanname,
        p.prosqlbody IS NOT NULL,
        {catalog.prose_sql("coalesce(pg_get_function_sqlbody(p.oid), p.prosrc)")},
        (SELECT substr(s, 13) FROM unnest(p.proconfig) s WHERE s LIKE 'search\\_path=%'),
        p.proargnames, p.proargmodes::text[], r.typrelid,
        ARRAY(SELECT t.typrelid
              FROM unnest(coalesce(p.proallargtypes, p.proargtypes::oid[])) WITH ORDINALITY a(id, n)
              JOIN pg_type t ON t.oid = a.id ORDER BY a.n)
    FROM pg_proc p JOIN pg_language l ON l.oid = p.prolang
    JOIN pg_namespace n ON n.oid = p.pronamespace JOIN pg_type r ON r.oid = p.prorettype
    WHERE l.lanname NOT IN ('c', 'internal')
      AND NOT (l.lanname = 'sql' AND p.prosrc ~ '^SELECT .*aegis_(legacy_)?decrypt.*[(][$]1[.]')
      AND n.nspname NOT IN ('pg_catalog', 'information_schema', 'aegis_migrate') ORDER BY 4"""
_TRIGGERS = f"""
    SELECT t.tgname, t.tgrelid, t.tgrelid::regclass::text, t.tgfoid, t.tgfoid::regproc::text,
        t.tgtype, t.tgenabled <> 'D', t.tgargs, t.tgoldtable, t.tgnewtable,
        ARRAY(SELECT attname::text FROM pg_attribute
              WHERE attrelid = t.tgrelid AND attnum = ANY (t.tgattr)),
        {catalog.prose_sql("pg_get_triggerdef(t.oid)")}
    FROM pg_trigger t
    WHERE NOT t.tgisinternal AND t.tgparentid = 0 AND t.tgname NOT LIKE '{TRIGGER_PREFIX}%'
    ORDER BY 3, 1"""
# Printing a rule locks its tables, so only those that depend on the tables in question are.
_RULES = f"""
    SELECT r.rulename, r.ev_class, {catalog.prose_sql("pg_get_ruledef(r.oid)")} FROM pg_rewrite r
    WHERE r.ev_type <> '1' AND r.ev_enabled <> 'D' AND r.oid IN (
        SELECT d.objid FROM pg_depend d JOIN pg_class c ON c.oid = d.refobjid
        WHERE d.classid = 'pg_rewrite'::regclass AND d.refclassid = 'pg_class'::regclass
          AND c.relname = ANY ($1::text[])) ORDER BY 1"""


@dataclass(frozen=True)
class Trigger:
    name: str
    table: Relation
    on: str  # the table or the partition, as SQL
    function: str
    type: int  # pg_trigger.tgtype
    is_enabled: bool
    update_of: list[str]
    definition: sqltext.Tokens
    arguments: list[str]


@dataclass
class Routine:
    """A function, a trigger or a rule. The last two include the functions that they call."""

    label: str
    usage: Usage
    trigger: Trigger | None = None
    assigned: set[Column] = field(default_factory=set)  # in the row that a trigger returns
    encrypted: set[Column] = field(default_factory=set)  # by an UPDATE


def scan(db: Database, names: TableNames) -> list[Routine]:
    """Every routine that may have to do with `names.tables`."""
    by_oid = _functions(db, names)
    by_name: dict[str, list[Function]] = {}
    for each in by_oid.values():
        by_name.setdefault(each.name, []).append(each)
    found, has_trigger = [], set()
    for name, oid, on, function_oid, called, kind, enabled, raw, old, new, *more in db.rows(
        _TRIGGERS
    ):
        table, function = names.by_oid(oid), by_oid.get(function_oid)
        arguments = [catalog.prose(each) for each in bytes(raw).split(b"\0")[:-1]]
        text = " ".join([function.source if function else "", *arguments])
        if table is None or not (table in names.tables or names.may_be_in(text)):
            continue
        definition = sqltext.tokens(catalog.prose(more[1]))
        trigger = Trigger(name, table, on, called, kind, enabled, more[0], definition, arguments)
        body = _trigger_body(Body(names, by_name, [table.schema]), trigger, [old, new])
        if function:
            has_trigger.add(function.label)
            body.run(function)
        label = f"trigger {shown(name)} on {table} (function {called}())"
        found.append(Routine(label, body.usage, trigger, body.assigned, body.encrypted))
    for name, oid, raw in db.rows(_RULES, [table.name for table in names.tables]):
        if table := names.by_oid(oid):
            body = Body(names, by_name, [], variables={"new": (table,), "old": (table,)})
            rule = sqltext.tokens(catalog.prose(raw))
            actions = rule[sqltext.find(rule, {"do"}) + 1 : -1]
            actions = actions[sqltext.at(actions, 0).key == "instead" :]
            for action in sqltext.split(actions[0].inner if len(actions) == 1 else actions, ";"):
                body.statement(action)
            found.append(Routine(f"rule {shown(name)} on {table}", body.usage))
    for function in by_oid.values():
        rows = [function.returns, *(row for _, row in function.parameters)]
        takes_row = any(row and row[0] in names.tables for row in rows)
        if function.label not in has_trigger and (takes_row or names.may_be_in(function.source)):
            body = Body(names, {}, [])
            body.run(function)
            found.append(Routine(function.label, body.usage))
    return found


def _trigger_body(body: Body, trigger: Trigger, transition_tables: list[str | None]) -> Body:
    table = trigger.table
    body.variables |= {"new": (table,), "old": (table,)}
    body.queries |= {name: (table,) for name in transition_tables if name}
    body.texts |= {f"tg_argv[{n}]": each for n, each in enumerate(trigger.arguments)}
    body.texts |= {"tg_table_name": table.name, "tg_relname": table.name}
    body.texts |= {"tg_table_schema": table.schema, "tg_relid": table.sql}
    # A generic history trigger, such as that of temporal_tables, gets its table as an argument.
    for argument in trigger.arguments:
        name = sqltext.dotted(sqltext.tokens(argument))[0]
        if other := body.names.find(name, [table.schema]) or body.names.find((argument,)):
            body.usage.copies.append(Copy((table,), (other,), Fit.BY_NAME))
    return body


def _functions(db: Database, names: TableNames) -> dict[int, Function]:
    def row(oid: int) -> Row | None:
        return (table,) if (table := names.by_oid(oid)) else None

    found = {}
    for oid, schema, name, signature, is_procedure, language, is_parsed, raw, *more in db.rows(
        _FUNCTIONS
    ):
        path, labels, modes, returns, types = more
        source = catalog.prose(raw)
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
