"""What a command that moves a migration works with: its playbook, connection, keys and state."""

import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Self, TypeVar

from aegis_migrate.database import extension
from aegis_migrate.database.connection import Database
from aegis_migrate.keys.keyring import Keyring, LazyKeyring
from aegis_migrate.migration.overrides import Overrides
from aegis_migrate.playbook.model import Column, Playbook
from aegis_migrate.schema import state_store
from aegis_migrate.schema.history import History
from aegis_migrate.schema.resolve import resolve
from aegis_migrate.schema.state import State
from aegis_migrate.schema.target import Target

log = logging.getLogger(__name__)
T = TypeVar("T")


class Session:
    def __init__(
        self,
        playbook: Playbook,
        dsn: str,
        overrides: Mapping[str, str] | None = None,
        *,
        roots: Sequence[bytes] = (),  # in place of the playbook's root keys
        keeps_history: bool = True,
    ) -> None:
        self.playbook = playbook
        self.db = Database(dsn)
        self.history = History(self.db, playbook, keeps_history)
        self.keys = LazyKeyring(playbook.root, roots)
        self.overrides = Overrides(overrides or {}, self.history)
        self._state = State(playbook.name)
        self._columns: dict[Target, Column] = {}
        self._warnings: set[str] = set()

    def __enter__(self) -> Self:
        try:
            self.reload()
        except BaseException:
            self.db.close()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self.db.close()

    @property
    def state(self) -> State:
        return self._state

    @property
    def columns(self) -> Mapping[Target, Column]:
        return self._columns

    @property
    def targets(self) -> tuple[Target, ...]:
        return self._state.targets if self._state.has_begun else tuple(self._columns)

    @property
    def keyring(self) -> Keyring:
        return self.keys.current(self.db)

    @property
    def extension_schema(self) -> str:
        return extension.home(self.db)

    def reload(self) -> None:
        """Reads the state, and finds the playbook's columns."""
        self.reload_state()
        self._columns = resolve(self.db, self.playbook, self._state)
        if self._state.has_begun:  # without the tables that are gone and no longer in the playbook
            kept = {target.slug for target in self._columns}
            left_out = [
                target
                for target in self._state.finished.targets
                if target.source.has_column and target.slug not in kept
            ]
            gone = (*self._state.gone, *left_out)
            self._state = replace(self._state, targets=tuple(self._columns), gone=gone)

    def reload_state(self) -> None:
        self._state = state_store.load(self.db, self.playbook.name)

    def warn_once(self, warning: str) -> None:
        if warning not in self._warnings:
            self._warnings.add(warning)
            log.warning("%s", warning)

    def retry(self, action: Callable[[], T]) -> T:
        """Runs an action that is safe to repeat, and again from fresh state if it was cut off."""
        return state_store.retry_with(self.db, action, self.reload, lambda: self._state)
