"""Probes that insert, update, delete and read a table's rows, in the old SQL and the new.

Each works on one sampled row. An insert puts that row back, so it meets every constraint.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

import psycopg

from aegis_migrate.checks.reader_path import Usage
from aegis_migrate.database.quoting import ROW, Relation, ident, literal, shown
from aegis_migrate.schema.target import Target
from aegis_migrate.trial.loading import NO_TRIGGERS
from aegis_migrate.trial.private_sql import PrivateSql
from aegis_migrate.trial.probes import NEW_SQL, OLD_SQL, Actor, Aspect, Kind, Probe, Prober
from aegis_migrate.trial.values import Values

# Gives the probes that work in phase 0: for these roles, or else for the owner.
Chooser = Callable[[Sequence[Probe], Sequence[Actor]], list[Probe]]

_COLUMNS = """SELECT attname::text, attidentity = 'a',
        attnotnull AND NOT atthasdef AND attidentity = '',
        EXISTS (SELECT FROM pg_index WHERE indrelid = attrelid AND indisprimary
                AND attnum = ANY (indkey)), format_type(atttypid, NULL)
    FROM pg_attribute WHERE attrelid = $1::regclass AND attnum > 0 AND NOT attisdropped
      AND attgenerated = '' ORDER BY attnum"""
_REFERRERS = """SELECT DISTINCT conrelid::regclass::text FROM pg_constraint
    WHERE confrelid = $1::regclass AND conrelid <> confrelid AND confdeltype IN ('a', 'r')"""
_GUESSES = """SELECT CASE WHEN typcategory = 'E' THEN (
        SELECT enumlabel::text FROM pg_enum WHERE enumtypid = t.oid ORDER BY enumsortorder LIMIT 1)
    WHEN typcategory = 'D' THEN '2020-01-01 00:00' WHEN typcategory = 'I' THEN '192.0.2.1'
    WHEN typcategory = 'A' OR typname IN ('json', 'jsonb') THEN '{}'
    WHEN typname = 'uuid' THEN repeat('1', 32) ELSE '1' END
    FROM pg_type t WHERE oid = $1::regtype"""


def guess(sql: PrivateSql, type_name: str) -> str:
    """A literal that the type accepts."""
    return literal(sql.db.value(_GUESSES, type_name) or "")


@dataclass(frozen=True)
class Template:
    table: Relation
    literals: Mapping[str, str] = field(repr=False)  # of the columns that are not migrated
    where: str = field(repr=False)
    updatable: str | None  # one of those columns
    plaintexts: Mapping[Target, bytes | None] = field(repr=False)
    tenants: Mapping[Target, bytes | None] = field(repr=False)


def template(sql: PrivateSql, table: Relation, migrated: Sequence[Values]) -> Template | None:
    """The row with the most values. An empty table is first given a row, if a guess will do."""
    db, legacy = sql.db, {each.target.column: each for each in migrated}
    every = db.rows(_COLUMNS, table.sql)
    if not db.value(f"SELECT true FROM {table.sql} LIMIT 1"):
        given = {name: guess(sql, kind) for name, _, needed, _, kind in every if needed}
        given |= {name: each.legacy_sql(b"2") or "NULL" for name, each in legacy.items()}
        sql.attempt(_insert(table, given), **NO_TRIGGERS)
    columns = [row for row in every if row[0] not in legacy]
    texts = ", ".join(f"quote_nullable({ROW}.{ident(row[0])}::text)" for row in columns)
    selected = ", ".join([f"ARRAY[{texts}]::text[]", *(f"ARRAY[{v.stored_sql}]" for v in migrated)])
    nulls = ", ".join(["NULL", *(each.target.stored_bytes() for each in migrated)])
    found = db.rows(
        f"SELECT {selected} FROM {table.sql} AS {ROW} ORDER BY num_nulls({nulls}) LIMIT 1"
    )
    if not found:
        return None
    literals = dict(zip((row[0] for row in columns), found[0][0], strict=True))
    keys = [name for name, _, _, is_key, _ in columns if is_key]
    tests = [f"{ident(name)} = {literals[name]}" for name in keys] or [
        f"{ident(name)}::text IS NOT DISTINCT FROM {value}" for name, value in literals.items()
    ]
    settable = sorted((row for row in columns if not row[1]), key=lambda row: row[3])
    plaintexts, tenants = {}, {}
    for each, (stored, tenant) in zip(migrated, found[0][1:], strict=True):
        plaintexts[each.target] = None if stored is None else each.open(stored, tenant)
        tenants[each.target] = tenant
    where, updatable = " AND ".join(tests) or "true", settable[0][0] if settable else None
    return Template(table, literals, where, updatable, plaintexts, tenants)


def _insert(table: Relation, values: Mapping[str, str]) -> str:
    if not values:
        return f"INSERT INTO {table.sql} DEFAULT VALUES"
    names, listed = ", ".join(map(ident, values)), ", ".join(values.values())
    return f"INSERT INTO {table.sql} ({names}) OVERRIDING SYSTEM VALUE VALUES ({listed})"


@dataclass(frozen=True)
class _Write:
    """One value for one column, as each version of the application writes it."""

    values: Values
    plaintext: bytes | None = field(repr=False)
    old: str = field(repr=False)
    usage: Usage | None  # None if the application seals values itself

    def columns(self, phases: range) -> dict[str, str]:
        target, plaintext = self.values.target, self.plaintext
        if phases == OLD_SQL:
            return {target.column: self.old}
        if self.usage:
            given = "NULL" if plaintext is None else self.values.plaintext_sql(plaintext)
            call = self.usage.write.replace(target.new_sql, "", 1).partition(" = ")[2]
            return {target.new_column: call.replace("($1", f"({given}", 1)}
        sealed = {
            target.new_column: "NULL" if plaintext is None else self.values.sealed_sql(plaintext)
        }
        return sealed if 5 in phases else {target.column: self.old, **sealed}


class TableProbes:
    def __init__(
        self, prober: Prober, choose: Chooser, row: Template, actors: Sequence[Actor], owner: Actor
    ) -> None:
        self._prober, self._choose, self._row, self._actors = prober, choose, row, actors
        self._probe = partial(Probe, Kind.WRITE, f"table {row.table}")
        self._owner = owner
        self._delete = f"DELETE FROM {row.table.sql} WHERE {row.where}"

    def all(self, migrated: Sequence[Values], usages: Mapping[Target, Usage]) -> Iterator[Probe]:
        row, table = self._row, self._row.table
        writes = [self._write(each, usages.get(each.target)) for each in migrated]
        yield from self._in_both(f"INSERT into {table}", self._insert_sql, writes, [self._delete])
        for write in writes:
            target, erasure = write.values.target, replace(write, plaintext=None, old="NULL")
            yield from self._in_both(f"UPDATE of {target}", self._update_sql, [write])
            if not isinstance(self._try(erasure), psycopg.errors.NotNullViolation):
                yield from self._in_both(f"UPDATE of {target} to NULL", self._update_sql, [erasure])
        if row.updatable:
            sql = self._update_sql({row.updatable: row.literals[row.updatable]})
            action = f"UPDATE of {table}.{shown(row.updatable)}"
            yield from self._choose([self._probe(action, self._owner, sql)], self._actors)
        room = [f"DELETE FROM {each}" for each in self._prober.db.column(_REFERRERS, table.sql)]
        delete = self._probe(f"DELETE from {table}", self._owner, self._delete, room)
        yield from self._choose([delete], self._actors)

    def reads(self, target: Target, form: str, actors: Sequence[Actor]) -> Iterator[Probe]:
        """The form is an expression on the alias p. What it should give is learnt in phase 1."""
        rest = f"FROM {target.table.sql} p WHERE {self._row.where}"
        action = f"SELECT of {target}"
        old = self._probe(action, self._owner, f"SELECT p.* IS NULL {rest}")
        phases = range(1 if target.reader else 3, 6)
        for actor in (probe.actor for probe in self._choose([old], actors)):
            action, sql = f"SELECT {form} FROM {target.table} p", f"SELECT {form} {rest}"
            yield Probe(Kind.READER, f"reader of {target}", action, actor, sql, phases=phases)

    def _write(self, values: Values, usage: Usage | None) -> _Write:
        """The first write that stores what it means to. A trigger may be what encrypts."""
        held, tenant = self._row.plaintexts[values.target], self._row.tenants[values.target]
        candidates = [
            _Write(values, plaintext, old, usage)
            for plaintext in (values.varied(held), *filter(None, [held]))
            for old in (values.legacy_sql(plaintext, tenant), values.as_column_sql(plaintext))
            if old
        ]
        key = (Aspect.PLAINTEXT, str(values.target))
        for write in candidates:
            outcome = self._try(write)
            if isinstance(outcome, dict) and repr(write.plaintext) in outcome[key]:
                return write
        return candidates[0]

    def _try(self, write: _Write) -> object:
        sql = self._update_sql(write.columns(OLD_SQL))
        return self._prober.run(self._probe("", self._owner, sql))

    def _in_both(
        self,
        action: str,
        build: Callable[[dict[str, str]], str],
        writes: Sequence[_Write],
        setup: Sequence[str] = (),
    ) -> Iterator[Probe]:
        """The new SQL should do what the old SQL did in phase 0."""

        def sql(phases: range) -> str:
            return build({k: v for write in writes for k, v in write.columns(phases).items()})

        first = self._probe(action, self._owner, sql(OLD_SQL), setup)
        if not writes:
            yield from self._choose([first], self._actors)
            return
        first = replace(first, action=f"{action} in the old SQL", phases=OLD_SQL)
        for old in self._choose([first], self._actors):
            yield old
            for phases in [NEW_SQL] if writes[0].usage else [range(2, 5), range(5, 6)]:
                new = partial(sql, phases)
                yield replace(old, action=f"{action} in the new SQL", sql=new, phases=phases)

    def _insert_sql(self, values: dict[str, str]) -> str:
        return _insert(self._row.table, {**self._row.literals, **values})

    def _update_sql(self, values: dict[str, str]) -> str:
        assignments = ", ".join(f"{ident(name)} = {value}" for name, value in values.items())
        return f"UPDATE {self._row.table.sql} SET {assignments} WHERE {self._row.where}"
