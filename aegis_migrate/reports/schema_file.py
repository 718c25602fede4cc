"""What `schema` prints: the script for a playbook's columns, as the real database defines them."""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from aegis_migrate import __version__
from aegis_migrate.database.catalog import TREE
from aegis_migrate.database.connection import Database
from aegis_migrate.database.plain import TEXT_SETTINGS
from aegis_migrate.database.quoting import Relation, shown
from aegis_migrate.migration import guarding
from aegis_migrate.migration.session import Session
from aegis_migrate.schema import resolve, script, state_store
from aegis_migrate.schema.resolve import Declared
from aegis_migrate.schema.script import TENANT, Entry
from aegis_migrate.schema.target import Target

_HEADER = f"""-- Printed by `aegis-migrate schema`, release {__version__}. It holds no secret.
-- On a database with no legacy value, it leaves the sealed columns as `drop` and `apply` do.
-- Where they are open or final, it does nothing. Anywhere else it fails, and changes nothing.
"""
_POSITION = "SELECT attnum FROM pg_attribute WHERE attrelid = $1::regclass AND attname = $2"
_APPLIES = "SELECT count(*) FROM aegis_migrate.history WHERE migration = $1 AND event = 'apply'"
_USERS = "SELECT objid FROM pg_depend WHERE classid = 'pg_rewrite'::regclass AND"
_OF_COLUMN = f"""refclassid = 'pg_class'::regclass AND (refobjid, refobjsubid) IN (
    SELECT attrelid, attnum FROM pg_attribute WHERE attrelid IN {TREE} AND attname = {{}})"""
_OF_FUNCTION = "refclassid = 'pg_proc'::regclass AND refobjid IN"
_VIEW = """SELECT c.oid::regclass::text, format('CREATE OR REPLACE VIEW %s%s AS%s', c.oid::regclass,
        (SELECT ' WITH (' || string_agg(each, ', ') || ')' FROM unnest(reloptions) each),
        pg_get_viewdef(c.oid))
    FROM pg_rewrite r JOIN pg_class c ON c.oid = ev_class AND relkind = 'v'
    WHERE rulename = '_RETURN'"""
# One that still calls pgcrypto, or names a legacy column, may hold a passphrase.
_MOVED_VIEWS = f"""{_VIEW} AND r.oid IN ({_USERS} {_OF_COLUMN.format("$2")}
        UNION {_USERS} {_OF_FUNCTION} (SELECT oid FROM pg_proc WHERE proname = ANY ($3::name[])
            AND proargtypes[0] = (SELECT reltype FROM pg_class WHERE oid = $1::regclass)))
    AND r.oid NOT IN ({_USERS} {_OF_FUNCTION} (
        SELECT oid FROM pg_proc WHERE probin = '$libdir/pgcrypto')) ORDER BY 1"""
_UNMOVED_VIEWS = f"{_VIEW} AND r.oid IN ({_USERS} {_OF_COLUMN.format('$2')})"


def text(session: Session) -> str:
    db, playbook, state = session.db, session.playbook, session.state
    every = [*resolve.migrated(db, playbook, state), *resolve.born(db, playbook, state)]
    resolve.refuse_clashes([each.wanted for each in every])
    # A tenant that has not joined yet is to become like those that have.
    joined = {each.wanted.entry for each in every if each.stored} - {None}
    declared = [
        e for e in every if not e.wanted.lost and (e.stored or e.wanted.entry not in joined)
    ]
    edition = db.value(_APPLIES, playbook.name) if state_store.exists(db) else 0
    entries = list(_entries(session, declared))
    views = _views(db, [each.wanted for each in declared if each.wanted.source.has_column])
    block = script.block(playbook, entries, session.extension_schema, views, edition)
    return f"{_HEADER}{block};"


def _entries(session: Session, declared: Sequence[Declared]) -> Iterator[Entry]:
    """Columns come in their tables' order. A tenant that is unlike most has an entry of its own."""

    def position(each: Declared) -> int:
        target = each.wanted
        return session.db.value(_POSITION, target.table.sql, target.new_column) or 1 << 16

    groups: dict[object, list[Declared]] = {}
    for each in declared:
        groups.setdefault(each.wanted.entry or each.wanted.slug, []).append(each)
    for group in sorted(groups.values(), key=lambda g: (bool(g[0].wanted.entry), position(g[0]))):
        if not (pattern := group[0].wanted.schemas):
            yield _entry(session, group[0])
            continue
        alike: dict[Entry, list[str]] = {}
        for each in group:
            schemas = alike.setdefault(_for_any_tenant(_entry(session, each)), [])
            schemas.append(each.wanted.table.schema)
        *unusual, usual = sorted(alike, key=lambda entry: len(alike[entry]))
        for entry in unusual:
            yield replace(entry, schemas=f"^({'|'.join(map(re.escape, alike[entry]))})$")
        yield replace(usual, schemas=_as_regex(pattern))


def _entry(session: Session, declared: Declared) -> Entry:
    target = declared.wanted
    is_legacy = declared.has_legacy_column or (
        declared.stored and not session.state.of(target).new_is_master
    )
    rules_of = guarding.of_legacy_column if is_legacy else guarding.of_sealed_column
    return Entry(replace(declared.column, schema=None), target, rules_of(session, target))


def _naming_any_tenant(target: Target) -> Callable[[str], str]:
    """A tenant's types, functions and views are in its own schema."""
    own = re.compile(rf"""(?<![\w$".@]){re.escape(shown(target.table.schema))}\.""")
    return lambda sql: own.sub(f"{TENANT}.", sql) if target.schemas else sql


def _for_any_tenant(entry: Entry) -> Entry:
    target, rules, general = entry.target, entry.rules, _naming_any_tenant(entry.target)
    target = replace(
        target,
        table=Relation(TENANT, target.table.name),
        column_type=general(target.column_type),
        collation=target.collation and general(target.collation),
        base_type=target.base_type and general(target.base_type),
        pinned_name=None,
        former_tables=(),
        reader_schema=None,
    )
    rules = rules and replace(
        rules,
        type=general(rules.type),
        collation=rules.collation and general(rules.collation),
        default=rules.default and general(rules.default),
        checks=tuple(each._replace(test=general(each.test), identity="") for each in rules.checks),
    )
    return replace(entry, target=target, rules=rules)


def _as_regex(pattern: str) -> str:
    """What `fnmatchcase` matches, in PostgreSQL's syntax."""

    def part(found: re.Match[str]) -> str:
        if found[2]:
            return "[" + "^" * len(found[1]) + re.sub(r"([\\^\[\]])", r"\\\1", found[2]) + "]"
        return {"*": ".*", "?": "."}.get(found[0], re.escape(found[0]))

    return "^" + re.sub(r"\[(!?+)(.[^]]*)\]|.", part, pattern, flags=re.DOTALL) + "$"


def _views(db: Database, targets: Sequence[Target]) -> list[tuple[str, str]]:
    """An old history has them on the legacy column, which could then not be dropped."""
    with db.transaction(undo=True, search_path="pg_catalog", **TEXT_SETTINGS):
        unmoved = {
            name
            for t in targets
            for name, _ in db.rows(_UNMOVED_VIEWS, t.table.sql, t.legacy_column)
        }
        found: dict[str, str] = {}
        for target in targets:
            general, functions = _naming_any_tenant(target), [target.reader, target.matcher]
            for name, sql in db.rows(_MOVED_VIEWS, target.table.sql, target.new_column, functions):
                if name in unmoved:
                    continue
                # One that serves all the tenants, or that differs from its peers, keeps its name.
                if general(name) == name or found.setdefault(
                    general(name), general(sql)
                ) != general(sql):
                    found[name] = sql
    return sorted(found.items(), key=lambda view: TENANT not in view[0])
