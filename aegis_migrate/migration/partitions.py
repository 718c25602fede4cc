"""Which partitions the last clean verify still stands for."""

from collections.abc import Sequence

from aegis_migrate.database.connection import Database
from aegis_migrate.schema import triggers
from aegis_migrate.schema.facts import VERIFIED
from aegis_migrate.schema.state import State
from aegis_migrate.schema.target import Target


def verified_and_not(
    db: Database, state: State, targets: Sequence[Target]
) -> tuple[frozenset[int], frozenset[int]]:
    """By oid. One is not verified if it is new, or if our trigger or the type has changed."""
    verified = state.fact(VERIFIED)
    before, now = verified.trigger_stamps if verified else {}, triggers.stamps(db, targets)
    changed = frozenset(
        oid_of(name)
        for name in now
        if name not in before
        or before[name] != now[name]
        or (now[name] is None and state.has_legacy_column)
    )
    return frozenset(map(oid_of, now)) - changed, changed


def oid_of(stamp_name: str) -> int:
    return int(stamp_name.split()[-1])
