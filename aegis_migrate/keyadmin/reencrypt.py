"""Moves migrated values to their key's newest version, with the back-fill's engine."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial

from aegis_migrate.checks import finding, preflight
from aegis_migrate.checks.locks import unfinished_step
from aegis_migrate.database.connection import Database
from aegis_migrate.engine import rejects
from aegis_migrate.engine.convert import BAD_SEAL
from aegis_migrate.engine.jobs.reencrypt import Reencrypt
from aegis_migrate.errors import GateError
from aegis_migrate.keyadmin import columns, locate, waits
from aegis_migrate.keyadmin.columns import Copy, Use
from aegis_migrate.keys.keyring import LazyKeyring
from aegis_migrate.migration import bypass
from aegis_migrate.playbook.model import Playbook
from aegis_migrate.schema import state_store
from aegis_migrate.schema.history import History
from aegis_migrate.schema.target import Target
from aegis_migrate.wording import counted

log = logging.getLogger(__name__)

LISTED_REJECTS = 20


@dataclass
class Report:
    migrations: list[str]  # those that had columns to do
    copies_left: list[Copy]  # they hold old values, and were not to be updated
    rows_done: int = 0
    rejected: dict[str, rejects.Listing] = field(default_factory=dict)  # by migration


def run(
    db: Database,
    playbook: Playbook,
    keys: LazyKeyring,
    key: str,
    leave: Sequence[str],
    all_copies: bool,
) -> Report:
    """Without `all_copies`, only a copy that has our CHECK is updated. A view never is."""
    state_store.retry(db, playbook.name, partial(locate.follow_playbook, db, playbook))
    work = partial(_run, db, playbook, keys, key, leave, all_copies)
    with bypass.Bypass(db, playbook, columns.tables(db, playbook, key, leave)) as way:
        return way.past_row_security(work)


def _run(
    db: Database,
    playbook: Playbook,
    keys: LazyKeyring,
    key: str,
    leave: Sequence[str],
    all_copies: bool,
) -> Report:
    old = tuple(row.id for row in keys.current(db).active_versions(key)[:-1])
    found = columns.copies(db, key, leave) if old else []
    found = [copy for copy in found if columns.count_in_copy(db, copy, old)]
    copies = [c for c in found if not c.is_materialized_view and (all_copies or c.has_our_check)]
    report = Report(_migrations(db, playbook, key, copies), [c for c in found if c not in copies])

    def move(name: str, _: object) -> bool:
        """False if the key was rotated again meanwhile."""
        use = next((each for each in columns.uses(db, key) if each.state.name == name), None)
        if use is None or not (targets := _targets(use, copies)):  # rolled back meanwhile
            return True
        keyring, its_playbook = keys.current(db), replace(playbook, name=name)
        versions, newest = keyring.verified_versions(key), keyring.newest_row(key)
        waits.for_clients(db, newest)
        others = tuple(row.id for row in versions if row.id != newest.id)
        job = Reencrypt(name, targets, old_key_ids=others)
        log.info("Moving %s to version %d.", columns.names_of(targets), newest.version)
        done = bypass.run_job(
            db, use.state, job, its_playbook, keys.roots, sets_rate_limit=name == playbook.name
        )
        report.rows_done += done.rows_done
        report.rejected.pop(name, None)
        if done.rows_rejected:
            report.rejected[name] = rejects.unconverted(db, job, LISTED_REJECTS, untried_too=False)
        counts = {"rows": done.rows_done, "rejected": done.rows_rejected}
        History(db, its_playbook).record(
            "keys reencrypt", None, key=key, version=newest.version, **counts
        )
        return keys.current(db).newest_row(key).id == newest.id

    for name in report.migrations:
        while not state_store.retry(db, name, partial(move, name)):
            pass
    return report


def _migrations(db: Database, playbook: Playbook, key: str, copies: Sequence[Copy]) -> list[str]:
    """The names of those that have columns to do. All are checked before the first one starts."""
    uses = list(columns.uses(db, key))
    finding.enforce([each for use in uses for each in unfinished_step(use.state)], 1)
    work = {use.state.name: _targets(use, copies) for use in uses}
    for targets in work.values():
        finding.enforce(preflight.for_workers(db, playbook, targets), 5)
    return [name for name, targets in work.items() if targets]


def _targets(use: Use, copies: Sequence[Copy]) -> tuple[Target, ...]:
    return (*use.targets, *(copy.target for copy in copies if copy.migration == use.state.name))


def refuse_leftovers(db: Database, key: str, report: Report) -> None:
    columns.refuse_missing(columns.uses(db, key))
    if copies := report.copies_left:
        raise GateError(
            f"{columns.names_of([copy.target for copy in copies])} is in no migration, and "
            f"still holds values under an old version of {key}.",
            " ".join(map(columns.remedy_for, copies)),
        )


def refuse_rejects(report: Report) -> None:
    if total := sum(listing.total for listing in report.rejected.values()):
        remedy = "Write those rows anew, and run this again."
        causes = {cause for listing in report.rejected.values() for cause in listing.causes}
        if causes - {BAD_SEAL}:
            remedy = (
                "Where a unique index refuses a row, another row has the same value: change or "
                "delete one of the two. Write any other row anew. Then run this again."
            )
        if BAD_SEAL in causes:
            remedy += (
                " A value does not open if it is damaged, if its version is retired, or if it was "
                "sealed with associated data, which only its writer knows."
            )
        raise GateError(
            f"{counted(total, 'value stays', 'values stay')} under an old version.", remedy
        )
