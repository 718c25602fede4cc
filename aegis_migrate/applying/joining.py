"""The DDL and the records with which a column joins the finished ones."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import TypeVar

from aegis_migrate.applying.differences import Difference
from aegis_migrate.checks import access
from aegis_migrate.database.indexes import Index
from aegis_migrate.database.quoting import ident
from aegis_migrate.keys import editing
from aegis_migrate.migration import guarding, key_setup
from aegis_migrate.migration.session import Session
from aegis_migrate.playbook.model import Column
from aegis_migrate.schema import columns, legacy_record
from aegis_migrate.schema.facts import DROPPED_COLUMNS, REPLACED_INDEXES, WRITE_BACK, Fact, Update
from aegis_migrate.schema.rules import Rules
from aegis_migrate.schema.state import State
from aegis_migrate.schema.target import Target

T = TypeVar("T")


def rules_of(session: Session, difference: Difference) -> Rules | None:
    if model := difference.stored or difference.peer:
        return guarding.of_sealed_column(session, model)
    wanted = difference.wanted
    return Rules(wanted.column, wanted.column_type, wanted.collation) if wanted.has_rules else None


def store_keys(session: Session, differences: Sequence[Difference]) -> None:
    """A new tenant gets its peer's legacy secrets, so that a rollback of `drop` covers it too."""
    db, keyring = session.db, session.keyring

    def as_recorded(each: Difference) -> tuple[Target, Column]:
        """Other roles are granted with their record, so that a later edit can revoke them."""
        column, roles = each.declared.column, access.applied_roles(session.state, each.wanted.key)
        return each.wanted, column if column.roles is None else replace(column, roles=tuple(roles))

    with editing.editing(db, keyring):
        key_setup.make_keys(db, keyring, dict(map(as_recorded, differences)))
        for each in differences:
            if each.peer and (secrets := legacy_record.load(db, keyring, each.peer)):
                legacy_record.store(db, keyring, each.wanted, secrets)
                db.execute(legacy_record.retire(each.wanted))


def add_column(session: Session, difference: Difference) -> list[str]:
    """It may be repeated, and takes a column that is there already as it is."""
    wanted, alter = difference.wanted, f"ALTER TABLE {difference.wanted.table.sql}"
    statements = [f"{alter} ADD COLUMN IF NOT EXISTS {wanted.new_sql} bytea"]
    if difference.declared.has_legacy_column:
        # A CHECK sees the rows that row security would hide from a query.
        name = ident(wanted.proof_check)
        is_empty = f"{alter} ADD CONSTRAINT {name} CHECK ({wanted.legacy_sql} IS NULL)"
        moved = columns.move_attributes_to_new(session.db, State(""), wanted)
        statements += [is_empty, *moved, *columns.drop_legacy(wanted)]
    return [*statements, *columns.set_storage(wanted)]


def facts_of_peers(state: State, differences: Sequence[Difference]) -> list[Update]:
    """What a rebuild needs to know of each legacy column."""
    peers = {each.wanted.slug: each.peer.slug for each in differences if each.peer}

    def copied(fact: Fact[Mapping[str, T]], adapt: Callable[[T], T] = lambda same: same) -> Update:
        known = state.fact(fact)
        return fact.to({**known, **{s: adapt(known[p]) for s, p in peers.items() if p in known}})

    def unpartitioned(some: list[Index]) -> list[Index]:
        return [replace(index, partition_names={}) for index in some]

    if not peers:
        return []
    return [copied(DROPPED_COLUMNS), copied(WRITE_BACK), copied(REPLACED_INDEXES, unpartitioned)]
