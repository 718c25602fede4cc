"""What stands in the way of `apply`. No check changes anything."""

from collections.abc import Iterator, Sequence

from aegis_migrate.applying.differences import Difference, Differences
from aegis_migrate.checks import (
    equality,
    exposure,
    locks,
    lookups,
    modes,
    plain,
    preflight,
    publications,
    server,
    tables,
    user_triggers,
)
from aegis_migrate.checks.finding import Finding, judged
from aegis_migrate.ciphers import envelope, lookup
from aegis_migrate.database import catalog, roles, row_security
from aegis_migrate.database.connection import Database
from aegis_migrate.database.quoting import ROW, shown
from aegis_migrate.errors import DecryptionError
from aegis_migrate.keys.keyring import Keyring
from aegis_migrate.keys.root import fingerprint
from aegis_migrate.playbook.model import Playbook
from aegis_migrate.schema import equality as tags
from aegis_migrate.schema import matcher, state_store, tracking
from aegis_migrate.schema.modes import mode_of
from aegis_migrate.schema.state import State
from aegis_migrate.schema.target import Target, by_table

_MOST_PAGES = 1024  # of a table that is read well within the lock budget
_SAMPLED_ROWS = 200
_SAMPLED_BYTES = 100_000  # of one value
_DEPENDENTS = """SELECT DISTINCT pg_describe_object(classid, objid, 0) FROM pg_depend
    WHERE refclassid = 'pg_proc'::regclass AND refobjid = to_regprocedure($1) ORDER BY 1"""


def findings(
    db: Database, playbook: Playbook, state: State, keyring: Keyring, found: Differences
) -> list[Finding]:
    return judged(_of_all(db, playbook, state, keyring, found), playbook)


def _of_all(
    db: Database, playbook: Playbook, state: State, keyring: Keyring, found: Differences
) -> Iterator[Finding]:
    if not (found.columns or found.roles):
        return
    listed = {role for each in found.declared for role in each.column.roles or ()}
    known = roles.existing(db, listed)
    for each in found.declared:
        yield from server.roles(each.wanted, each.column, known)
    granted = {role for edit in found.roles for role in edit.granted}
    granted |= {
        r for each in found.columns if not each.stored for r in each.declared.column.roles or ()
    }
    yield from exposure.too_wide(db, granted, "Take it out of `roles`.")
    changed = [each.wanted for each in found.columns]
    yield from server.privileges(db, changed)
    if not changed:
        return
    mode, root_keys = modes.of_playbook(playbook), {fingerprint(keyring.wrapping_root)}
    yield from mode.extension(db, playbook, state, root_keys)
    yield from mode.replicas(playbook, root_keys)
    yield from locks.unreachable_standbys(playbook)
    yield from _shared_keys(db, found)
    every = [each.wanted for each in found.declared]
    for difference in found.columns:
        table = difference.wanted.table
        if out_of_reach := [*server.can_alter(db, table)] or [*tables.shape(db, table)]:
            yield from out_of_reach
            if any(each.blocks for each in out_of_reach):
                continue
        yield from _of_column(db, playbook, keyring, difference)
        yield from _of_lookup(db, playbook, keyring, difference, every)
    added = [t for t in changed if not t.source.has_column and not tracking.has_column(db, t)]
    if added and not any(any(server.can_alter(db, table)) for table in by_table(added)):
        yield from mode.breakage(db, added)


def _of_column(
    db: Database, playbook: Playbook, keyring: Keyring, difference: Difference
) -> Iterator[Finding]:
    wanted, column = difference.wanted, difference.declared.column
    if wanted.reader:
        yield from user_triggers.fired_after_ours(db, wanted.table)
    if difference.stored:
        if difference.moves_values:
            yield from preflight.for_workers(db, playbook, (wanted,))
        if not keyring.versions(wanted.key):
            yield from _adoptable(db, keyring, wanted)
        return
    yield from server.cipher(keyring, wanted, column)
    if why := column.type and plain.why_not_sealed(db, wanted.column_type):
        message = f"{wanted} has the type {wanted.column_type}, which {why}."
        yield Finding.of("column-type", wanted, message, 'Write type = "text".')
    if column.type and catalog.column(db, wanted.table, wanted.column):
        yield Finding.of(
            "name-taken",
            wanted,
            f"{wanted} exists already, so it can't be born sealed.",
            'To encrypt it, write legacy.form = "plain" in place of `type`, and run the phases.',
        )
    elif difference.declared.has_legacy_column:
        yield from _empty_legacy_column(db, difference)
    elif wanted.has_rules and not column.type and not difference.peer:
        message = f"Nothing says which type {wanted} had."
        yield Finding.of("column-type", wanted, message, "Give it `type` in place of `legacy`.")
    if tracking.has_column(db, wanted):
        yield from _adoptable(db, keyring, wanted)
        if _opened(db, keyring, wanted):
            yield from preflight.for_workers(db, playbook, (wanted,))
    else:
        yield from tables.names_are_free(db, wanted)
        yield from publications.for_updates(db, [wanted])


def _empty_legacy_column(db: Database, difference: Difference) -> Iterator[Finding]:
    """A new tenant's table may have been made as the tables once were."""
    target = difference.wanted
    if not difference.peer:
        why = "is in use, as far as this migration knows"
    elif sum(leaf.pages for leaf in catalog.leaves(db, target.table)) > _MOST_PAGES:
        why = "is in a table too large to read under a lock"
    else:
        with db.table_read():
            row_security.see_all_rows(db, target.table)
            rows = f"{target.table.sql} AS {ROW} WHERE {target.legacy_sql} IS NOT NULL"
            why = "holds legacy values" if db.value(f"SELECT true FROM {rows} LIMIT 1") else ""
    if why:
        yield Finding.of(
            "legacy-values",
            target,
            f"{target} {why}, and this migration is finished.",
            f"Migrate it with a playbook of its own: another `name`, and the key {target.key}. "
            "Once that is finished, `apply` takes it over.",
        )


def _opened(db: Database, keyring: Keyring, target: Target) -> list[bytes | None]:
    """The plaintexts of its first values, with None for one that does not open."""

    def plaintext(sealed: bytes) -> bytes | None:
        try:
            return keyring.open(sealed, target.key)
        except DecryptionError:
            return None

    with db.table_read():
        row_security.see_all_rows(db, target.table)
        sample = db.column(
            f"SELECT {target.new_sql} FROM {target.table.sql} AS {ROW}"
            f" WHERE octet_length({target.new_sql}) < {_SAMPLED_BYTES} LIMIT {_SAMPLED_ROWS}"
        )
    return [plaintext(each) for each in sample if each[:1] != envelope.KEPT]


def _adoptable(db: Database, keyring: Keyring, target: Target) -> Iterator[Finding]:
    if None in _opened(db, keyring, target):
        yield Finding.of(
            "other-key",
            target,
            f"{target.table}.{shown(target.new_column)} holds values that don't open under the key "
            f"{target.key}, or that were sealed with associated data.",
            "Name their key in `key`, or another column in `new_column`. If they came from another "
            "database, bring its keys with `keys dump` and `keys load`.",
        )


def _of_lookup(
    db: Database,
    playbook: Playbook,
    keyring: Keyring,
    difference: Difference,
    every: Sequence[Target],
) -> Iterator[Finding]:
    stored, wanted = difference.stored, difference.wanted
    if stored and stored.matcher and not wanted.matcher:
        for user in db.column(_DEPENDENTS, matcher.signature(stored)):
            message = f"The {user} uses {shown(stored.matcher)}, which goes with the lookup."
            yield Finding.of("dependent", wanted, message, "Change or drop it first.")
    if not wanted.lookup or (stored and stored == wanted):
        return
    yield from lookups.of_tags(db, wanted, every)
    if stored and stored.lookup and difference.changes_tags:
        yield from _other_kind(playbook, stored, wanted)
    if not difference.gains_lookup:
        return
    if stored and not stored.matcher:
        yield from lookups.name_is_free(db, wanted)
    keeps_key = [row.lookup for row in keyring.active_versions(wanted.key)[-1:]] == [wanted.lookup]
    has = keyring.newest_row(wanted.key).normaliser if keeps_key else tags.wanted_by(db, wanted)
    yield from equality.of_lookup(db, wanted, wanted.collation, {has or ""}, every)
    if tracking.has_column(db, wanted) and not keeps_key:
        throwaway = lookup.new_key(wanted.lookup)
        opened = [each for each in _opened(db, keyring, wanted) if each is not None]
        yield from lookups.few_values(wanted, [lookup.tag(throwaway, each) for each in opened])


def _other_kind(playbook: Playbook, stored: Target, wanted: Target) -> Iterator[Finding]:
    if not mode_of(playbook).uses_extension:
        why = "In application mode, its searches would be wrong meanwhile."
        way = "Take `lookup` out and run `apply`. Then put the new one in, and run it again."
    elif stored.unique != wanted.unique:
        why = "Its `unique` changes too."
        way = "Make one of the two edits and run `apply`. Then make the other."
    else:
        return
    yield Finding.of("lookup-key", wanted, f"The lookup of {wanted} changes its kind. {why}", way)


def _shared_keys(db: Database, found: Differences) -> Iterator[Finding]:
    """A lookup belongs to a key, so it changes for all of the key's columns or for none."""
    ours = {each.wanted.slug for each in found.declared}
    ours |= {target.slug for some in found.taken_over.values() for target in some}
    wanted = {each.wanted.key: each.wanted for each in found.columns}
    for part in state_store.load_parts(db):
        for other in part.targets:
            target = wanted.get(other.key)
            if (
                target
                and other.slug not in ours
                and not other.lost
                and other.lookup != target.lookup
            ):
                yield Finding.of(
                    "lookup-key",
                    target,
                    f"{target} shares the key {target.key} with {other}, of the migration "
                    f"{part.name}, whose `lookup` differs.",
                    "Finish that migration and copy all its columns into this playbook, with the "
                    "same `lookup`: `apply` then takes them over. A column that is not sealed yet "
                    "can have a key of its own instead.",
                )
