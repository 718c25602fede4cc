"""Reads one SQL statement: the columns that it names, and the rows that it copies."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

from aegis_migrate.checks.usersql.sqltext import Tokens, at, dotted, find, flattened, split
from aegis_migrate.checks.usersql.table_names import TableNames
from aegis_migrate.checks.usersql.usage import Column, Copy, Fit, Row, Usage, Value, tables_of
from aegis_migrate.database.quoting import Relation

_CLAUSES = {"where", "group", "having", "window", "order", "limit", "offset", "fetch", "for"}
_CASE_WORDS = ("case", "when", "then", "else", "end")
_SET_OPERATIONS = {"union", "intersect", "except"}
QUERIES = {"select", "values", "table", "with", "insert", "update", "delete", "merge"}
_NOT_ALIASES = {
    *_CLAUSES,
    *("on", "using", "join", "left", "right", "inner", "full", "cross", "natural", "set"),
    *("returning", "when", "tablesample", "with", "from", "to"),
}


@dataclass(frozen=True)
class Scope:
    """The names that a part of a statement can see. What it finds goes into `usage`."""

    names: TableNames
    usage: Usage
    schemas: Sequence[str] = ()  # where unqualified names most likely are
    variables: Mapping[str, Row] = field(default_factory=dict)
    queries: Mapping[str, Row] = field(default_factory=dict)  # CTEs and transition tables
    levels: tuple[Mapping[str, Row], ...] = ()  # each FROM clause's aliases, innermost first

    def read(self, some: Tokens) -> Row:
        """Records what a query or an expression uses, and returns the row that a query gives."""
        first = at(some, 0)
        if first.key == "with":
            return self._with(some)
        if first.key == "insert":
            return self._insert(some)
        if find(some, _SET_OPERATIONS) < len(some):
            arms = [each[each[0].key == "all" :] for each in split(some, *_SET_OPERATIONS)]
            rows = [self.read(arm) for arm in arms] or [()]
            self.usage.copies += [Copy(row, rows[0], Fit.UNION) for row in rows[1:]]
            return rows[0]
        if len(some) == 1 and first.key == "(":
            return self.read(first.inner)
        scope = self
        if first.key in QUERIES or first.key in ("perform", "copy"):
            aliases, some = self._sources(some)
            scope = replace(self, levels=(aliases, *self.levels))
            if first.key in ("update", "merge"):
                scope._assignments(some, next(iter(aliases.values()), (None,)))
            if first.key == "copy" and at(some, 1).key != "(":
                self.usage.copies += [Copy(row, (None,), Fit.ANY) for row in aliases.values()]
        scope._names(some)
        return scope._output(some)

    def row(self, some: Tokens) -> Row | None:
        """The whole row that an expression gives, if it gives one."""
        first, last = at(some, 0), at(some, len(some) - 1)
        if last.key == "*" and len(some) > 2 and some[-2].key == ".":
            return self.row(some[:-2])
        if casts := [index for index, token in enumerate(some) if token.key == "::"]:
            table = self.table(dotted(some, casts[-1] + 1)[0])
            return (table,) if table else self.row(some[: casts[0]])
        name, end = dotted(some)
        if name and end == len(some):
            visible = (*self.levels, self.variables)
            return next((each[name[-1]] for each in visible if name[-1] in each), None)
        if first.key == "case":
            results = split(some, *_CASE_WORDS)
            return next(filter(None, map(self.row, results)), None)
        if first.key == "array" and last.key == "[":
            return self.row(last.inner[: find(last.inner, {","})])
        if last.key != "(" or end != len(some) - 1 or at(last.inner, 0).key in QUERIES:
            return None
        parts, function = split(last.inner, ","), name[-1] if name else ""
        if function == "row" or (not function and len(parts) > 1):
            return self.items(last.inner)
        if function == "cast":
            table = self.table(dotted(last.inner, find(last.inner, {"as"}) + 1)[0])
            return (table,) if table else self.row(last.inner[: find(last.inner, {"as"})])
        if function in ("", "coalesce", "unnest") or "populate_record" in function:
            return next(filter(None, map(self.row, parts)), None)
        return (self.names.results[function],) if function in self.names.results else None

    def items(self, some: Tokens) -> Row:
        """The row of a select list."""
        found: list[Relation | Value | None] = []
        for item in split(some, ","):
            if item[-1].key != "*":
                found.append(Value(item[-1].name, self._passed_on(item)))
            elif len(item) > 1:
                found += self.row(item) or (None,)
            else:
                found += [each for row in self._innermost().values() for each in row] or [None]
        return tuple(found)

    def tables_in(self, some: Tokens) -> Iterator[Relation]:
        """The tables whose whole rows an expression mentions."""
        for index, token in enumerate(some):
            yield from self.tables_in(token.inner)
            if token.name and (at(some, index + 1).key != "." or at(some, index + 2).key == "*"):
                yield from tables_of(self.row((token,)) or ())

    def table(self, name: tuple[str, ...]) -> Relation | None:
        return self.names.find(name, self.schemas)

    def relation(self, name: tuple[str, ...]) -> Row:
        if len(name) == 1 and name[0] in self.queries:
            return self.queries[name[0]]
        return (self.table(name),)

    def _innermost(self) -> Mapping[str, Row]:
        return self.levels[0] if self.levels else {}

    def _with(self, some: Tokens) -> Row:
        scope, index = self, 1 + (at(some, 1).key == "recursive")
        while True:
            body = find(some, {"as"}, index)
            while body < len(some) and some[body].key != "(":
                body += 1
            row = scope.read(at(some, body).inner)
            scope = replace(scope, queries={**scope.queries, at(some, index).name: row})
            if at(some, body + 1).key != ",":
                return scope.read(some[body + 1 :])
            index = body + 2

    def _insert(self, some: Tokens) -> Row:
        name, index = dotted(some, 2)
        table, alias = self.relation(name), name[-1] if name else ""
        if at(some, index).key == "as":
            alias, index = at(some, index + 1).name, index + 2
        end = find(some, {"conflict", "returning"}, index)
        self._fill(table, some[index : end - (at(some, end).key == "conflict")])
        scope = replace(self, levels=({alias: table}, {"excluded": table}, *self.levels))
        scope._names(some[end:])
        return scope.items(some[find(some, {"returning"}) + 1 :])

    def _fill(self, table: Row, some: Tokens) -> None:
        """Reads the optional column list of an INSERT, and the query after it."""
        into, fit, listed = table, Fit.AT_MOST, at(some, 0)
        if listed.key == "(" and at(listed.inner, 0).key not in QUERIES:
            names = [each[0].name for each in split(listed.inner, ",")]
            into, fit, some = self._listed(table, names), Fit.EXACT, some[1:]
        some = some[3:] if at(some, 0).key == "overriding" else some
        self.usage.copies.append(Copy(self.read(some), into, fit))

    def _listed(self, table: Row, names: list[str]) -> Row:
        owner = next(tables_of(table), None)
        self.usage.columns.update((owner, name) for name in names if owner)
        return tuple(Value(name, (owner, name) if owner else None) for name in names)

    def _assignments(self, some: Tokens, table: Row) -> None:
        """Reads the SET lists of an UPDATE or a MERGE, and the INSERTs of a MERGE."""
        for index, token in enumerate(some):
            if token.key not in ("set", "insert"):
                continue
            clause = some[index + 1 : find(some, {"from", "where", "returning", "when"}, index)]
            if token.key == "insert":
                self._fill(table, clause)
                continue
            for each in split(clause, ","):
                names = [name.name for name in each[0].inner or each[:1] if name.name]
                into = self._listed(table, names)
                self.usage.updated.update((t, name) for t in tables_of(table) for name in names)
                source = self.items(each[2:])
                if each[0].inner:
                    source = self.row(each[2:]) or self.read(each[2:])
                self.usage.copies.append(Copy(source, into, Fit.EXACT))

    def _sources(self, some: Tokens) -> tuple[dict[str, Row], Tokens]:
        """The tables of a query by their aliases, and the query without them."""
        aliases: dict[str, Row] = {}
        rest, index, is_list = [], 0, False
        while index < len(some):
            key, before = some[index].key, at(some, index - 1).key
            rest.append(some[index])
            index += 1
            if key in _CLAUSES or key in ("set", "returning", "when"):
                is_list = False
            elif (
                (key in ("from", "join") and before != "distinct" and some[0].key != "copy")
                or (key == "," and is_list)
                or (key in ("update", "table", "copy") and index == 1)
                or (key in ("into", "using") and some[0].key in ("merge", "delete"))
            ):
                is_list = True
                index = replace(self, levels=(aliases, *self.levels))._source(some, index, aliases)
        return aliases, tuple(rest)

    def _source(self, some: Tokens, start: int, aliases: dict[str, Row]) -> int:
        start += at(some, start).key in ("only", "lateral")
        name, end = dotted(some, start)
        group = at(some, end)
        if group.key != "(" or (name and some[0].key == "copy"):
            row = self.relation(name)
        elif name:
            end += 1
            self._names(some[start:end])
            row = self.row(some[start:end]) or (None,)
        elif find(group.inner, {"join"}) < len(group.inner) and group.inner[0].key not in QUERIES:
            joined, rest = self._sources((some[0]._replace(key="from"), *group.inner))
            aliases.update(joined)
            self._names(rest)
            return end + 1
        else:
            row, end = self.read(group.inner), end + 1
        end += at(some, end).key == "as"
        alias = at(some, end)
        has_alias = bool(alias.name) and alias.key not in _NOT_ALIASES
        aliases[alias.name if has_alias else name[-1] if name else str(start)] = row
        return end + has_alias

    def _output(self, some: Tokens) -> Row:
        key = at(some, 0).key
        if key == "values":
            return self.items(at(some, 1).inner)
        if key == "table":
            return next(iter(self._innermost().values()), (None,))
        if key != "select":
            return self.items(some[find(some, {"returning"}) + 1 :])
        start = 1 + (at(some, 1).key in ("all", "distinct")) + 2 * (at(some, 2).key == "on")
        return self.items(some[start : find(some, {"from", *_CLAUSES}, start)])

    def _names(self, some: Tokens) -> None:
        for index, token in enumerate(some):
            before, after = at(some, index - 1), at(some, index + 1)
            if token.inner:
                self.read(token.inner)
                self._call(before.name, token.inner)
            elif token.key == "::":
                self._cast(some, index)
            elif token.string and before.key in ("->", "->>"):
                self.usage.columns.update((each, token.string) for each in self.tables_in(some))
            elif token.name and before.key not in ("as", "::") and after.key != ".":
                is_alias = bool(before.name) and at(some, index - 2).key == "."
                if not is_alias and (after.key != "(" or before.key == "."):
                    self.usage.columns.update(self._columns(some, index))

    def _columns(self, some: Tokens, index: int) -> list[Column]:
        """The columns that the name at `index` may be."""
        name = some[index].name
        if at(some, index - 1).key == "." and index > 1:
            owner, start = some[index - 2 : index - 1], index - 2
            while at(some, start - 1).key == "." and start > 1:
                start -= 2
            row = self.row(owner) or (self.table(dotted(some[start : index - 1])[0]),)
            return [(table, name) for table in tables_of(row)]
        for level in self.levels:
            items = [each for row in level.values() for each in row]
            owners = [
                table for table in tables_of(tuple(items)) if name in self.names.columns(table)
            ]
            if owners or any(isinstance(each, Value) and each.name == name for each in items):
                return [(table, name) for table in owners]
        # The column may have another name for the time of a rehearsed drop.
        return [(t, name) for row in self._innermost().values() for t in tables_of(row)]

    def _passed_on(self, item: Tokens) -> Column | None:
        """The column that an expression gives unchanged."""
        if any("crypt" in token.name for token in flattened(item)):
            return None
        name, end = dotted(item)
        if at(item, end).key == "(" and at(item, end + 1).key == "." and not name:
            end += 3
        elif at(item, end).key == "(" and name in ((), ("coalesce",)):
            return next(filter(None, map(self._passed_on, split(item[end].inner, ","))), None)
        elif name == ("case",):
            branches = [each for each in split(item, "case", "when") if each[0].key != "end"]
            results = [r for each in branches for r in split(each, "then", "else", "end")[1:]]
            return next(filter(None, map(self._passed_on, results)), None)
        return next(iter(self._columns(item, end - 1)), None) if 0 < end <= len(item) else None

    def _cast(self, some: Tokens, index: int) -> None:
        table, start = self.table(dotted(some, index + 1)[0]), index - 1
        while at(some, start - 1).key in ("::", "."):
            start -= 2
        start -= at(some, start - 1).key in ("row", "coalesce")
        if table and (source := self.row(some[max(start, 0) : index])):
            self.usage.copies.append(Copy(source, (table,), Fit.EXACT))

    def _call(self, function: str, arguments: Tokens) -> None:
        if function and len(split(arguments, ",")) == 1:  # PostgreSQL treats f(p) as p.f
            self.usage.columns.update((t, function) for t in tables_of(self.row(arguments) or ()))
        if function == "cast":
            cut = find(arguments, {"as"})
            table, source = self.table(dotted(arguments, cut + 1)[0]), self.row(arguments[:cut])
            if table and source:
                self.usage.copies.append(Copy(source, (table,), Fit.EXACT))
        elif "populate_record" in function:
            cut = find(arguments, {","})
            into = self.row(arguments[:cut]) or (None,)
            sources = self.tables_in(arguments[cut:])
            self.usage.copies += [Copy((each,), into, Fit.BY_NAME) for each in sources]
