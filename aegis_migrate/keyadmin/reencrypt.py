"""Moves values to their key's newest version, with the back-fill's engine."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

from aegis_migrate.checks import finding, preflight
from aegis_migrate.checks.locks import unfinished_step
from aegis_migrate.ciphers.legacy import NO_FORM, LegacyForm
from aegis_migrate.database.connection import Database
from aegis_migrate.engine import rejects
from aegis_migrate.engine.convert import BAD_SEAL
from aegis_migrate.engine.jobs.reencrypt import Reencrypt
from aegis_migrate.errors import GateError
from aegis_migrate.keyadmin import columns, holders, locate, waits
from aegis_migrate.keyadmin.columns import Use
from aegis_migrate.keyadmin.holders import Place
from aegis_migrate.keys.keyring import LazyKeyring
from aegis_migrate.locking import advisory
from aegis_migrate.migration import bypass
from aegis_migrate.playbook.model import Playbook
from aegis_migrate.schema import state_store
from aegis_migrate.schema.history import History
from aegis_migrate.schema.modes import mode_of
from aegis_migrate.schema.names import DEFAULT_CIPHER
from aegis_migrate.schema.target import Target
from aegis_migrate.wording import counted

log = logging.getLogger(__name__)

LISTED_REJECTS = 20


@dataclass
class Report:
    migrations: list[str]  # those that had columns to do
    rows_done: int = 0
    rejected: dict[str, rejects.Listing] = field(default_factory=dict)  # by migration
    left: holders.Found | None = None  # what was not to be updated, or could not be searched


def run(
    db: Database,
    playbook: Playbook,
    keys: LazyKeyring,
    key: str,
    leave: Sequence[str],
    all_copies: bool,
) -> Report:
    """A column in no migration is updated only with `all_copies`, or if it is plainly ours."""
    state_store.retry(db, playbook.name, partial(locate.follow_playbook, db, playbook))
    search = holders.Search(db, key, leave, recorded_too=False)
    recorded = [target.table for use in columns.uses(db, key) for target in use.targets]
    with bypass.Bypass(db, playbook, [*recorded, *search.tables()]) as way:
        return way.past_row_security(partial(_run, db, playbook, keys, key, search, all_copies))


def _run(
    db: Database,
    playbook: Playbook,
    keys: LazyKeyring,
    key: str,
    search: holders.Search,
    all_copies: bool,
) -> Report:
    old = list(map(keys.current(db).key, keys.current(db).active_versions(key)[:-1]))
    found = search.run(old) if old else holders.Found(key)
    declared = {
        (target.table, target.new_column) for target in columns.never_migrated(db, playbook)
    }
    copies = [
        place
        for place in found.counts
        if place.can_be_updated
        and (all_copies or place.has_our_check or (place.table, place.column) in declared)
    ]
    # A generated column follows the one that it is computed from.
    left = {p: count for p, count in found.counts.items() if not (p in copies or p.is_generated)}
    work = partial(_work, db, playbook, key, copies)
    report = Report(_checked(db, playbook, work()), left=replace(found, counts=left))
    if copies:
        _give_it_a_state(db, playbook)

    def move(name: str, _: object) -> bool:
        """False if the key was rotated again meanwhile."""
        use = work().get(name)
        if use is None or not (targets := use.targets):  # rolled back meanwhile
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


def _work(db: Database, playbook: Playbook, key: str, copies: Sequence[Place]) -> dict[str, Use]:
    """By migration. The playbook's own also takes the columns that are in none."""
    work = {use.state.name: use for use in columns.uses(db, key)}
    if copies:
        own = work.get(playbook.name) or Use(state_store.load(db, playbook.name), (), ())
        targets = (*own.targets, *(_as_target(place, key) for place in copies))
        work[playbook.name] = replace(own, targets=targets)
    return work


def _as_target(place: Place, key: str) -> Target:
    return Target(
        table=place.table,
        column=place.column,
        new_column=place.column,
        column_type="bytea",
        legacy=LegacyForm(NO_FORM, storage="bytea"),
        reader=None,
        key=key,
        cipher=DEFAULT_CIPHER,
    )


def _checked(db: Database, playbook: Playbook, work: Mapping[str, Use]) -> list[str]:
    """The migrations that have columns to do. All are checked before the first one starts."""
    finding.enforce([each for use in work.values() for each in unfinished_step(use.state)], 1)
    for use in work.values():
        finding.enforce(preflight.for_workers(db, playbook, use.targets), 5)
    return [name for name, use in work.items() if use.targets]


def _give_it_a_state(db: Database, playbook: Playbook) -> None:
    """The engine's runs belong to a stored migration, which may be in phase 0."""
    state_store.create(db)
    with db.transaction():
        db.execute(advisory.migration(playbook.name))
        if not (state := state_store.load(db, playbook.name)).revision:
            db.execute(
                state_store.save_sql(state, replace(state, revision=1, mode=mode_of(playbook)))
            )


def refuse_leftovers(db: Database, key: str, report: Report) -> None:
    columns.refuse_missing(columns.uses(db, key))
    if left := report.left:
        raise GateError(f"An old version of {key} may still be in use:{left}", left.remedy)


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
