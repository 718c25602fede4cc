"""Phase 4: reads move to the new column, and the soak begins. No table is locked."""

import time
from collections.abc import Sequence
from dataclasses import replace

from aegis_migrate.locking import locks
from aegis_migrate.migration import gates, indexing, modes, proof, upgrade, verification
from aegis_migrate.migration.session import Session
from aegis_migrate.migration.steps import Change, Step, Task, for_each
from aegis_migrate.schema import columns
from aegis_migrate.schema.state import State
from aegis_migrate.schema.target import Target


def forward(session: Session, state: State) -> list[Step]:
    after = replace(state, phase=4, reads="aegis")
    readers = for_each(state.targets, upgrade.functions(session, after))
    has_unique = any(target.unique is not None for target in state.targets)
    needs_quiet = has_unique and not modes.of(state).tags_every_write
    began = time.monotonic()

    def require_quiet(_: Sequence[Target]) -> None:
        cutover = session.playbook.cutover
        since_checks = replace(cutover, quiet=max(cutover.quiet, time.monotonic() - began))
        session.overrides.enforce(gates.quiet(session.db, state, since_checks))

    def check() -> None:
        session.overrides.enforce(gates.unique(session.db, session.state))
        session.overrides.enforce(gates.converted(session.db, session.state))
        verification.require_clean(session)
        modes.of(state).observe_reads(session, afresh=True)

    return [
        *indexing.require(session, state),
        *([proof.outlast_snapshots(session)] if needs_quiet else []),
        Task("Checking that every row is converted and verified.", check, locks.OF_READING_JOB),
        Change(
            "flip",
            "Switching reads to AEGIS.",
            after,
            statements=readers,
            recheck=require_quiet if needs_quiet else None,
        ),
    ]


def backward(session: Session, state: State) -> list[Step]:
    after = replace(state, phase=3, reads="legacy")
    targets = columns.existing(session.db, state)
    readers = for_each(targets, upgrade.functions(session, after))
    places = sorted({target.source.read_from for target in state.targets})
    summary = f"Switching reads back to {' and '.join(places)}."
    return [Change("rollback flip", summary, after, statements=readers, is_rollback=True)]
