"""Searches a database for pgcrypto columns, reading a bounded number of pages of each table."""

import fnmatch
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

import psycopg

from aegis_migrate.checks.cipher_calls import CipherCalls
from aegis_migrate.checks.usersql.usage import Call
from aegis_migrate.ciphers import recognition
from aegis_migrate.ciphers.legacy import Row
from aegis_migrate.database import catalog, hosting
from aegis_migrate.database.connection import READ_SETTINGS, Database, is_lost
from aegis_migrate.database.quoting import ROW, Relation, ident, shown
from aegis_migrate.discovery.progress import Progress
from aegis_migrate.errors import UsageError
from aegis_migrate.playbook.write import Unsearched
from aegis_migrate.schema import state_store

_SAMPLE_ROWS = 200
_SAMPLE_BYTES = 8_000_000
# The second is for a column that is NULL nearly everywhere.
_SAMPLE_PAGES = (50, 2000)
# The rows that a table's policies show are enough to recognise its columns.
_SETTINGS = {
    **READ_SETTINGS,
    "row_security": "on",
    "lock_timeout": "2s",
    "statement_timeout": "30s",
}

_TABLES = """
    SELECT n.nspname, c.relname, c.relkind = 'p', EXISTS (
               SELECT FROM pg_partition_tree(c.oid) t JOIN pg_foreign_table f ON f.ftrelid = t.relid
           ), has_schema_privilege(n.oid, 'USAGE'), row_security_active(c.oid),
           array_agg(a.attname::text ORDER BY a.attnum),
           array_agg(t.typcategory <> 'S' ORDER BY a.attnum),
           array_agg(has_column_privilege(c.oid, a.attnum, 'SELECT') ORDER BY a.attnum)
    FROM pg_class c JOIN pg_namespace n ON n.oid = c.relnamespace
    JOIN pg_attribute a ON a.attrelid = c.oid AND a.attnum > 0 AND NOT a.attisdropped
     AND a.attinhcount = 0  -- an inherited column moves with its parent
    JOIN pg_type t ON t.oid = a.atttypid
    WHERE c.relkind IN ('r', 'p') AND NOT c.relispartition AND c.relpersistence <> 't'
      AND n.nspname !~ '^pg_' AND n.nspname NOT IN ('information_schema', 'aegis', 'aegis_migrate')
      AND (t.typcategory = 'S' OR 'bytea'::regtype IN (t.oid, t.typbasetype))
    GROUP BY c.oid, n.oid ORDER BY 1, 2"""


@dataclass(frozen=True)
class Sampled:
    """A column whose values may be ciphertext."""

    table: Relation
    column: str
    is_bytea: bool
    values: list[bytes] = field(repr=False)
    calls: frozenset[Call] = frozenset()  # of pgcrypto, that the user's SQL makes for it
    decrypting_roles: frozenset[str] = frozenset()
    tenants: Mapping[bytes, bytes] = field(default_factory=dict, repr=False)  # by value

    def rows(self, values: Iterable[bytes]) -> list[Row]:
        return [Row(value, self.tenants.get(value)) for value in values]

    def __str__(self) -> str:
        return f"{self.table}.{shown(self.column)}"


@dataclass
class Survey:
    tables: int = 0
    sampled: list[Sampled] = field(default_factory=list)
    passed_over: list[str] = field(default_factory=list)  # needing no search; each says why
    unsearched: list[Unsearched] = field(default_factory=list)
    # Each column that was searched, and how to sample its whole values.
    columns: dict[tuple[Relation, str], tuple[Sampled, Callable[[], list[bytes]]]] = field(
        default_factory=dict
    )

    def passed_over_in_short(self) -> list[str]:
        """What holds for a table of one name in many schemas is said once."""
        alike: dict[str, list[str]] = {}
        for line in self.passed_over:
            alike.setdefault(line.partition(".")[2], []).append(line)
        return [
            line
            for lines in alike.values()
            for line in (lines if len(lines) < 3 else [f"{lines[0]} (in {len(lines)} schemas)"])
        ]

    def note_unrecognised(self, column: Sampled) -> None:
        """If the user's SQL calls pgcrypto for it. Such a column is listed first."""
        if column.calls:
            seen = (
                "no value of it"
                if any(map(bytes.strip, column.values))
                else "it is empty, so nothing"
            )
            self.passed_over.insert(
                0,
                f"{column}: your SQL encrypts or decrypts it, but {seen} shows its form. Add it to "
                "the playbook by hand",
            )


@dataclass(frozen=True)
class _Table:
    relation: Relation
    is_partitioned: bool
    has_foreign_partition: bool
    may_use_schema: bool
    has_row_security: bool  # that applies to this role
    columns: list[tuple[str, bool, bool]]  # name, is bytea, may be read


def survey(db: Database, patterns: Sequence[str] = ()) -> Survey:
    result = Survey()
    taken = {
        (target.table, name): state.name if name == target.legacy_column else ""
        for state in state_store.load_parts(db)
        for target in state.targets
        for name in (target.legacy_column, target.new_column)
    }
    tables = list(_tables(db, patterns))
    progress, calls = Progress(), CipherCalls(db, [each.relation for each in tables])
    for table in tables:
        result.tables += 1
        progress.say(f"Sampling {table.relation} (table {result.tables}).")
        where, wanted, hidden = table.relation, [], []
        for name, is_bytea, may_read in table.columns:
            if migration := taken.get((where, name)):
                result.passed_over.append(
                    f"{where}.{shown(name)}: the migration {migration} has it"
                )
            elif (where, name) in taken:
                continue
            elif may_read and table.may_use_schema:
                wanted.append((name, is_bytea))
            else:
                hidden.append(name)
        if table.has_row_security and wanted and _shows_rows(db, table, wanted[0][0]):
            result.passed_over.append(f"{where}: the rows that its row-level security hides")
            table = replace(table, has_row_security=False)
        if wanted or hidden:
            result.unsearched += _obstacles(db, table, hidden, is_all_hidden=not wanted)
        if wanted and not table.has_foreign_partition and not table.has_row_security:
            _search(db, table, wanted, calls, result)
    return result


def _shows_rows(db: Database, table: _Table, column: str) -> bool:
    """A policy may also fail, for want of a setting that only the application makes."""
    try:
        with db.transaction(undo=True, **_SETTINGS):
            query = f"SELECT {ident(column)} IS NULL FROM {table.relation.sql} LIMIT 1"
            return not table.has_foreign_partition and bool(db.rows(query))
    except psycopg.Error as error:
        if is_lost(error):
            raise
        return False


def past_row_security(db: Database) -> str:
    return f"{hosting.administrator(db)} run: ALTER ROLE {catalog.quote_ident(db)} BYPASSRLS;"


def _obstacles(
    db: Database, table: _Table, hidden: list[str], is_all_hidden: bool
) -> Iterator[Unsearched]:
    """All that keep this role from the table, so that one round of remedies is enough."""
    where = table.relation
    if hidden:
        role, grants = catalog.quote_ident(db), []
        if not table.may_use_schema:
            schema = catalog.quote_ident(db, where.schema)
            grants.append(f"GRANT USAGE ON SCHEMA {schema} TO {role};")
        if not all(may_read for _, _, may_read in table.columns):
            grants.append(f"GRANT SELECT ON {catalog.quote_table(db, where)} TO {role};")
        what = "it" if is_all_hidden else ", ".join(map(shown, hidden))
        remedy = f"Have {hosting.grantor(db)} run: {' '.join(grants)}"
        yield Unsearched(str(where), f"this role may not read {what}", remedy)
    if table.has_row_security:
        yield Unsearched(
            str(where),
            "its row-level security would hide rows from this role",
            "If its policies read a setting, give one that shows some rows, as in "
            f"PGOPTIONS='-c app.tenant=1'. Or have {past_row_security(db)}",
        )
    if table.has_foreign_partition:
        yield Unsearched(
            str(where),
            "it has a foreign partition",
            "Such a table can't be migrated. Move that partition's rows to a local one first.",
        )


def _tables(db: Database, patterns: Sequence[str]) -> Iterator[_Table]:
    tables = [
        _Table(Relation(*row[:2]), row[2], row[3], row[4], row[5], list(zip(*row[6:], strict=True)))
        for row in db.rows(_TABLES)
    ]
    for pattern in patterns:
        if not any(matches(table.relation, pattern) for table in tables):
            raise UsageError(
                f"No table with a bytea or text column matches {pattern} in the database "
                f"{db.connection.info.dbname}.",
                "Write --table player, public.player or 'billing.*'. For a partition, name its "
                "parent.",
            )
    for table in tables:
        if not patterns or any(matches(table.relation, pattern) for pattern in patterns):
            yield table


def matches(table: Relation, pattern: str) -> bool:
    names = (table.name, shown(table.name), f"{table.schema}.{table.name}", str(table), table.sql)
    return any(
        name == spelling or fnmatch.fnmatchcase(name, spelling)
        for name in names
        for spelling in (pattern, pattern if '"' in pattern else pattern.lower())
    )


def _search(
    db: Database, table: _Table, columns: list[tuple[str, bool]], calls: CipherCalls, result: Survey
) -> None:
    where = table.relation
    try:
        with db.transaction(undo=False, **_SETTINGS):
            pages = sum(leaf.pages for leaf in catalog.leaves(db, where))
        for name, is_bytea in columns:
            starts = _sample(db, table, name, is_bytea, pages, recognition.START_BYTES)
            roles = calls.decrypting_roles(where, name)
            found = Sampled(where, name, is_bytea, starts, calls.of(where, name), roles)
            whole = partial(_sample, db, table, name, is_bytea, pages, 4 * _SAMPLE_BYTES)
            result.columns[where, name] = replace(found, values=[]), whole
            if recognition.is_promising(starts, is_bytea):
                result.sampled.append(replace(found, values=whole()))
            elif is_bytea and not starts and not found.calls:
                result.passed_over.append(f"{found}: the sample has no values")
            else:
                result.note_unrecognised(found)
    except psycopg.Error as error:
        if is_lost(error):
            raise
        reason, remedy = str(error.diag.message_primary), "Correct that, and try again."
        if isinstance(error, psycopg.errors.LockNotAvailable):
            reason = "another transaction has it locked"
            remedy = "Wait for that transaction to end."
        elif isinstance(error, psycopg.errors.QueryCanceled):
            remedy = f"A sample may take {_SETTINGS['statement_timeout']}. Try at a quieter time."
        result.unsearched.append(Unsearched(str(where), reason, remedy))


def _sample(
    db: Database, table: _Table, column: str, is_bytea: bool, pages: int, longest: int
) -> list[bytes]:
    """Values from all over the table, cut off at `longest`. Blanks don't crowd out the rest."""
    value = f"{ROW}.{ident(column)}::{'bytea' if is_bytea else 'text'}"
    cut = f"substr(value, 1, {longest})"
    size = f"least(octet_length(value), {longest})"
    source = f"{'' if table.is_partitioned else 'ONLY '}{table.relation.sql}"
    as_bytes = cut if is_bytea else f"convert_to({cut}, getdatabaseencoding())"
    found = []
    for percent in dict.fromkeys(min(100, 100 * most / max(1, pages)) for most in _SAMPLE_PAGES):
        with db.transaction(undo=False, **_SETTINGS):
            found = db.rows(
                f"""SELECT {as_bytes} FROM (
                    SELECT value, sum({size}) OVER (ROWS UNBOUNDED PRECEDING) - {size} AS so_far
                    FROM (SELECT {value} AS value FROM {source} AS {ROW}
                          TABLESAMPLE SYSTEM ({percent}) REPEATABLE (0) WHERE {value} IS NOT NULL
                          ORDER BY random() * CASE octet_length({value}) WHEN 0 THEN 10 ELSE 1 END
                          LIMIT {_SAMPLE_ROWS}) picked
                ) sized WHERE so_far < {_SAMPLE_BYTES}""",
                binary=True,
            )
        if sum(bool(row[0]) for row in found) >= 10:
            break
    return [row[0] for row in found]
