"""What the user's functions, triggers, rules and views do with some tables."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from aegis_migrate.checks.usersql import syntax, until_the_drop
from aegis_migrate.checks.usersql.expressions import RUNS_SQL
from aegis_migrate.checks.usersql.plpgsql import NUMBER, Body, Function
from aegis_migrate.checks.usersql.tables import ROW_OF_TYPE, Tables
from aegis_migrate.checks.usersql.usage import Column, Copy, Fit, Usage, Value, tables_of
from aegis_migrate.database import catalog
from aegis_migrate.database.connection import Database
from aegis_migrate.database.quoting import Relation, shown
from aegis_migrate.schema import bypass
from aegis_migrate.schema.sealed import TRIGGER_PREFIX

# Printing a parsed body, a WHEN clause or a rule locks its tables. So we print only those that
# depend on the tables in question, whose names are $1, or on none.
_DEPENDS = """IN (SELECT d.objid FROM pg_depend d JOIN pg_class c ON c.oid = d.refobjid
    WHERE d.classid = '{}'::regclass AND d.refclassid = 'pg_class'::regclass
      AND c.relname = ANY ($1::text[]))"""
_SOURCE = f"""CASE WHEN p.prosqlbody IS NOT NULL AND (p.oid {_DEPENDS.format("pg_proc")}
        OR NOT EXISTS (SELECT FROM pg_depend d WHERE d.classid = p.tableoid AND d.objid = p.oid
                       AND d.refclassid = 'pg_class'::regclass))
    THEN 'CREATE FUNCTION f() ' || pg_get_function_sqlbody(p.oid) ELSE p.prosrc END"""
# Readers and matchers are left out: they are ours, and each phase replaces them.
_FUNCTIONS = f"""
    SELECT p.oid, n.nspname, p.proname, p.oid::regprocedure::text, p.prokind = 'p', l.lanname,
        p.prosqlbody IS NOT NULL,
        {catalog.utf8_bytes_sql(_SOURCE)},
        (SELECT substr(s, 13) FROM unnest(p.proconfig) s WHERE s LIKE 'search\\_path=%'),
        p.proargnames, p.proargmodes::text[],
        ARRAY(SELECT CASE t.typcategory WHEN 'N' THEN NULL ELSE {ROW_OF_TYPE} END
              FROM unnest(p.prorettype || coalesce(p.proallargtypes, p.proargtypes::oid[]))
              WITH ORDINALITY a(id, n) JOIN pg_type t ON t.oid = a.id ORDER BY a.n),
        p.prorettype = 'trigger'::regtype, EXISTS (SELECT FROM pg_depend
            WHERE classid = p.tableoid AND objid = p.oid AND deptype = 'e')
    FROM pg_proc p JOIN pg_language l ON l.oid = p.prolang
    JOIN pg_namespace n ON n.oid = p.pronamespace
    WHERE l.lanname NOT IN ('c', 'internal')
      AND NOT (l.lanname = 'sql'
          AND p.prosrc ~ '^SELECT .*aegis_(decrypt|legacy_decrypt|legacy_value).*[(][$]1[.]')
      AND NOT (p.proname ~ '_is$'
          AND p.prosrc ~ '^SELECT .*(aegis_(lookups|legacy_encrypt|search)|"[(][$]1[)]).*[$]2')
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
    WHERE r.ev_enabled <> 'D' AND r.oid {_DEPENDS.format("pg_rewrite")}
    ORDER BY 1"""
_DYNAMIC = re.compile(rf"\b(execute|{'|'.join(RUNS_SQL)})\b", re.IGNORECASE)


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
    """A function, a view, a trigger or a rule. The last two include the functions they call."""

    label: str
    usage: Usage
    trigger: Trigger | None = None
    assigned: set[Column] = field(default_factory=set)  # in the row that a trigger returns
    copies_of_new: list[Copy] = field(default_factory=list)  # of a trigger's NEW row


def scan(db: Database, tables: Tables) -> list[Routine]:
    """Every routine that may have to do with `tables.ours`."""
    by_oid = functions(db, tables)
    by_name = named(by_oid.values())
    found, has_trigger, is_called = [], set(), set()
    for trigger in triggers(db, tables, tables.ours):
        function = by_oid.get(trigger.function_oid, Function("", "c"))
        text = " ".join([function.source, *trigger.arguments])
        if trigger.table in tables.ours or _may_matter(tables, function, text):
            body = read_trigger(Body(tables, functions=by_name), trigger, function, "new", "old")
            other = read_trigger(Body(tables, functions=by_name), trigger, function, "old")
            of_new = list(Counter(body.usage.copies) - Counter(other.usage.copies))
            label = f"trigger {shown(trigger.name)} on {trigger.table}"
            label += f" (function {trigger.function}())"
            found.append(Routine(label, body.usage, trigger, body.changed, of_new))
            has_trigger.add(trigger.function_oid)
            is_called |= {call[0] for call in body.followed}
    found += _rules(db, tables, by_name)
    for oid, function in by_oid.items():
        if oid not in has_trigger and _may_matter(tables, function, function.source):
            usage = Body(tables).analyse(function).usage
            if function.label in is_called and any(None in each.source for each in usage.copies):
                continue  # it takes any row, and was read with its trigger's
            if function.is_trigger or function.is_extensions:
                usage.doubts.clear()  # no trigger runs it, or it is not the application's
            found.append(Routine(function.label, usage))
    return found


def _may_matter(tables: Tables, function: Function, text: str) -> bool:
    """A quick test that spares the parser most functions."""
    values = [*(value for _, value in function.parameters), *tables.values(function.outputs)]
    rows = function.returns + tuple(item for each in values for item in each.row)
    is_dynamic = not function.is_extensions and _DYNAMIC.search(text)
    return bool(is_dynamic or tables.mentioned_in(text) or tables.ours & {*tables_of(rows)})


def named(some: Iterable[Function]) -> dict[str, list[Function]]:
    by_name: dict[str, list[Function]] = {}
    for each in some:
        by_name.setdefault(each.name, []).append(each)
    return by_name


def triggers(db: Database, tables: Tables, with_when: Iterable[Relation] = ()) -> Iterator[Trigger]:
    wanted = [table.name for table in with_when]
    for oid, raw_arguments, raw_definition, *facts in db.rows(_TRIGGERS, wanted):
        if table := tables.by_oid.get(oid):
            arguments = [
                catalog.decode_text(each) for each in bytes(raw_arguments).split(b"\0")[:-1]
            ]
            yield Trigger(table, arguments, catalog.decode_text(raw_definition), *facts)


def read_trigger(body: Body, trigger: Trigger, function: Function, *rows: str) -> Body:
    table, tables = trigger.table, body.tables
    texts = {f"tg_argv[{n}]": each for n, each in enumerate(trigger.arguments)}
    texts |= {"tg_table_name": table.name, "tg_relname": table.name, "tg_relid": str(table)}
    texts |= {"tg_table_schema": table.schema}
    body.variables = {name: Value(texts=(text,)) for name, text in texts.items()}
    body.variables["tg_argv"] = Value(texts=tuple(trigger.arguments))
    body.variables |= {name: Value(row=(table,), texts=(name,)) for name in rows}
    body.queries = dict.fromkeys(trigger.transition_tables, (table,))
    body.schemas = [table.schema]
    if function.source:
        body.analyse(function)
    for argument in trigger.arguments:
        body.doubt([table], argument)
        # A generic history trigger, such as that of temporal_tables, gets its table that way.
        name = [each.name for each in syntax.tokens(argument) if each.name]
        other = tables.find(name, [table.schema]) or tables.find([argument])
        is_known = any(each.into == (other,) for each in body.usage.copies)
        if other and not is_known and tables.columns(table).keys() <= tables.columns(other).keys():
            body.usage.copies.append(Copy((table,), (other,), Fit.BY_NAME))
    return body


def _rules(db: Database, tables: Tables, by_name: dict[str, list[Function]]) -> Iterator[Routine]:
    for name, oid, raw in db.rows(_RULES, [table.name for table in tables.ours]):
        if table := tables.by_oid.get(oid):
            rule = Function(catalog.decode_text(raw))
            if name == "_RETURN":  # PostgreSQL knows the columns that a view names, and no more
                used = Body(tables).analyse(rule).usage
                unnamed = Usage(reached=used.reached - used.columns, rows=used.rows)
                yield Routine(f"view {table}", unnamed)
            else:
                rows = dict.fromkeys(("new", "old"), Value(row=(table,)))
                body = Body(tables, variables=rows, functions=by_name).analyse(rule)
                yield Routine(f"rule {shown(name)} on {table}", body.usage)


def functions(db: Database, tables: Tables) -> dict[int, Function]:
    found = {}
    for oid, schema, name, signature, is_procedure, language, is_parsed, raw, *more in db.rows(
        _FUNCTIONS, [table.name for table in tables.ours]
    ):
        path, labels, modes, types, is_trigger, is_extensions = more
        returns, *values = (NUMBER if of is None else Value(row=tables.row_of(of)) for of in types)
        listed = list(
            zip(labels or [""] * len(values), modes or "i" * len(values), values, strict=True)
        )
        schemas = [each.name for each in syntax.tokens(path or "") if each.name]
        found[oid] = Function(
            source=until_the_drop.left_out(catalog.decode_text(raw)),
            language=language,
            name=name,
            label=f"{'procedure' if is_procedure else 'function'} {signature}",
            # PostgreSQL prints a parsed body for our own search_path.
            schemas=[] if is_parsed else schemas or [schema],
            has_path=bool(schemas),
            parameters=[(label, value) for label, mode, value in listed if mode in "ibv"],
            outputs=tuple(v._replace(name=label) for label, mode, v in listed if mode in "obt"),
            returns=returns.row,
            is_trigger=is_trigger,
            is_extensions=is_extensions,
        )
    return found
