"""One command's view of a migration: its playbook, its connection and where it stands."""

import logging
from collections.abc import Callable, Mapping, Sequence
from copy import copy
from dataclasses import replace
from functools import cached_property
from typing import Self, TypeVar

import psycopg

from aegis_migrate.backfill import engine, throttle
from aegis_migrate.backfill.jobs import Job
from aegis_migrate.ciphers.legacy import LegacySecrets
from aegis_migrate.database import catalog, connection, history
from aegis_migrate.database import state as state_store
from aegis_migrate.database.catalog import ColumnFacts
from aegis_migrate.database.connection import Database
from aegis_migrate.database.state import State
from aegis_migrate.database.target import Target
from aegis_migrate.errors import AegisMigrateError, Stale
from aegis_migrate.keys import root
from aegis_migrate.keys.keyring import Keyring
from aegis_migrate.playbook.model import Column, Playbook
from aegis_migrate.preflight import checks, replication, server
from aegis_migrate.preflight.resolve import resolve

log = logging.getLogger(__name__)
T = TypeVar("T")


class Session:
    state: State
    columns: dict[Target, Column]
    _has_warned_of_standbys = False

    def __init__(
        self, playbook: Playbook, dsn: str, overrides: Mapping[str, str] | None = None
    ) -> None:
        self.playbook = playbook
        self.db = Database(dsn)
        self.overrides = dict(overrides or {})  # a gate's name, and the reason to pass it
        self.overridden: set[str] = set()
        self.secrets: dict[Target, LegacySecrets] = {}  # as the last preflight settled them

    def __enter__(self) -> Self:
        try:
            self.reload()
        except BaseException:
            self.db.close()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self.db.close()

    def reload(self) -> None:
        self.state = state_store.load(self.db, self.playbook.name)
        self.columns = resolve(self.db, self.playbook, self.state)
        if self.state.phase:  # without the tables that are gone and no longer in the playbook
            self.state = replace(self.state, targets=tuple(self.columns))

    @property
    def targets(self) -> tuple[Target, ...]:
        return self.state.targets if self.state.phase else tuple(self.columns)

    @cached_property
    def roots(self) -> list[bytes]:
        """Fetched once, and only by a command that needs keys: most rollbacks need none."""
        return root.load(self.playbook.root)

    @cached_property
    def _keyring(self) -> Keyring:
        return Keyring(self.roots)

    @property
    def keyring(self) -> Keyring:
        return self._keyring.refresh(self.db)

    @property
    def extension_schema(self) -> str:
        return server.extension_home(self.db)

    def inspect(self) -> checks.Inspection:
        return checks.inspect(self.db, self.playbook, self.state, self.columns, self.keyring)

    def narrowed_to(self, targets: Sequence[Target]) -> Self:
        """The same session, for a check of only some of the columns."""
        narrowed = copy(self)
        narrowed.state = replace(self.state, targets=tuple(targets))
        return narrowed

    def warn_of_unlisted_standbys(self) -> None:
        if not self._has_warned_of_standbys:
            self._has_warned_of_standbys = True
            for each in replication.unlisted_standbys(self.db, self.playbook):
                log.warning("%s", each)

    def legacy_facts(self, target: Target) -> ColumnFacts | None:
        """The legacy column as it is, or as it was when it was dropped."""
        saved = self.state.notes.get("dropped", {}).get(target.slug)
        if saved and self.state.new_is_master:
            return ColumnFacts(**saved)
        names = (target.column, target.rehearsal_column)
        return catalog.column(self.db, target.table, names[self.state.renamed])

    def work(self, job: Job) -> engine.Outcome:
        state_store.create(self.db)
        self.adopt_rate_limit()
        return engine.run(self.db, self.state, job, self.playbook, self.roots)

    def adopt_rate_limit(self) -> None:
        throttle.adopt_playbook(
            self.db, self.state.name, self.playbook.backfill.max_rows_per_second
        )

    def record(self, event: str, sql: str | None = None, **details: object) -> None:
        history.record(self.db, self.playbook, event, sql, **details)

    def history_sql(self, event: str, details: Mapping[str, object], sql: str) -> list[str]:
        """The entry that commits with a change. A benchmark's session gives none."""
        return [history.entry_sql(self.playbook, event, details, sql)]

    def note(self, key: str, value: object) -> None:
        state_store.note(self.db, self.state, key, value)
        self.state.notes[key] = value

    def persist(self, action: Callable[[], T]) -> T:
        """Runs an action that is safe to repeat, again from fresh state if it was cut off."""
        fresh = True
        while True:
            try:
                if not fresh:
                    self.reload()
                return action()
            except Stale:
                pass
            except (psycopg.Error, AegisMigrateError) as error:
                if fresh and isinstance(error, psycopg.errors.ReadOnlySqlTransaction):
                    raise  # not a failover: it never was a primary
                if connection.is_lost(error):
                    log.warning("Lost the connection. Reconnecting.")
                    self.db.reconnect()
                elif not self._has_moved():
                    raise
            fresh = False

    def _has_moved(self) -> bool:
        """If so, a refusal may have come from meeting another operator's step half-way."""
        try:
            return state_store.load(self.db, self.state.name).revision != self.state.revision
        except (psycopg.Error, AegisMigrateError):
            return False
