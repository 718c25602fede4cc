"""Runs `apply`: finds the differences, refuses or mends them, and looks again."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import chain

from aegis_migrate.applying import differences, refusals
from aegis_migrate.applying import steps as planning
from aegis_migrate.applying.differences import Differences
from aegis_migrate.checks import drift, finding, locks
from aegis_migrate.errors import GateError
from aegis_migrate.finding_kinds import Severity
from aegis_migrate.migration import bypass, key_setup, steps, tenants
from aegis_migrate.migration.session import Session
from aegis_migrate.migration.steps import Step
from aegis_migrate.schema.target import by_table


def look(session: Session) -> Differences:
    found = differences.find(session.db, session.playbook, session.state)
    finished = session.state.finished
    listed = replace(finished, targets=tuple(t for t in finished.targets if t not in found.gone))
    if any(target.lost for target in listed.targets):
        finding.enforce(drift.missing_tables(session.db, listed).values(), 5)
    return found


def preview(session: Session, found: Differences) -> Iterator[Step]:
    yield from (tenants.taking_over(session, *each) for each in found.taken_over.items())
    yield from tenants.forgetting(session, found.gone)
    yield from planning.of(session, found)


def run(session: Session, found: Differences) -> None:
    db, playbook = session.db, session.playbook

    def attempt() -> None:
        finding.enforce(locks.unfinished_step(session.state), 5)
        first = look(session)
        steps.execute(session, tenants.forgetting(session, first.gone))
        steps.execute(session, (tenants.taking_over(session, *e) for e in first.taken_over.items()))
        session.reload()
        now = look(session)
        judged = refusals.findings(db, playbook, session.state, session.keyring, now)
        finding.enforce(judged, 5)
        for each in finding.by_kind(judged):
            if each.severity is Severity.WARNING:
                session.warn_once(str(each))
        # Roles come first: they must not wait for the values to move.
        key_setup.edit_roles(session, [e for e in now.roles if session.keyring.versions(e.key)])
        steps.execute(session, planning.of(session, now))
        session.reload()
        stored = {e.stored: e.column for e in look(session).declared if e.stored}
        key_setup.edit_roles(session, key_setup.role_edits(session.state, stored))

    tenants.catch_up(session)
    tables = by_table(chain((e.wanted for e in found.columns), *found.taken_over.values()))
    with bypass.Bypass(db, playbook, tables) as way:
        way.past_row_security(lambda: session.retry(attempt))
    if waiting := look(session).joining:
        raise GateError(
            f"{waiting[0]} can't join while the migration is in {session.state}.",
            f"Run `aegis-migrate {session.state.next_command}`, and then this command again.",
        )
