"""What the catalog says of the names in the user's SQL."""

import re
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from aegis_migrate.checks.usersql.usage import UNKNOWN, Column, Copy, Fit, Row, Value, tables_of
from aegis_migrate.database.connection import Database
from aegis_migrate.database.quoting import Relation
from aegis_migrate.schema.target import Target

# The relation whose rows a type t holds, alone or in an array or a domain.
ROW_OF_TYPE = """(SELECT max(e.typrelid) FROM pg_type e
    WHERE e.oid IN (t.oid, t.typelem, t.typbasetype))"""
_RELATIONS = """
    WITH RECURSIVE ours (root, oid) AS (
        SELECT c.oid, c.oid FROM pg_class c JOIN pg_namespace n ON n.oid = c.relnamespace
        WHERE (n.nspname, c.relname) IN (SELECT * FROM unnest($1::name[], $2::name[]))
        UNION SELECT root, inhrelid FROM ours JOIN pg_inherits ON inhparent = oid)
    SELECT c.oid, n.nspname, c.relname, rn.nspname, r.relname
    FROM pg_class c JOIN pg_namespace n ON n.oid = c.relnamespace
    LEFT JOIN ours ON ours.oid = c.oid JOIN pg_class r ON r.oid = coalesce(root, c.oid)
    JOIN pg_namespace rn ON rn.oid = r.relnamespace
    WHERE c.relkind IN ('r', 'p', 'v', 'm', 'f', 'c') AND c.relpersistence <> 't'
      AND n.nspname NOT IN ('pg_catalog', 'information_schema', 'aegis', 'aegis_migrate')
      AND c.relname !~ '^pg_stat_statements'
    ORDER BY n.nspname = ANY (current_schemas(false)) DESC, 2"""
# The functions that return rows of the relations $1, and the relations with a column of such rows.
_HOLDERS = """
    WITH types AS (SELECT t.oid, r.typrelid FROM pg_type r
        JOIN pg_type t ON t.oid IN (r.oid, r.typarray) WHERE r.typrelid = ANY ($1::oid[]))
    SELECT proname, typrelid, true FROM pg_proc JOIN types t ON t.oid = prorettype
    UNION SELECT relname, typrelid, false FROM pg_attribute JOIN types t ON t.oid = atttypid
    JOIN pg_class c ON c.oid = attrelid"""
_GENERIC = """SELECT DISTINCT proname::text FROM pg_proc WHERE proargtypes::oid[] && ARRAY(
    SELECT oid FROM pg_type WHERE typtype = 'p' AND typname ~ '^(any|_?record)')"""
_TABLE = """(SELECT oid FROM pg_class
    WHERE relname = $2 AND relnamespace = (SELECT oid FROM pg_namespace WHERE nspname = $1))"""
_COLUMNS = f"""SELECT attname, attnum, atttypid::regtype::text, {ROW_OF_TYPE}
    FROM pg_attribute JOIN pg_type t ON t.oid = atttypid
    WHERE attrelid = {_TABLE} AND attnum > 0 AND NOT attisdropped ORDER BY attnum"""
_CONSTRAINED = f"""SELECT attname FROM pg_constraint
    JOIN pg_attribute ON attrelid = conrelid AND attnum = ANY (conkey)
    WHERE conrelid = {_TABLE} AND conname = $3"""


class Attribute(NamedTuple):
    number: int
    type: str
    row: Row  # if that type is a relation's


class Tables:
    """`ours` are those that the caller asks about. A partition of one stands for that table."""

    def __init__(
        self, db: Database, ours: Collection[Relation], targets: Collection[Target] = ()
    ) -> None:
        self.ours = frozenset(ours)
        self.moving = {(t.table, t.column): t.new_column for t in targets}
        self._own_names = {(t.table, t.rehearsal_column): t.column for t in targets}
        self._db = db
        self._columns: dict[Relation, dict[str, Attribute]] = {}
        self._by_name: dict[str, dict[str, Relation]] = {}
        self.by_oid: dict[int, Relation] = {}
        wanted = [each.schema for each in self.ours], [each.name for each in self.ours]
        for oid, schema, name, *root in db.rows(_RELATIONS, *wanted):
            self.by_oid[oid] = self._by_name.setdefault(name, {})[schema] = Relation(*root)
        self._our_names = [
            (schema, name, table)
            for name, found in self._by_name.items()
            for schema, table in found.items()
            if table in self.ours
        ]
        holders = db.rows(_HOLDERS, [oid for oid, t in self.by_oid.items() if t in self.ours])
        self.results = {name: self.by_oid[oid] for name, oid, is_function in holders if is_function}
        self.generic = set(db.column(_GENERIC))  # the functions that take a row of any type
        self._by_word: dict[str, set[Relation]] = {}
        named = [(name, table) for _, name, table in self._our_names]
        for name, table in named + [(name, self.by_oid[oid]) for name, oid, _ in holders]:
            self._by_word.setdefault(max(words(name), key=len), set()).add(table)

    @classmethod
    def of(cls, db: Database, targets: Collection[Target]) -> "Tables":
        return cls(db, {target.table for target in targets}, targets)

    def find(self, name: Sequence[str], schemas: Sequence[str] = ()) -> Relation | None:
        """An unqualified name is looked for in `schemas`, then in `ours`, then anywhere."""
        found = self._by_name.get(name[-1], {}) if name else {}
        if len(name) > 1:
            return found.get(name[-2])
        likely = [found[each] for each in schemas if each in found]
        likely += [table for table in found.values() if table in self.ours]
        return next(iter([*likely, *found.values()]), None)

    def candidates(self, name: Sequence[str]) -> list[Relation]:
        """Each of `ours` that a name could mean, under any search_path and at run time."""
        schema, table = (UNKNOWN, *name)[-2:]
        if UNKNOWN not in table:
            found = [(s, table, t) for s, t in self._by_name.get(table, {}).items()]
        else:
            found = [each for each in self._our_names if may_be(table, each[1])]
        return list({t: 0 for s, _, t in found if t in self.ours and may_be(schema, s)})

    def mentioned_in(self, text: str) -> set[Relation]:
        """Those of `ours` that a text could mean, by its words alone."""
        if 'u&"' in text.lower():  # any name can be spelled in escapes
            return set(self.ours)
        return {table for word in words(text) for table in self._by_word.get(word, ())}

    def column(self, table: Relation, name: str) -> Column:
        """A legacy column goes by its own name, even while a rehearsal hides it."""
        return table, self._own_names.get((table, name), name)

    def columns(self, table: Relation) -> dict[str, Attribute]:
        """In the table's order."""
        if table not in self._columns:
            self._columns[table] = {
                self.column(table, name)[1]: Attribute(number, kind, self.row_of(oid))
                for name, number, kind, oid in self._db.rows(_COLUMNS, table.schema, table.name)
            }
        return self._columns[table]

    def row_of(self, oid: int) -> Row:
        return (self.by_oid[oid],) if oid in self.by_oid else ()

    def constrained(self, table: Relation, constraint: str) -> list[str]:
        return self._db.column(_CONSTRAINED, table.schema, table.name, constraint)

    def values(self, row: Row) -> list[Value]:
        """Each position of a row that is known."""
        found = []
        for each in row:
            if isinstance(each, Relation):
                found += [Value(n, (each, n), a.row) for n, a in self.columns(each).items()]
            elif each:
                found.append(each)
        return found

    def pairs(self, copy: Copy) -> Iterator[tuple[Column, Column]]:
        """Each column that a copy reads, with the column that it goes to."""
        sources, intos = self.values(copy.source), self.values(copy.into)
        found = list(zip(sources, intos, strict=False))
        if copy.fit is Fit.UNION:
            return
        if None in copy.into:  # dynamic SQL: any table with all the source's columns could be meant
            found = []
            for source in tables_of(copy.source):
                for table in self.ours:
                    if self.columns(source).keys() <= self.columns(table).keys():
                        yield from self.pairs(Copy((source,), (table,), Fit.BY_NAME))
        elif copy.fit is Fit.DOCUMENT:
            found = [(source, intos[0]) for source in sources]
        elif copy.fit is Fit.BY_NAME or None in copy.source:
            found = [(a, b) for a in sources for b in intos if a.name == b.name]
        yield from ((a.column, b.column) for a, b in found if a.column and b.column)


def words(text: str) -> list[str]:
    return ["", *re.findall(r"\w+", text.replace(UNKNOWN, " ").lower())]


def may_be(pattern: str, name: str) -> bool:
    """Whether a name with parts that are known only at run time could be this one."""
    first, *others = pattern.split(UNKNOWN)
    return name.startswith(first) and name.endswith(others[-1]) if others else name == first
