"""Follows a migration in application mode for the ORM types: its flags, columns and secrets.

The legacy secrets come from `aegis.keys`, where `add-columns` wrapped those that it had proved.
So the application needs the root key alone.
"""

import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from functools import cache, partial
from pathlib import Path

from psycopg.conninfo import make_conninfo

from aegis_migrate.ciphers.legacy import LegacySecrets
from aegis_migrate.database.connection import Database
from aegis_migrate.database.quoting import unquoted
from aegis_migrate.errors import AegisMigrateError, GateError, UsageError
from aegis_migrate.integrations import _legacy, _schema
from aegis_migrate.integrations._client import Client, root_reader
from aegis_migrate.integrations._column_type import ColumnType
from aegis_migrate.integrations._legacy import LegacyValues
from aegis_migrate.integrations._watch import Flags, Reading, View, Watch
from aegis_migrate.keys.keyring import Keyring
from aegis_migrate.playbook import parse
from aegis_migrate.playbook.model import Column, Playbook
from aegis_migrate.schema import legacy_record, names, patterns
from aegis_migrate.schema.columns import legacy_facts
from aegis_migrate.schema.facts import BORN, DROPPED_COLUMNS
from aegis_migrate.schema.modes import APPLICATION, MODES, mode_of
from aegis_migrate.schema.state import State
from aegis_migrate.schema.target import Target

# DROP DATABASE waits five seconds for other sessions, so a test runner can drop its database.
_IDLE_SECONDS = 3.0
_STATE = """SELECT phase, reads, writes, dual_write, targets, notes
    FROM aegis_migrate.migrations WHERE name = $1"""
_NOT_BEGUN = (0, "legacy", "legacy", APPLICATION.name, (), None)
_DROPPED = Flags("aegis", "aegis")
# Gives the password for a new connection, or None to keep that of the DSN.
Password = Callable[[], str | None]


@dataclass(frozen=True)
class Standing:
    """Where one column stood at one reading."""

    flags: Flags
    target: Target
    type: ColumnType
    legacy: LegacyValues | None = None  # None if its secrets are forgotten, or did not unwrap
    record: bytes = field(default=b"", repr=False)  # the wrapped row that they came from


@dataclass(frozen=True)
class _Progress(Flags):
    """For each of the playbook's columns, where it stands or why it can't be used."""

    columns: dict[Column, Standing | AegisMigrateError] = field(default_factory=dict)


class _ColumnWatch(Watch):
    idle_seconds = _IDLE_SECONDS

    def __init__(self, dsn: str, keyring: Keyring, playbook: Playbook, password: Password) -> None:
        super().__init__(dsn, keyring, playbook.name)
        self._playbook = playbook
        self._password = password

    def _read(self, reading: Reading) -> View:
        reading.db.dsn = make_conninfo(self._dsn, password=self._password())
        return super()._read(reading)

    def _look(self, db: Database, keyring: Keyring) -> Flags:
        has_state = db.has_relation("aegis_migrate", "migrations")
        found = db.rows(_STATE, self._playbook.name) if has_state else []
        keyring.refresh(db)
        phase, reads, writes, mode, stored, notes = found[0] if found else _NOT_BEGUN
        flags, targets = Flags(reads, writes), [Target.from_json(each) for each in stored]
        state = State(self._playbook.name, phase=phase, stored_facts=notes or {})
        born = [Target.from_json(each) for each in state.fact(BORN)]

        def standing(column: Column) -> Standing:
            target = _among(born if column.type else targets, column)
            if target and column.type:
                return Standing(_DROPPED, target, _type_of(db, state, target))
            if not (phase and target) and (final := _if_final(db, column)):
                # Nothing here records the column's type. This one takes any text or bytes.
                return Standing(_DROPPED, final, ColumnType(str(final), "bytea"))
            if not target:
                raise _not_ready(column)
            if MODES[mode].uses_extension:
                raise GateError(
                    f"The migration {self._playbook.name!r} is in {mode} mode in this database.",
                    f"Give the application the playbook that began it, not {self._playbook.path}.",
                )
            found = Standing(flags, target, _type_of(db, state, target))
            return self._with_secrets(db, keyring, column, found)

        columns: dict[Column, Standing | AegisMigrateError] = {}
        for column in self._playbook.columns:
            try:
                columns[column] = standing(column)
            except (GateError, UsageError) as error:
                columns[column] = error
        return _Progress(reads, writes, columns)

    def _with_secrets(
        self, db: Database, keyring: Keyring, column: Column, standing: Standing
    ) -> Standing:
        target, last = standing.target, self._view.flags
        row = legacy_record.find(keyring, target)
        known = last.columns.get(column) if isinstance(last, _Progress) else None
        if isinstance(known, Standing) and known.target == target:
            # Like data keys, these outlive a rewrap under a root key that this process lacks.
            standing = replace(standing, legacy=known.legacy, record=known.record)
        if row and row.wrapped != standing.record and row.root_fingerprint in keyring.roots:
            secrets = legacy_record.load(db, keyring, target) or LegacySecrets(())
            values = LegacyValues(str(target), target.legacy, secrets, db.encoding)
            standing = replace(standing, legacy=values, record=row.wrapped)
        if standing.flags != _DROPPED:
            _legacy.require_supported(str(target), target.legacy)
        return standing


def _among(targets: Iterable[Target], column: Column) -> Target | None:
    if column.schemas:  # its tenants share their flags, key and secrets
        return next(iter(patterns.members(column, targets)), None)
    schema, table = names.split_table(column.table)
    there = [t for t in targets if t.table.name == table and schema in (None, t.table.schema)]
    spelt = (t for name in names.spellings(column.column) for t in there if t.column == name)
    return next(spelt, None)


def _type_of(db: Database, state: State, target: Target) -> ColumnType:
    was_never_there = state.was_dropped and target.slug not in state.fact(DROPPED_COLUMNS)
    if was_never_there and target.source.has_column and target.plaintext_type == "text":
        return ColumnType(str(target), "bytea")  # its model may hold bytes, and this takes either
    is_searched = target.lookup and target.source.is_in_the_clear
    facts = legacy_facts(db, state, target) if is_searched else None
    collation = facts.collation if facts else target.collation
    return ColumnType.read(db, str(target), target.plaintext_type, collation)


def _if_final(db: Database, column: Column) -> Target | None:
    """The state lacks a table that was renamed after the drop, or that 0.2.0's ORM types made."""

    def run(query: str) -> object:
        return next(iter(db.rows(query)), None)

    target = _schema.find_target(run, column)
    existing = _schema.columns_of(run, target.table) if target else []
    if target and target.new_column in existing and target.column not in existing:
        return target
    return None


def _not_ready(column: Column) -> GateError:
    return GateError(
        f"This database is not ready for the encrypted field on {column.table}.{column.column}.",
        "Run `aegis-migrate add-columns` on it. A fresh database needs the ORM's migrations "
        "instead, and they must be committed.",
    )


class Follower(Client):
    """The client of one playbook and one database."""

    def __init__(self, playbook: Playbook, dsn: str, password: Password) -> None:
        super().__init__(dsn, root_reader(playbook), migration=playbook.name)
        self._playbook = playbook
        self._password = password

    def is_fresh(self) -> bool:
        """True if `standing` will not wait. An event loop asks from a thread otherwise."""
        return self._process().watch.is_fresh(_schema.last_prepared())

    def standing(self, column: Column, afresh: bool = False) -> Standing:
        process, asked_at = self._process(), time.monotonic()
        found = self._found(column, asked_at if afresh else _schema.last_prepared())
        if not _is_usable(found):  # `add-columns` may just have run, or the root key be new
            self._add_missing_roots(process, process.watch.view(asked_at).keyring)
            found = self._found(column, time.monotonic())
        if isinstance(found, AegisMigrateError):
            raise type(found)(found.cause, found.remedy)
        return found

    def _found(self, column: Column, since: float) -> Standing | AegisMigrateError:
        progress = self._process().watch.view(since).flags
        assert isinstance(progress, _Progress)
        return progress.columns[column]

    def _watch(self) -> Watch:
        return _ColumnWatch(self._dsn, self._keyring, self._playbook, self._password)


def _is_usable(found: Standing | AegisMigrateError) -> bool:
    return isinstance(found, Standing) and (found.flags == _DROPPED or found.legacy is not None)


@dataclass(frozen=True, eq=False)
class Listed:
    """A column of a playbook in application mode. Finding one needs no database."""

    playbook: Playbook
    column: Column
    followers: dict[str, Follower]  # by DSN, and shared by the playbook's columns

    def follower(self, dsn: str, password: Password = lambda: None) -> Follower:
        """The first call for a database reads the root key."""
        known = self.followers.get(dsn)
        return known or self.followers.setdefault(dsn, Follower(self.playbook, dsn, password))


def find(path: _schema.PlaybookPath, schema: str | None, table: str, new: str) -> Listed | None:
    """None unless the playbook is in application mode, and has a column with this new column."""
    found = find_all(path, schema, table, new)
    if len(found) > 1:
        raise UsageError(
            f"{path} lists {table}.{new} in several schemas.", "Name the schema in the model."
        )
    return next(iter(found), None)


def find_all(path: _schema.PlaybookPath, schema: str | None, table: str, new: str) -> list[Listed]:
    return list(filter(partial(_is_meant, schema, table, new), _listed(Path(path))))


def _is_meant(schema: str | None, table: str, new: str, listed: Listed) -> bool:
    its_schema, its_table = names.split_table(listed.column.table)
    is_there = its_table == table and (None in (schema, its_schema) or schema == its_schema)
    if schema and listed.column.schemas:
        is_there = is_there and fnmatchcase(schema, listed.column.schemas)
    if listed.column.new_column:
        return is_there and new == unquoted(listed.column.new_column)
    return is_there and new in map(names.new_column, names.spellings(listed.column.column))


@cache
def _listed(path: Path) -> list[Listed]:
    playbook = parse.load(path.absolute())
    if mode_of(playbook).uses_extension:
        return []
    followers: dict[str, Follower] = {}
    return [Listed(playbook, column, followers) for column in playbook.columns]
