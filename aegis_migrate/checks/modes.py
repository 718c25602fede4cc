"""The checks that differ between the dual-write modes, and their wording. Each mode has a class."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Iterator, Mapping

from aegis_migrate.checks import (
    access,
    applications,
    exposure,
    extension_version,
    legacy_access,
    reader_path,
    replication,
    server,
    user_triggers,
)
from aegis_migrate.checks.applications import UserCode
from aegis_migrate.checks.finding import Finding
from aegis_migrate.ciphers.legacy import LegacySecrets
from aegis_migrate.database.connection import Database
from aegis_migrate.playbook.model import Column, Cutover, Playbook
from aegis_migrate.schema.modes import APPLICATION, TRIGGER, Mode, mode_of
from aegis_migrate.schema.state import State
from aegis_migrate.schema.target import Target

Columns = Mapping[Target, Column]
Secrets = Mapping[Target, LegacySecrets]


class Strategy(ABC):
    """A check finds nothing unless a mode overrides it. `wanted` are root keys' fingerprints."""

    unlisted_standby_risk = ""  # added to the warning about standbys that are not listed
    unseen_sql_risk = ""  # added to the note about SQL that could not be searched

    def extension(
        self, db: Database, playbook: Playbook, state: State, wanted: Collection[str]
    ) -> Iterable[Finding]:
        return ()

    def replicas(self, playbook: Playbook, wanted: Collection[str]) -> Iterable[Finding]:
        return ()

    def exposure(
        self, db: Database, state: State, columns: Columns, secrets: Secrets
    ) -> Iterable[Finding]:
        return ()

    def search_path(self, db: Database, columns: Columns) -> Iterable[Finding]:
        return ()

    def missing_grants(self, db: Database, state: State, columns: Columns) -> Iterable[Finding]:
        return ()

    def usage(self, db: Database, columns: Columns) -> dict[Target, reader_path.Usage]:
        """The SQL with which the application reads and writes each column."""
        return {}

    @abstractmethod
    def plaintext_access(self, db: Database, state: State, columns: Columns) -> access.Access:
        """Who will be able to read plaintext."""

    @abstractmethod
    def trigger_conflicts(self, code: UserCode) -> Iterator[Finding]:
        """The user's triggers that would put the two columns out of step."""

    def unlisted_standbys(self, db: Database, playbook: Playbook) -> Iterable[Finding]:
        return replication.unlisted_standbys(db, playbook, self.unlisted_standby_risk)

    def user_sql(
        self, db: Database, targets: Collection[Target], cutover: Cutover
    ) -> Iterator[Finding]:
        code = UserCode(db, targets)
        yield from code.row_copies()
        yield from self.trigger_conflicts(code)
        yield from applications.findings(db, code, cutover, self.unseen_sql_risk)

    def breakage(self, db: Database, targets: Collection[Target]) -> list[Finding]:
        """The user's functions and triggers that fail, or lose values, while both columns exist."""
        code = UserCode(db, targets)
        found = dict.fromkeys([*code.row_copies(), *self.trigger_conflicts(code)])
        return [each for each in found if each.blocks and each.phase == 1]


class ByTrigger(Strategy):
    """Each server runs pg_aegis and holds the root key, and roles are granted the data keys."""

    unlisted_standby_risk = (
        " A standby without pg_aegis and the root key also fails the reader's queries."
    )
    unseen_sql_risk = " That shuts the `readers` gate."

    def extension(
        self, db: Database, playbook: Playbook, state: State, wanted: Collection[str]
    ) -> Iterator[Finding]:
        yield from server.has_extension(db, wanted)
        yield from extension_version.findings(db, playbook)

    def replicas(self, playbook: Playbook, wanted: Collection[str]) -> Iterable[Finding]:
        return replication.can_serve_reads(playbook, wanted)

    def exposure(
        self, db: Database, state: State, columns: Columns, secrets: Secrets
    ) -> Iterable[Finding]:
        yield from exposure.findings(db, columns, secrets)
        yield from legacy_access.findings(db, state, columns, secrets)

    def search_path(self, db: Database, columns: Columns) -> Iterable[Finding]:
        return reader_path.findings(db, columns)

    def missing_grants(self, db: Database, state: State, columns: Columns) -> Iterable[Finding]:
        return access.missing_grants(db, state, columns) if state.has_begun else ()

    def usage(self, db: Database, columns: Columns) -> dict[Target, reader_path.Usage]:
        return reader_path.usage(db, columns)

    def plaintext_access(self, db: Database, state: State, columns: Columns) -> access.Access:
        return access.to_plaintext(db, state, columns)

    def trigger_conflicts(self, code: UserCode) -> Iterator[Finding]:
        yield from user_triggers.stale_copies(code.enabled, code.names, code.targets)
        for trigger, target in user_triggers.assigning(code.enabled, code.targets):
            if not user_triggers.needs_legacy_write(trigger, target):
                yield user_triggers.overwrite(trigger, target, user_triggers.guard(trigger, target))


class ByApplication(Strategy):
    """The server has no key, and each statement writes both columns."""

    def plaintext_access(self, db: Database, state: State, columns: Columns) -> access.Access:
        return access.NONE_THROUGH_SQL

    def trigger_conflicts(self, code: UserCode) -> Iterator[Finding]:
        for trigger, target in user_triggers.assigning(code.enabled, code.targets):
            yield user_triggers.overwrite(trigger, target)


_STRATEGIES = {TRIGGER: ByTrigger(), APPLICATION: ByApplication()}


def of(mode: Mode) -> Strategy:
    return _STRATEGIES[mode]


def of_playbook(playbook: Playbook) -> Strategy:
    """Before phase 1, only the playbook says which mode it is."""
    return of(mode_of(playbook))
