"""What is left of pgcrypto in a database, and what could not be searched. It only reads."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import NamedTuple

from aegis_migrate.database import catalog, hosting
from aegis_migrate.database.connection import READ_SETTINGS, Database
from aegis_migrate.database.quoting import Relation, shown
from aegis_migrate.discovery import callers, clear_copies, copies, drafting, proposal, search
from aegis_migrate.errors import SecretUnavailable
from aegis_migrate.keys import providers, rows
from aegis_migrate.playbook.model import Playbook, SecretSource
from aegis_migrate.reclaim import rewriting
from aegis_migrate.schema import state_store
from aegis_migrate.schema.facts import LEGACY_READS
from aegis_migrate.schema.state import State
from aegis_migrate.wording import counted

SAMPLE_PAGES = 2000
_MIGRATE = "Migrate it: `aegis-migrate init` writes the playbook."
_REWRITE = "Run `aegis-migrate rewrite` for what uses a migrated column. Change the rest by hand."
_BY_HAND = "Change it, or move its work into the application."
_OUT_OF_REACH = """SELECT 'the foreign table ' || oid::regclass FROM pg_class WHERE relkind = 'f'
    UNION ALL SELECT 'large objects' WHERE EXISTS (SELECT FROM pg_largeobject_metadata)"""


class Item(NamedTuple):
    kind: str
    name: str
    detail: str
    remedy: str = ""


@dataclass
class Leftovers:
    database: str
    left: list[Item] = field(default_factory=list)
    unsearched: list[Item] = field(default_factory=list)  # tables that it should have read
    limits: list[Item] = field(default_factory=list)  # what no search of this kind can settle

    @property
    def is_clean(self) -> bool:
        return not self.left and not self.unsearched


def find(db: Database, playbook: Playbook | None, every_row: bool) -> Leftovers:
    result = Leftovers(db.connection.info.dbname)
    states = [state for state in state_store.load_all(db) if state.has_begun]
    _columns(db, states, _secrets_at_hand(db, playbook), every_row, result)
    with db.transaction(undo=True, **READ_SETTINGS):
        remedy = _REWRITE if catalog.extension_schema(db, "pg_aegis") else _BY_HAND
        result.left += (Item(*each, "it calls pgcrypto", remedy) for each in callers.objects(db))
        elsewhere = db.column(_OUT_OF_REACH)
    _statements(db, states, result)
    result.left += (each for state in states for each in _in_the_clear(db, state))
    result.left += (each for state in states for each in _not_reclaimed(db, state))
    remedy = "Once you will not roll `drop` back, run `aegis-migrate keys forget-legacy`."
    result.left += (
        Item("legacy secret", row.name, "aegis.keys holds it, wrapped", remedy)
        for row in rows.fetch(db)
        if row.is_legacy_record and row.name not in _without_secrets(states)
    )
    result.limits += (Item("place", each, "not read") for each in elsewhere)
    result.limits += [
        Item("form", "values of encrypt() inside other values", "they look like any random bytes"),
        Item("place", "backups, WAL archives, logs, replicas and other databases", "not read"),
    ]
    return result


def _without_secrets(states: Sequence[State]) -> set[str]:
    return {t.record for state in states for t in state.targets if not t.source.has_secrets}


def _secrets_at_hand(db: Database, playbook: Playbook | None) -> list[SecretSource]:
    found = []
    if playbook and drafting.can_try_secrets(db):
        for source in dict.fromkeys(s for column in playbook.columns for s in column.secrets):
            with suppress(SecretUnavailable):
                providers.read(source)
                found.append(source)
    return found


def _columns(
    db: Database,
    states: Sequence[State],
    secrets: Sequence[SecretSource],
    every_row: bool,
    result: Leftovers,
) -> None:
    known: set[tuple[Relation, str]] = set()
    for state in states:
        for target in state.targets:
            known.add((target.table, target.new_column))
            if state.has_legacy_column:
                known.add((target.table, target.legacy_column))
                detail = f"the migration {state.name} is in {state}"
                result.left.append(Item("column", str(target), detail, "Finish that migration."))
    survey = search.survey(db)
    for sampled in survey.sampled:  # whole values, raw ones too
        section = proposal.propose(db, sampled, secrets)
        if section and (not section.doubt or not section.form.is_raw):
            known.add((sampled.table, sampled.column))
            detail = f"it holds pgcrypto values ({section.kind})"
            result.left.append(Item("column", str(sampled), detail, _MIGRATE))
        elif section:
            detail = f"{section.evidence}, but {section.doubt}"
            remedy = "If encrypt() wrote it, give its key to `aegis-migrate init`."
            result.limits.append(Item("column", str(sampled), detail, remedy))
    found = copies.search(db, None if every_row else SAMPLE_PAGES, lambda *at: at not in known)
    if found.sampled_only and not found.holders and not result.left:
        # A sample can show that values are left, but not that none is.
        found = copies.search(db, None, lambda *at: at not in known)
    for holder in found.holders:
        remedy = "Delete those values, or seal them anew, before you destroy the passphrase."
        if holder.is_materialized:
            remedy = "Create the view anew without them."
        result.left.append(Item("column", str(holder), holder.description, remedy))
    missed = {each.table for each in found.unsearched}
    for each in [*found.unsearched, *(e for e in survey.unsearched if e.table not in missed)]:
        result.unsearched.append(Item("table", each.table, each.reason, each.remedy))
    result.limits += (
        Item("table", str(table), "only a sample was read", "--every-row reads all of it.")
        for table in found.sampled_only
    )


def _statements(db: Database, states: Sequence[State], result: Leftovers) -> None:
    """A statement is recent unless `drop` saw it with the same count of calls.

    One that names a column that is gone can't run any more.
    """
    gone = {
        (target.table, target.column)
        for state in states
        for target in state.targets
        if db.has_relation(target.table.schema, target.table.name)
        and not state.has_legacy_column
        and not catalog.column(db, target.table, target.column)
    }
    seen = callers.recorded(db, {table for table, _ in gone})
    stopped = {
        each
        for state in states
        if not state.has_legacy_column
        for each in state.fact(LEGACY_READS).calls.items()
    }
    recent = [
        each
        for each in seen.statements
        if (each.label, each.calls) not in stopped and not each.usage.columns & gone
    ]
    once = [each for each in recent if each.calls == 1]
    for first, *others in filter(None, [*([each] for each in recent if each.calls > 1), once]):
        detail = f"calls: {first.calls}, text: {first.text}"
        if others:
            detail += f". Likewise for {counted(len(others), 'other')} that ran only once"
        ids = ", ".join(str(each.id) for each in (first, *others))
        remedy = (
            f"If that has stopped, have {hosting.administrator(db)} run: "
            f"SELECT pg_stat_statements_reset(0, 0, id) FROM unnest(ARRAY[{ids}]::bigint[]) id;"
        )
        result.left.append(Item("statement", first.label, detail, remedy))
    result.limits += (Item("place", "recent statements", *spot) for spot in seen.blind_spots)


def _in_the_clear(db: Database, state: State) -> Iterator[Item]:
    for each in clear_copies.find(db, state):
        name = f"{Relation(each.schema, each.table)}.{shown(each.column)}"
        what = f"Remove the key {shown(each.key)} from its documents" if each.key else "Erase it"
        remedy = f"{what}, or seal the column: `aegis-migrate init --plain` writes the playbook."
        yield Item("column", name, f"plaintext was copied there from {each.source}", remedy)


def _not_reclaimed(db: Database, state: State) -> Iterator[Item]:
    if state.has_legacy_column:
        return
    remedy = f"Run `aegis-migrate reclaim` with the playbook of {state.name}."
    worst_last = sorted(state.targets, key=lambda target: target.source.is_in_the_clear)
    left = {target.table: target.source.leaves_behind for target in worst_last}
    for table, leaf in rewriting.not_rewritten(db, state):
        detail = left[table]
        yield Item("table not reclaimed", str(leaf), detail, remedy)
    if not rewriting.statistics_are_clear(db, state):
        held = "plaintext" if worst_last[-1].source.is_in_the_clear else "values"
        detail = f"it may still hold {held} of the columns that {state.name} dropped"
        remedy = f"As the database's owner, r{remedy[1:]}"
        yield Item("table not reclaimed", "pg_catalog.pg_statistic", detail, remedy)
