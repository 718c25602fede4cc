"""How the database differs from the playbook, for each column that has no legacy column left."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from aegis_migrate.checks import drift, guards
from aegis_migrate.database.connection import Database
from aegis_migrate.database.quoting import shown
from aegis_migrate.keys import rows
from aegis_migrate.migration import key_setup, tenants
from aegis_migrate.playbook.model import Playbook
from aegis_migrate.playbook.write import lookup_fields
from aegis_migrate.schema import inheritance, lookup_indexes, resolve, state_store
from aegis_migrate.schema.facts import UNCHECKED
from aegis_migrate.schema.position import Position
from aegis_migrate.schema.resolve import Declared
from aegis_migrate.schema.sealed import NO_LOOKUP
from aegis_migrate.schema.state import State
from aegis_migrate.schema.target import Target


@dataclass(frozen=True)
class Difference:
    declared: Declared
    peer: Target | None = None  # for a new tenant's column: another tenant's, which it copies
    is_damaged: bool = False  # an object is not as the state has it, or its values are unchecked

    @property
    def stored(self) -> Target | None:
        return self.declared.stored

    @property
    def wanted(self) -> Target:
        return self.declared.wanted

    @property
    def meanwhile(self) -> Target:
        """What holds of the column while its values are sealed again."""
        stored, wanted = self.stored, self.wanted
        coming = wanted.lookup or NO_LOOKUP
        if stored and self.changes_cipher:  # so that it differs from an edit that is undone too
            stored = replace(stored, cipher="")
        if stored and (stored.lookup, stored.pending) == (wanted.lookup, None):
            return stored
        if stored and stored.lookup and wanted.lookup:
            return replace(stored, lookup="exact", pending=coming)
        return replace(stored or wanted, lookup=None, unique=None, pending=coming)

    @property
    def changes_cipher(self) -> bool:
        """Only an edit counts, so `keys rotate --cipher` is not undone."""
        return self.stored is not None and self.stored.cipher != self.wanted.cipher

    @property
    def changes_tags(self) -> bool:
        return self.meanwhile.pending is not None

    @property
    def gains_lookup(self) -> bool:
        return bool(self.wanted.lookup) and self.changes_tags

    @property
    def moves_values(self) -> bool:
        """A unique index is built only over values that have the newest lookup key."""
        stored, wanted = self.stored, self.wanted
        is_stricter = wanted.unique is not None and (not stored or stored.unique != wanted.unique)
        return self.changes_tags or self.changes_cipher or is_stricter

    def __str__(self) -> str:
        stored, wanted = self.stored, self.wanted
        search = ", ".join(lookup_fields(wanted.lookup, wanted.unique))
        if stored is None:
            return f"{wanted}: add it, as {wanted.plaintext_type}" + f", with {search}" * bool(
                search
            )
        edits = []
        if stored.pending and not search:
            edits.append("finish the change that was begun")
        elif self.changes_tags or stored.unique != wanted.unique:
            edits.append(f"set {search}" if search else "remove its lookup")
            edits += ["remove `unique`"] * (stored.unique is not None and wanted.unique is None)
        edits += [f"seal it again with {wanted.cipher}"] * self.changes_cipher
        return f"{wanted}: {'; '.join(edits) or 'put back what it lacks, and check its values'}"


@dataclass(frozen=True)
class Differences:
    """All that `apply` would do."""

    declared: list[Declared]  # every column that it looks after
    columns: list[Difference]
    roles: list[key_setup.Edit]
    joining: list[Target]  # new tenants' columns, which catch up with a migration under way
    gone: list[Target]
    taken_over: dict[str, list[Target]]  # from other finished migrations, by their names

    def __bool__(self) -> bool:
        return bool(self.columns or self.roles or self.joining or self.gone or self.taken_over)

    def lines(self) -> list[str]:
        return [
            *(f"the migration {name}: take its columns over" for name in self.taken_over),
            *map(str, self.columns),
            *(f"{target}: bring it to the migration's phase" for target in self.joining),
            *(f"{target}: forget it, since it is gone" for target in self.gone),
            *(f"the key {e.key}: grant it to {shown(r)}" for e in self.roles for r in e.granted),
            *(f"the key {e.key}: take it from {shown(r)}" for e in self.roles for r in e.removed),
        ]


def find(db: Database, playbook: Playbook, state: State, at_a_glance: bool = False) -> Differences:
    """At a glance, it compares the playbook with the state, and looks at no column's objects."""
    migrated, born = resolve.migrated(db, playbook, state), resolve.born(db, playbook, state)
    resolve.refuse_clashes([each.wanted for each in (*migrated, *born)])
    is_ours = state.position is Position.DROPPED or is_framework_made(state, migrated)
    declared = [each for each in (*(migrated if is_ours else ()), *born) if not each.wanted.lost]
    peers: dict[object, Target] = {
        each.stored.entry: each.stored for each in declared if each.stored and each.stored.entry
    }
    keys = {row.name for row in rows.fetch(db)}
    found = []
    for each in declared:
        if each.stored is None:
            found.append(_of_newcomer(db, each, peers.get(each.wanted.entry)))
        elif each.stored != each.wanted:
            found.append(
                Difference(each, is_damaged=not at_a_glance and _is_damaged(db, state, each))
            )
        elif each.wanted.key not in keys or (not at_a_glance and _is_damaged(db, state, each)):
            found.append(Difference(each, is_damaged=True))
    # A new tenant gets its columns in the order in which the others got theirs.
    order = {target: number for number, target in enumerate(peers.values())}
    found.sort(key=lambda each: order[each.peer] if each.peer else len(order))
    stored = {each.stored: each.column for each in declared if each.stored}
    has_patterns = any(column.schemas for column in playbook.columns)
    new = [each.wanted for each in migrated if each.has_legacy_column and state.is_under_way]
    new += state_store.load(db, tenants.name_of_newcomers(playbook)).targets if has_patterns else ()
    listed = {each.stored.slug for each in born if each.stored}
    gone = [*state.gone, *(target for target in state.born if target.slug not in listed)]
    others = resolve.to_take_over(db, playbook, state)
    taken = {name: [each.stored for each in some if each.stored] for name, some in others.items()}
    return Differences(declared, found, key_setup.role_edits(state, stored), new, gone, taken)


def is_framework_made(state: State, migrated: list[Declared]) -> bool:
    """No migration has begun, and none could: the tables have only the new columns."""
    return state.position is Position.UNTOUCHED and not any(e.has_legacy_column for e in migrated)


def _of_newcomer(db: Database, declared: Declared, peer: Target | None) -> Difference:
    (wanted,) = inheritance.with_children(db, [declared.wanted])
    if not peer:
        return Difference(replace(declared, wanted=wanted))
    like_peer = {name: getattr(peer, name) for name in ("column_type", "legacy", "base_type")}
    wanted = replace(wanted, collation=peer.collation, **like_peer)
    return Difference(replace(declared, wanted=wanted), peer)


def _is_damaged(db: Database, state: State, declared: Declared) -> bool:
    assert declared.stored
    return any(_damage(db, state.finished, declared.stored))


def _damage(db: Database, finished: State, target: Target) -> Iterator[object]:
    yield from drift.repairable(db, finished, target)
    if finished.mode.uses_extension:
        yield from guards.missing(db, target)
    yield target.slug in finished.fact(UNCHECKED)
    ours = lookup_indexes.of_tags(target).name
    if target.lookup:  # a killed `apply` may have left the next index, or put it in place
        yield lookup_indexes.find_equal(db, target) != ours
    yield any(map(lookup_indexes.is_next, lookup_indexes.names(db, target)))
