"""Follows rows and dynamic SQL through a function's body, and into the functions it calls."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from aegis_migrate.checks.usersql import sqltext
from aegis_migrate.checks.usersql.scope import Scope
from aegis_migrate.checks.usersql.sqltext import Tokens, at, dotted, find, flattened, split
from aegis_migrate.checks.usersql.table_names import TableNames
from aegis_migrate.checks.usersql.usage import Column, Copy, Fit, Row, Usage, Value, tables_of

_MAX_CALL_DEPTH = 8


@dataclass(frozen=True)
class Function:
    name: str
    label: str
    source: str
    schemas: list[str]  # where its unqualified names most likely are
    has_path: bool  # it sets its own search_path
    is_sql: bool
    parameters: list[tuple[str, Row | None]]
    returns: Row | None


@dataclass
class Body:
    """Statements are read in order, as if every branch were taken."""

    names: TableNames
    functions: Mapping[str, list[Function]]  # the functions whose calls are followed
    schemas: list[str]
    usage: Usage = field(default_factory=Usage)
    variables: dict[str, Row] = field(default_factory=dict)  # the variables that hold rows
    texts: dict[str, str] = field(default_factory=dict)  # the text of the other variables
    queries: dict[str, Row] = field(default_factory=dict)
    assigned: set[Column] = field(default_factory=set)  # in a row that is returned
    encrypted: set[Column] = field(default_factory=set)  # by an UPDATE
    followed: dict[tuple[object, ...], set[Column]] = field(
        default_factory=dict
    )  # each call, and its result
    depth: int = 0
    _typed: set[str] = field(default_factory=set)
    _fields: dict[str, set[Column]] = field(default_factory=dict)  # assigned, by variable
    _returns: Row | None = None
    _is_declaring: bool = False

    def run(self, function: Function) -> None:
        own, given = function.schemas, self.schemas
        self.schemas, self._returns = own if function.has_path else given + own, function.returns
        for number, (name, row) in enumerate(function.parameters, start=1):
            if row:
                self.variables |= {name: row, f"${number}": row}
                self._typed.add(name)
        last: Row = ()
        for each in sqltext.statements(function.source):
            last = self.statement(each) or last
        if function.is_sql and function.returns and len(last) + len(list(tables_of(last))) > 1:
            self.usage.copies.append(Copy(last, function.returns, Fit.EXACT))
        for name in ("new", *(name for name, _ in function.parameters)):
            self.assigned |= self._fields.get(name, set())

    def statement(self, some: Tokens) -> Row:
        """Returns the row that the statement gives."""
        key = at(some, 0).key
        name, end = dotted(some)
        if key in ("declare", "begin"):
            self._is_declaring = key == "declare"
        elif self._is_declaring:
            self._declare(some)
        elif name and at(some, end).key in (":=", "="):
            self._assign(name, some[end + 1 :])
        elif key == "for":
            start = find(some, {"in"})
            self._store(split(some[1:start], ","), self._query(some[start + 1 :]))
        elif key == "open" and find(some, {"for"}) < len(some):
            self.variables[at(some, 1).name] = self._query(some[find(some, {"for"}) + 1 :])
        elif key == "return":
            self._return(some[1:])
        elif key == "create" and (start := find(some, {"table"})) < len(some):
            self._create_table(some[start + 1 :])
        elif key == "do":
            for each in sqltext.statements(";".join(token.string for token in some)):
                self.statement(each)
        elif key == "call":
            self.assigned |= self._calls(some)
            self._scope().read(some)
        else:
            targets, query = _without_into(some)
            row = self._query(query[-1:] if key == "fetch" else query)
            self._store(targets, row)
            if any(each[0].name == "new" and len(each) == 1 for each in targets):
                self._assign(("new",), query)
            return row
        return ()

    def _scope(self, variables: Mapping[str, Row] | None = None) -> Scope:
        visible = {**self.variables, **(variables or {})}
        return Scope(self.names, self.usage, self.schemas, visible, self.queries)

    def _query(self, some: Tokens) -> Row:
        self._calls(some)
        scope, parts = self._scope(), [some]
        if at(some, 0).key == "execute":
            scope.read(some[1:])
            using = find(some, {"using"})
            given = enumerate(map(scope.row, split(some[using + 1 :], ",")), start=1)
            scope = self._scope({f"${number}": row for number, row in given if row})
            parts = list(sqltext.statements(sqltext.evaluate(some[1:using], self.texts)))
        row: Row = ()
        for part in parts:
            self.usage.updated.clear()
            row = scope.read(part) or scope.row(part) or ()
            called = {token.name for token in flattened(part) if "encrypt" in token.name}
            if any(not name.startswith("aegis_") for name in called):
                self.encrypted |= self.usage.updated
        return row

    def _declare(self, some: Tokens) -> None:
        name, start = some[0].name, 1 + (at(some, 1).key == "constant")
        kind, end = dotted(some, start)
        if at(some, end + 1).key == "type":
            self._scope().read(some[start:end])
        elif table := self.names.find(kind, self.schemas):
            self.variables[name] = (table,)
            self._typed.add(name)
        value = some[find(some, {":=", "=", "default", "for", "is"}, start) + 1 :]
        if kind == ("alias",):
            self._fields[name] = self._fields.setdefault(at(value, 0).name, set())
        if value:
            self._assign((name,), value)

    def _assign(self, name: tuple[str, ...], value: Tokens) -> None:
        row, scope = self._query(value), self._scope()
        if len(name) > 1:
            self._set_field(name, scope.items(value))
            return
        self.texts[name[0]] = sqltext.evaluate(value, self.texts)
        changed = self._fields.setdefault(name[0], set())
        changed |= self._calls(value) | self._overwritten(value)
        if len(value) == 1:
            changed |= self._fields.get(value[0].name, set())
        if row := scope.row(value) or row:
            self._store([(sqltext.Token('"', name[0]),)], row)

    def _overwritten(self, value: Tokens) -> set[Column]:
        """The fields that jsonb_populate_record(NEW, ...) or NEW #= hstore(...) may replace."""
        every = list(flattened(value))
        if not any("populate_record" in each.name or each.key == "#" for each in every):
            return set()
        words = {each.string or self.texts.get(each.name, "") for each in every}
        words |= {each.name for word in words for each in flattened(sqltext.tokens(word))}
        if any(each.name == "tg_argv" for each in every):
            words |= {text for name, text in self.texts.items() if name.startswith("tg_argv")}
        return {(table, word) for table in self._scope().tables_in(value) for word in words}

    def _set_field(self, name: tuple[str, ...], source: Row) -> None:
        for table in tables_of(self.variables.get(name[-2], ())):
            column = (table, name[-1])
            self._fields.setdefault(name[-2], set()).add(column)
            self.usage.columns.add(column)
            self.usage.copies.append(Copy(source, (Value(name[-1], column),), Fit.ANY))

    def _store(self, targets: list[Tokens], row: Row) -> None:
        names = [dotted(each)[0] or ("",) for each in targets]
        for name in names:
            if len(name) > 1:
                self._set_field(name, ())
        if len(names) > 1:
            self.usage.copies.append(Copy(row, tuple(Value(n[-1]) for n in names), Fit.ANY))
        elif names and len(names[0]) == 1:
            variable = names[0][0]
            if variable == "new":
                self._fields.setdefault("new", set()).update(self._replaced(row))
            if variable in self._typed or variable in ("new", "old"):
                self.usage.copies.append(Copy(row, self.variables.get(variable, ()), Fit.ANY))
            else:
                self.variables[variable] = row

    def _replaced(self, row: Row) -> Iterator[Column]:
        """The fields of NEW that get another value when it is set from a list of values."""
        for table in tables_of(self.variables.get("new", ())):
            for name, value in zip(self.names.columns(table), row, strict=False):
                if isinstance(value, Value) and value.column != (table, name) and len(row) > 1:
                    yield table, name

    def _return(self, value: Tokens) -> None:
        if at(value, 0).key == "query":
            row = self._query(value[1:])
            self.usage.copies.append(Copy(row, self._returns or row, Fit.EXACT))
            return
        self._query(value)
        self.assigned |= self._calls(value) | self._overwritten(value)
        self.assigned |= self._fields.get(at(value, 0).name, set())

    def _create_table(self, some: Tokens) -> None:
        name, end = dotted(some, 3 if at(some, 0).key == "if" else 0)
        row, listed = self._query(some[find(some, {"as"}) + 1 :]), at(some, end).inner
        for each in split(listed, ","):
            is_like = each[0].key == "like"
            row += self._scope().relation(dotted(each, 1)[0]) if is_like else (Value(each[0].name),)
        self.queries[name[-1] if name else ""] = row

    def _calls(self, some: Tokens) -> set[Column]:
        """Reads the functions that are called here. Returns the fields that they assign."""
        assigned: set[Column] = set()
        for index, token in enumerate(some):
            if token.key != "(":
                continue
            assigned |= self._calls(token.inner)
            for function in self.functions.get(at(some, index - 1).name, ()):
                schema = at(some, index - 3).name if at(some, index - 2).key == "." else None
                if function.has_path or schema is None or function.schemas in ([schema], []):
                    assigned |= self._call(function, split(token.inner, ","))
        return assigned

    def _call(self, function: Function, arguments: list[Tokens]) -> set[Column]:
        callee = Body(self.names, self.functions, self.schemas, self.usage)
        scope, names = self._scope(), [name for name, _ in function.parameters]
        if len(arguments) > len(names) or self.depth > _MAX_CALL_DEPTH:
            return set()
        for number, (name, argument) in enumerate(zip(names, arguments, strict=False), start=1):
            is_named = at(argument, 1).key in ("=>", ":=")
            value = argument[2 * is_named :]
            for label in [argument[0].name] if is_named else [name, f"${number}"]:
                callee.texts[label] = sqltext.evaluate(value, self.texts)
                if row := scope.row(value):
                    callee.variables[label] = row
                    declared = dict(function.parameters).get(label)
                    if declared and declared != row and at(value, 0).key != "row":
                        return set()  # another function of the same name
        call = (function.label, *callee.variables.items(), *callee.texts.items())
        if call not in self.followed:
            self.followed[call] = callee.assigned
            callee.followed, callee.encrypted = self.followed, self.encrypted
            callee.depth = self.depth + 1
            callee.run(function)
        return self.followed[call]


def _without_into(some: Tokens) -> tuple[list[Tokens], Tokens]:
    """The variables of a statement's INTO clause, and the statement without that clause."""
    start = find(some, {"into"})
    while at(some, start - 1).key in ("insert", "merge") and start < len(some):
        start = find(some, {"into"}, start + 1)
    first = end = start + 1 + (at(some, start + 1).key == "strict")
    while at(some, end := dotted(some, end)[1]).key == ",":
        end += 1
    return split(some[first:end], ","), some[:start] + some[end:]
