"""Makes random statements over a few tables. Most are valid, and their names often collide."""

import random

TABLES = {
    "t": ["id", "a", "v", "b", "v_aegis"],
    "same": ["id", "a", "v", "b", "v_aegis"],
    "other": ["id", "v", "c"],
    "plain": ["id", "c"],
}
JOINS = ["JOIN", "LEFT JOIN", "FULL JOIN"]


class Generator:
    """A scope is a list of aliases, each with its columns, which are all integers.

    Unless it `is_wild`, a statement uses a column only by naming it.
    """

    def __init__(self, seed, is_wild):
        self.random, self.is_wild, self.count = random.Random(seed), is_wild, 0

    def pick(self, *choices, wild=()):
        return self.random.choice([*choices, *(wild if self.is_wild else ())])

    def alias(self):
        self.count += 1
        return f"x{self.count}"

    def column(self, scope):
        alias, columns = self.pick(*scope)
        name = self.pick(*columns)
        forms = [name, name, f"{alias}.{name}", f'"{alias}"."{name}"', f"({alias}).{name}"]
        wild = [f"{name}({alias})", f"({alias}.*).{name}", f"(to_jsonb({alias}) ->> '{name}')::int"]
        return self.pick(*forms, wild=wild)

    def whole(self, scope):
        alias, name = self.pick(*scope)[0], self.pick("v", "a")
        return self.pick(
            f"length({alias}::text)",
            f"length({alias}.to_jsonb::text)",
            f"length((row_to_json({alias})::jsonb - '{name}')::text)",
            f"length(ROW({alias}.*, 1)::text)",
            f"length((ARRAY[{alias}])[1]::text)",
            f"length(coalesce({alias}, {alias})::text)",
            f"(to_jsonb({alias}) ? '{name}')::int",
            f"(to_jsonb({alias}))['{name}']::int",
            f"(to_jsonb({alias}) #>> '{{{name}}}')::int",
            f"(jsonb_build_object('k', {alias}) -> 'k' ->> '{name}')::int",
            f"(jsonb_populate_record(NULL::other, to_jsonb({alias}))).v",
            f"(SELECT count(*)::int FROM jsonb_each(to_jsonb({alias})))",
            f"(SELECT ({self.alias()}.r).{name} FROM (SELECT {alias} AS r) x{self.count})",
        )

    def expression(self, scope, depth):
        def inner():
            return self.expression(scope, depth - 1)

        if depth <= 0:
            return self.column(scope)
        return self.pick(
            *[lambda: self.column(scope)] * 6,
            lambda: f"abs({inner()} - {inner()})",
            lambda: f"CASE WHEN {inner()} > 2 THEN {inner()} ELSE 0 END",
            lambda: f"coalesce({inner()}, 1)",
            lambda: f"({self.select(scope, depth - 1, 1)[0]} LIMIT 1)",
            lambda: f"EXISTS ({self.select(scope, depth - 1, None)[0]})::int",
            lambda: f"({inner()} IN ({self.select(scope, depth - 1, 1)[0]}))::int",
            wild=[lambda: self.whole(scope)] * 2,
        )()

    def source(self, outer, depth):
        """An item of FROM, and what it adds to the scope."""
        kind = self.pick("table", "table", *["subquery", "join"] * (depth > 0))
        alias = self.alias()
        if kind == "table":
            name = self.pick("t", *TABLES)
            text, columns = self.pick(name, f"public.{name}", f"ONLY {name}"), TABLES[name]
        elif kind == "subquery":
            text, columns = self.select(outer, depth - 1, None)
            text = f"({text})"
        else:
            left, lefts = self.source(outer, depth - 1)
            is_lateral = self.pick(False, False, True)
            right, rights = self.source(lefts + outer if is_lateral else outer, depth - 1)
            scope, shared = lefts + rights, self.pick(*lefts[0][1])
            text = self.pick(
                f"{left} CROSS JOIN {'LATERAL ' * right.startswith('(SELECT')}{right}",
                f"{left} JOIN {right} ON {self.column(scope + outer)} > 0",
                f"{left} {self.pick(*JOINS)} {right} USING ({shared})",
                wild=[f"{left} NATURAL {self.pick(*JOINS)} {right}"],
            )
            if self.pick(True, True, False):
                return f"({text})", scope
            text, columns = f"({text})", [name for _, names in scope for name in names]
        if self.pick(False, False, False, wild=[True]):
            names = ["p", "q", "r", "s", "u"][: self.random.randint(1, len(columns))]
            return f"{text} {alias} ({', '.join(names)})", [(alias, names + columns[len(names) :])]
        return f"{text} {alias}", [(alias, columns)]

    def select(self, outer, depth, width):
        """A query and its columns. With no `width` it may have a star."""
        source, own = self.source(outer, depth)
        scope = own + own + outer
        if width is None and self.pick(True, False):
            alias, columns = self.pick(*own)
            items = f"{alias}.*" if own[1:] else self.pick("*", f"{alias}.*")
        else:
            columns = self.random.sample(["v", "a", "c", "z"], width or 2)
            items = ", ".join(f"{self.expression(scope, depth)} AS {name}" for name in columns)
        head = self.pick("SELECT", "SELECT", "SELECT ALL", wild=["SELECT DISTINCT"])
        tail = self.pick(
            *("", "", f"WHERE {self.expression(scope, depth)} > 0"),
            f"ORDER BY {self.column(scope)}",
            wild=[f"ORDER BY {self.random.randint(1, len(columns))} DESC"],
        )
        text = f"{head} {items} FROM {source} {tail}"
        kind = self.pick(*["plain"] * 4, *["with", "union"] * (depth > 0))
        if kind == "with":
            name = self.pick("w", "plain", "other")
            return f"WITH {name} AS ({text}) SELECT * FROM {name}", columns
        if kind == "union" and ("*" not in items or self.is_wild):
            other = self.select(outer, depth - 1, None if "*" in items else len(columns))[0]
            how = self.pick("UNION DISTINCT", "UNION ALL", "EXCEPT", "INTERSECT ALL")
            return f"({text}) {how} ({other})", columns
        return text, columns

    def statement(self):
        name = self.pick("t", "t", "other")
        own = [("d", TABLES[name])]
        source, joined = self.source([], 1)
        scope, target = own + joined, self.pick(*TABLES[name])
        value, test = self.expression(scope, 1), f"{self.expression(scope, 1)} > 0"
        returning = "RETURNING " + self.pick(self.column(own), "d.id", wild=["*", "d"])
        listed = self.pick(f"({target})", wild=[""])
        return self.pick(
            *[lambda: self.select([], 2, self.pick(1, 2, wild=[None]))[0]] * 8,
            lambda: f"UPDATE {name} d SET {target} = {value} FROM {source} WHERE {test}",
            lambda: f"UPDATE {name} d SET (id, {target}) = ({self.select(own, 1, 2)[0]} LIMIT 1)",
            lambda: f"DELETE FROM {name} d USING {source} WHERE {test} {returning}",
            lambda: f"INSERT INTO {name} AS d {listed} {self.select([], 1, 1)[0]} {returning}",
            lambda: (
                f"MERGE INTO {name} d USING {source} ON false WHEN MATCHED AND {test} THEN DELETE "
                f"WHEN NOT MATCHED THEN INSERT ({target}) VALUES ({self.column(joined)})"
            ),
            wild=[lambda: f"INSERT INTO {name} {self.select([], 1, None)[0]} RETURNING id"],
        )()
