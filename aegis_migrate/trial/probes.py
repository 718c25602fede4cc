"""A probe is one statement, run as one role and rolled back. Phase 0 says what it should do."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime
from enum import Enum, auto
from typing import Any

import psycopg

from aegis_migrate.database import connection
from aegis_migrate.database.quoting import ROW, Relation, ident, literal
from aegis_migrate.schema.state import State
from aegis_migrate.trial.private_sql import PrivateSql
from aegis_migrate.trial.values import OUT_OF_STEP, UNREADABLE, Columns

ALWAYS, OLD_SQL, NEW_SQL = range(6), range(5), range(3, 6)  # phases
TIMEOUT = "20s"
_TIME_OF_DAY = re.compile(rf"({datetime.now(UTC).year}-\d\d-\d\d)[T ]\d\d:[\d:.]+")
_HAS_LOCK = """SELECT EXISTS (SELECT FROM pg_locks
    WHERE pid = pg_backend_pid() AND relation = ANY ($1::text[]::regclass[]))"""


class Kind(Enum):
    WRITE = auto()  # ours, on a table
    READER = auto()  # ours, through the reader
    OBJECT = auto()  # a view or a function
    SEEN = auto()  # from pg_stat_statements
    FILE = auto()  # from --sql


class Aspect(Enum):
    """What is compared. Each value is the words for a difference."""

    PLAINTEXT = "leaves another plaintext in {}"
    WRITTEN = "writes another number of rows to {}"
    FILLED = "leaves more columns NULL in {}"
    COUNT = "finds another number of rows"
    ANSWER = "gives another answer"


Observed = dict[tuple[Aspect, str], Any]


@dataclass(frozen=True)
class Actor:
    name: str  # in production
    role: str  # in the copy
    settings: Mapping[str, str] = field(repr=False)

    @property
    def settings_sql(self) -> str:
        calls = [f"set_config({literal(k)}, {literal(v)}, true)" for k, v in self.settings.items()]
        return f"SELECT {', '.join(f'pg_catalog.{call} IS NULL' for call in calls)}"


@dataclass(frozen=True, eq=False)
class Probe:
    kind: Kind
    subject: str  # the user's object
    action: str
    actor: Actor
    sql: str | Callable[[], str] = field(repr=False)
    # Makes room for it, as the owner and with no trigger firing.
    setup: Sequence[str] = field(default=(), repr=False)
    earlier: Sequence[str] = field(default=(), repr=False)  # run first, by the same role
    phases: range = ALWAYS
    should_read: bool = False  # its code names a migrated table
    finder: str = "true"  # SQL that is NULL once the subject has been dropped
    expected: Observed = field(default_factory=dict, repr=False)

    @property
    def found_rows(self) -> bool:
        return _found_something(self.expected) if self.expected else not self.should_read

    def __str__(self) -> str:
        return f"{self.action}, as {self.actor.name}"


class Prober:
    def __init__(
        self, sql: PrivateSql, columns: Columns, tables: Sequence[Relation], state: State
    ) -> None:
        self.sql, self.db = sql, sql.db
        self._columns, self._tables = columns, tables
        self._migrated = [target.table.sql for target in columns]
        self._ciphertexts: set[str] = set()
        self.follow(state)

    def follow(self, state: State) -> None:
        """Prepares the query for the rows that a probe wrote, with the columns of this phase."""
        select = "SELECT {}, {}, {}, {} FROM {} AS " + ROW + " WHERE age(xmin) <= 0"
        parts = [
            select.format(
                number,
                values.stored_sql if state.has_legacy_column else "NULL::bytea, NULL::bytea",
                f"{ROW}.{target.new_sql}" if state.has_begun else "NULL::bytea",
                0,
                target.table.sql,
            )
            for number, (target, values) in enumerate(self._columns.items())
        ]
        filled = f"(SELECT count(*) FROM jsonb_each(to_jsonb({ROW}.*)) WHERE value <> 'null')"
        parts += [
            select.format(-number, "NULL, NULL", "NULL", filled, t.sql)
            for number, t in enumerate(self._tables, start=1)
            if t.sql not in self._migrated and self.db.has_relation(t.schema, t.name)
        ]
        self.db.execute("DEALLOCATE ALL")
        self.db.execute(f"PREPARE trial_written AS {' UNION ALL '.join(parts)}")

    def ignore_ciphertexts(self, stored: Iterable[bytes]) -> None:
        """They are not compared, since a rebuild encrypts anew. A piece of each is enough."""
        for value in stored:
            piece = value[len(value) * 2 // 3 :][:12]
            self._ciphertexts |= {piece.hex(), max(piece.decode("latin-1").split("\n"), key=len)}
        self._ciphertexts = {each for each in self._ciphertexts if len(each) >= 5}

    def run(self, probe: Probe) -> Observed | psycopg.Error:
        try:
            with self.db.transaction(undo=True, statement_timeout=TIMEOUT):
                return self._observe(probe)
        except psycopg.Error as error:
            if connection.is_lost(error):
                raise
            return error

    def _observe(self, probe: Probe) -> Observed:
        db, sql, role = self.db, self.sql, ident(probe.actor.role)
        if probe.setup:
            db.execute("SET LOCAL session_replication_role = replica")
            sql.run(";".join(probe.setup))
        sql.run(probe.actor.settings_sql)
        db.execute(f"SET LOCAL session_replication_role = origin; SET LOCAL ROLE {role}")
        for statement in probe.earlier:
            sql.attempt(statement, statement_timeout=TIMEOUT)
        count, rows = sql.run(probe.sql if isinstance(probe.sql, str) else probe.sql())
        db.execute("SET CONSTRAINTS ALL IMMEDIATE; RESET ROLE; RESET search_path")
        # What reads no migrated table, such as a view of the catalogs, may well change.
        if probe.kind is not Kind.WRITE and not db.value(_HAS_LOCK, self._migrated):
            return {}
        return {(Aspect.COUNT, ""): count, **self._answer(rows), **self._written()}

    def _answer(self, rows: list[dict[str, Any]]) -> Observed:
        cells = defaultdict(list)
        for path, text in _cells(rows, ""):
            cells[path].append(_TIME_OF_DAY.sub(r"\1", text))
        return {(Aspect.ANSWER, path): sorted(texts) for path, texts in cells.items()}

    def _written(self) -> Observed:
        found = defaultdict(list)
        for number, *row in self.db.rows("EXECUTE trial_written"):
            found[number].append(row)
        observed: Observed = {}
        for number, (target, values) in enumerate(self._columns.items()):
            held = sorted(values.held(*row[:3]) for row in found[number])
            observed[Aspect.PLAINTEXT, str(target)] = held
        for number, table in enumerate(self._tables, start=1):
            observed[Aspect.WRITTEN, str(table)] = len(found[-number])
            observed[Aspect.FILLED, str(table)] = sum(row[3] for row in found[-number])
        return observed

    def first_working(self, candidates: Iterable[Probe]) -> Probe | psycopg.Error | None:
        """The first that works and finds a row, else the first that works, else the first error."""
        working, failure = None, None
        for probe in candidates:
            if isinstance(outcome := self.run(probe), psycopg.Error):
                failure = failure or outcome
                if isinstance(outcome, psycopg.errors.QueryCanceled):
                    break
                continue
            probe.expected.update(outcome)
            if probe.found_rows:
                return probe
            working = working if working and (working.expected or not outcome) else probe
        return working or failure

    def settle(self, probe: Probe) -> bool:
        """Runs it again in phase 0, and forgets what varies by itself. False if it now fails."""
        if isinstance(again := self.run(probe), psycopg.Error):
            return False
        for key, value in list(probe.expected.items()):
            is_ciphertext = key[0] is Aspect.ANSWER and any(
                piece in text for text in value[:3] + value[-3:] for piece in self._ciphertexts
            )
            if is_ciphertext or again.get(key) != value:
                del probe.expected[key]
        return True


def difference(expected: Observed, observed: Observed) -> str:
    """The gravest difference, in words that hold no value."""
    for aspect in Aspect:
        for (each, name), before in expected.items():
            now = observed.get((each, name))
            if each is not aspect or now == before:
                continue
            if aspect is Aspect.FILLED and (now or 0) > before:
                continue
            for fault in (UNREADABLE, OUT_OF_STEP) if aspect is Aspect.PLAINTEXT else ():
                if fault in (now or ()) and fault not in before:
                    return f"leaves {fault} in {name}"
            return aspect.value.format(name)
    return ""


def _found_something(outcome: Observed) -> bool:
    answers = [texts for (aspect, _), texts in outcome.items() if aspect is Aspect.ANSWER]
    has_answer = any(text not in ("None", "") for texts in answers for text in texts)
    has_written = any(held for (aspect, _), held in outcome.items() if aspect is Aspect.PLAINTEXT)
    return has_written or has_answer or (outcome[Aspect.COUNT, ""] > 0 and not answers)


def _cells(value: object, path: str) -> Iterator[tuple[str, str]]:
    if isinstance(value, dict):
        for name, inner in value.items():
            yield from _cells(inner, f"{path}/{name}")
    elif isinstance(value, list):
        for inner in value:
            yield from _cells(inner, path)
    else:
        yield path, str(value)
