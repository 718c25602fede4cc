"""Probes of the user's views, materialized views and functions."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import islice, product

from aegis_migrate.database.quoting import Relation, ident, literal, shown
from aegis_migrate.trial.actors import SOUNDS_SECRET, Actors, secret_for
from aegis_migrate.trial.probes import TIMEOUT, Actor, Kind, Probe, Prober
from aegis_migrate.trial.production import USERS_SCHEMA
from aegis_migrate.trial.values import Columns
from aegis_migrate.trial.writes import Chooser, Template, guess

_MOST_CALLS = 24
_NOT_IN_EXTENSION = "NOT EXISTS (SELECT FROM pg_depend WHERE objid = {}.oid AND deptype = 'e')"
_GRANTEES = """ARRAY(SELECT DISTINCT pg_get_userbyid(grantee)::text FROM aclexplode({})
    WHERE grantee <> 0 ORDER BY 1 LIMIT 4)"""
_VIEWS = f"""SELECT n.nspname, c.relname, c.relkind = 'm', {_GRANTEES.format("relacl")},
        ARRAY(SELECT attname::text FROM pg_attribute WHERE attrelid = c.oid AND attnum > 0
              AND pg_column_is_updatable(c.oid, attnum, true) ORDER BY attnum),
        ARRAY(SELECT attname::text FROM pg_attribute WHERE attrelid = c.oid AND attnum > 0),
        CASE WHEN relhastriggers OR (SELECT count(*) > 1 FROM pg_rewrite WHERE ev_class = c.oid)
             THEN pg_relation_is_updatable(c.oid, true) ELSE 0 END
    FROM pg_class c JOIN pg_namespace n ON n.oid = c.relnamespace
    WHERE c.relkind IN ('v', 'm') AND {USERS_SCHEMA} AND {_NOT_IN_EXTENSION.format("c")}
    ORDER BY c.oid"""
_UPDATE, _INSERT, _DELETE = 4, 8, 16  # bits of pg_relation_is_updatable
_FUNCTIONS = f"""SELECT n.nspname, p.proname, oidvectortypes(proargtypes), prokind = 'p',
        l.lanname = 'sql', prosrc, {_GRANTEES.format("proacl")},
        (SELECT coalesce(json_agg(json_build_array(
                    coalesce(name, ''), format_type(type, NULL), coalesce(mode, 'i'))), '[]')
         FROM unnest(coalesce(proallargtypes, proargtypes::oid[]), proargnames, proargmodes)
              AS a (type, name, mode)
         WHERE mode IS NULL OR mode IN ('i', 'b', 'v') OR prokind = 'p')
    FROM pg_proc p JOIN pg_namespace n ON n.oid = pronamespace
    JOIN pg_language l ON l.oid = prolang
    WHERE prokind IN ('f', 'p') AND {USERS_SCHEMA} AND {_NOT_IN_EXTENSION.format("p")}
      AND prorettype NOT IN ('trigger'::regtype, 'event_trigger'::regtype) ORDER BY p.oid"""
_NUMBERS, _TEXTS = ("integer", "bigint", "smallint", "numeric"), ("text", "character varying")


class ObjectProbes:
    """Each object is tried by the playbook's roles, and by roles that it is granted to."""

    def __init__(
        self,
        prober: Prober,
        choose: Chooser,
        actors: Actors,
        listed: Sequence[Actor],
        columns: Columns,
        templates: Sequence[Template],
    ) -> None:
        self._prober, self._choose, self._actors, self._listed = prober, choose, actors, listed
        self._columns, self._templates = columns, templates
        names = "|".join(re.escape(target.table.name.lower()) for target in columns)
        self._migrated_names = re.compile(rf"(from|join|into|update)\s+(\S+\.)?\"?({names})\b")

    def _users(self, grantees: list[str]) -> list[Actor]:
        return list({a.name: a for a in (*self._listed, *self._actors.behind(grantees))}.values())

    def views(self) -> Iterator[Probe]:
        for schema, name, is_stored, grantees, *writable in self._prober.db.rows(_VIEWS):
            view, users = Relation(schema, name), self._users(grantees)
            subject = f"{'materialized ' * is_stored}view {view}"
            finder = f"to_regclass({literal(view.sql)})"
            probe = partial(Probe, Kind.OBJECT, subject, actor=self._actors.owner, finder=finder)
            read = probe(f"SELECT from {view}", sql=f"SELECT * FROM {view.sql}")
            yield from self._choose([read], users)
            if is_stored:  # what it holds is compared once the refresh is known to work
                refresh = f"REFRESH MATERIALIZED VIEW {view.sql}"
                yield from self._choose([probe(f"REFRESH of {view}", sql=refresh)], [])
                fresh = replace(read, action=f"SELECT from {view}, refreshed", earlier=[refresh])
                yield from self._choose([fresh], [])
            else:
                for candidates in self._writes_through(view, read, *writable):
                    yield from self._choose(candidates, users)

    def _writes_through(
        self, view: Relation, read: Probe, updatable: list[str], every: list[str], events: int
    ) -> Iterator[list[Probe]]:
        """For a view with INSTEAD OF triggers or rules. Its first row is written back."""
        if not events or not (row := self._first_row(view, every)):
            return
        key, names = every[0], updatable or every
        where = f"WHERE {ident(key)}::text IS NOT DISTINCT FROM {row[key]}"
        probe = partial(replace, read)
        if events & _UPDATE:
            changed = {name: self._varied(row[name]) for name in names}
            yield [
                probe(action=f"UPDATE of {view}", sql=f"UPDATE {view.sql} SET {listed} {where}")
                for values in (changed, row)
                for listed in [", ".join(f"{ident(name)} = {values[name]}" for name in names)]
            ]
        if events & _INSERT:
            listed, values = ", ".join(map(ident, names)), ", ".join(row[name] for name in names)
            sql = f"INSERT INTO {view.sql} ({listed}) VALUES ({values})"
            yield [
                probe(action=f"INSERT into {view}", sql=sql, setup=each) for each in self._rooms()
            ]
        if events & _DELETE:
            yield [probe(action=f"DELETE from {view}", sql=f"DELETE FROM {view.sql} {where}")]

    def _first_row(self, view: Relation, columns: list[str]) -> dict[str, str]:
        sql, db = self._prober.sql, self._prober.db
        listed = ", ".join(f"quote_nullable({ident(c)}::text) AS {ident(c)}" for c in columns)
        query = f"SELECT {listed} FROM {view.sql} LIMIT 1"
        with db.transaction(undo=True):
            sql.run(self._actors.owner.settings_sql)
            return (
                {}
                if sql.attempt(query, statement_timeout=TIMEOUT)
                else next(iter(sql.run(query)[1]), {})
            )

    def _varied(self, value: str) -> str:
        """Another value, if this one is a plaintext."""
        for row in self._templates:
            for target, held in row.plaintexts.items():
                values = self._columns[target]
                if held and values.plaintext_sql(held) == value:
                    return values.plaintext_sql(values.varied(held))
        return value

    def _rooms(self, text: str = "") -> list[list[str]]:
        """Nothing, and then what lets a sampled row be inserted again."""
        rows = [row for row in self._templates if not text or row.table.name.lower() in text]
        return [[], [f"DELETE FROM {row.table.sql}" for row in rows or self._templates]]

    def functions(self) -> Iterator[Probe]:
        for schema, name, types, is_procedure, is_sql, *rest in self._prober.db.rows(_FUNCTIONS):
            code, grantees, arguments = rest
            routine, text = Relation(schema, name), code.lower()
            subject = f"function {routine}({types})"
            finder = f"to_regprocedure({literal(f'{routine.sql}({types})')})"
            probe = partial(Probe, Kind.OBJECT, subject, actor=self._actors.owner, finder=finder)
            probe = partial(probe, should_read=bool(self._migrated_names.search(text)))
            choices = [self._arguments(text, *argument) for argument in arguments]
            calls = sorted(
                islice(product(*(enumerate(each) for each in choices)), 5000),
                key=lambda call: sum(rank for rank, _ in call),
            )[:_MOST_CALLS]
            form = "CALL {}({})" if is_procedure else "SELECT {}({}) AS result"
            candidates = [
                probe(f"a call of {routine}", sql=sql, setup=room)
                for room in self._rooms(text)[: 1 + ("insert" in text)]
                for sql in (form.format(routine.sql, ", ".join(v for _, v in c)) for c in calls)
            ]
            called = self._choose(candidates, self._users(grantees))
            yield from called
            if called and any(kind == "boolean" for _, kind, _ in arguments):
                opposite = [
                    replace(each, sql=str(each.sql).replace("'1'::boolean", "false"))
                    for each in candidates
                ]
                yield from self._choose(opposite, self._users(grantees))
            if is_sql and not called:
                check = f"SELECT fmgr_sql_validator({finder})"
                yield from self._choose([probe(f"a check of {routine}", sql=check)], [])

    def _arguments(self, text: str, name: str, kind: str, mode: str) -> list[str]:
        """The likeliest first: by the argument's name, then by its type."""
        rows = sorted(self._templates, key=lambda row: row.table.name.lower() not in text)[:3]
        name, found = name.lower(), list[str]()
        secret = literal(secret_for(self._columns, text))
        plaintexts = {
            target.column: self._columns[target].plaintext_sql(self._columns[target].varied(held))
            for row in reversed(rows)
            for target, held in row.plaintexts.items()
        }
        for row in rows:
            if kind in (str(row.table), shown(row.table.name)):
                return [f"(SELECT p FROM {row.table.sql} p WHERE {row.where} LIMIT 1)"]
        named = [*plaintexts.items(), *(item for row in rows for item in row.literals.items())]
        found += [value for column, value in named if _is_called(name, column.lower())]
        keys = [value for row in rows for value in list(row.literals.values())[:1]]
        if kind in (*_TEXTS, "bytea"):
            found += [secret] * bool(SOUNDS_SECRET.search(name))
            tables = (literal(row.table.name) for row in rows[:1])
            found += [*list(plaintexts.values())[-1:], secret, *keys[:1], *tables]
        elif kind in _NUMBERS:
            found += [key for key in keys if key.strip("'").isdigit()]
        elif kind == "uuid":
            found += [key for key in keys if re.fullmatch(r"'[-0-9a-f]{36}'", key)]
        elif kind == "regclass":
            found += [literal(row.table.sql) for row in rows]
        found += [guess(self._prober.sql, kind), "NULL"]
        variadic = "VARIADIC " * (mode == "v")
        return [f"{variadic}{value}::{kind}" for value in list(dict.fromkeys(found))[:6]]


def _is_called(argument: str, column: str) -> bool:
    """As p_id, player_id and pid are for id."""
    return argument.endswith(f"_{column}") or column in (argument, argument[1:])
