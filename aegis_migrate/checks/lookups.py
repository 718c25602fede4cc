"""What a column's `lookup` and `unique` need, and what they reveal."""

from collections import Counter
from collections.abc import Iterator, Sequence

import psycopg

from aegis_migrate.checks import values
from aegis_migrate.checks.finding import Finding
from aegis_migrate.ciphers import lookup
from aegis_migrate.ciphers.legacy import LegacySecrets
from aegis_migrate.database import catalog, indexes
from aegis_migrate.database.catalog import TREE
from aegis_migrate.database.connection import Database
from aegis_migrate.database.quoting import ROW, Relation, ident, shown
from aegis_migrate.keys.keyring import Keyring
from aegis_migrate.playbook.write import lookup_fields
from aegis_migrate.schema import lookup_indexes, matcher, user_indexes
from aegis_migrate.schema.state import State
from aegis_migrate.schema.target import Target
from aegis_migrate.wording import counted

_ENOUGH_TO_JUDGE = 20  # sampled values
# Every column of every level's partition key. An expression is NULL.
_PARTITION_KEY = f"""SELECT DISTINCT a.attname::text FROM pg_partitioned_table p
    CROSS JOIN unnest(p.partattrs) number
    LEFT JOIN pg_attribute a ON a.attrelid = p.partrelid AND a.attnum = number
    WHERE p.partrelid IN {TREE} ORDER BY 1"""
_ATTRIBUTE = """SELECT format_type(atttypid, atttypmod), attgenerated = 'v' FROM pg_attribute
    WHERE attrelid = $1::regclass AND attname = $2 AND attnum > 0"""
_TABLE = """SELECT relrowsecurity,
        relkind = 'r' AND EXISTS (SELECT FROM pg_inherits WHERE inhparent = c.oid)
    FROM pg_class c WHERE oid = $1::regclass"""


def key(keyring: Keyring, target: Target) -> Iterator[Finding]:
    """Only `apply` changes a key's lookup."""
    versions = keyring.versions(target.key)
    if versions and not target.pending and (has := versions[-1].lookup) != target.lookup:
        fits = f'lookup = "{has}"' if has else "no lookup"
        yield Finding.of(
            "lookup-key",
            target,
            f"The key of {target}, {target.key}, exists already, with {fits}.",
            f"Give the column a `key` of a new name, or give it {fits} too.",
        )


def of_column(
    db: Database, state: State, target: Target, all_targets: Sequence[Target]
) -> Iterator[Finding]:
    if not target.lookup or state.new_is_master:
        return
    if not state.has_begun:
        yield from name_is_free(db, target)
    yield from of_tags(db, target, all_targets)
    yield from _of_users_indexes(db, state, target)


def of_tags(db: Database, target: Target, all_targets: Sequence[Target]) -> Iterator[Finding]:
    has_row_security, has_children = db.rows(_TABLE, target.table.sql)[0]
    if target.unique is not None:
        yield from _key_columns(db, target, all_targets, has_children)
    equal = "equal but for case" if target.lookup == "caseless" else "equal"
    yield Finding.of(
        "lookup",
        target,
        f"The tags of {target} show which rows are {equal}, to anyone who can read "
        f"{shown(target.new_column)} or a backup. LIKE, ranges and ordering decrypt each row.",
    )
    if has_row_security:
        yield Finding.of(
            "lookup-row-security",
            target,
            f"{target.table} has row security. For the roles that it binds, PostgreSQL applies the "
            "policy before it looks at a tag, so their searches can't use the lookup index.",
            "Search in a SECURITY DEFINER function, or add a condition on an indexed column.",
        )


def _of_users_indexes(db: Database, state: State, target: Target) -> Iterator[Finding]:
    replaced = user_indexes.replaced(db, target)
    is_searched = (
        target.legacy.is_raw or target.source.is_in_the_clear
    ) and state.reads == "legacy"
    uses_index = matcher.has_one_ciphertext(target) or matcher.compares_plaintext(target)
    if replaced and target.matcher and is_searched and not uses_index:
        yield Finding.of(
            "lookup-scan",
            target,
            f"Before the flip, {shown(target.matcher)} can't use your index on {target}, and "
            "reads each row.",
            "Keep the application's present search until the flip.",
        )
    for each in replaced:
        loses = "" if each.leads else " Queries that use only its first columns lose it."
        yield Finding.of(
            "replaced-index" if each.leads else "lost-index",
            target,
            f"The lookup replaces {shown(each.index.name)} of {target.table}, for equality only. "
            f"It goes with the drop, and comes back with a rollback.{loses}",
            "" if each.leads else "If there are any, index those columns before the drop.",
        )
    index = lookup_indexes.of_tags(target)
    if state.is_filled and not state.is_flipped and not indexes.stands(db, target.table, index):
        yield Finding.of(
            "lookup-index",
            target,
            f"The lookup index of {target} is not built.",
            "`aegis-migrate flip` builds it first, or lists the duplicates that are in the way.",
        )


def name_is_free(db: Database, target: Target) -> Iterator[Finding]:
    if target.matcher and db.value("SELECT to_regprocedure($1)::oid", matcher.signature(target)):
        yield Finding.of(
            "name-taken",
            target,
            f"{target.table} already has a function {shown(target.matcher or '')}.",
            "Rename that function: the matcher needs its name.",
        )


def _key_columns(
    db: Database, target: Target, all_targets: Sequence[Target], has_children: bool
) -> Iterator[Finding]:
    listed = target.unique or ()
    migrated = {n for t in all_targets if t.table == target.table for n in (t.column, t.new_column)}
    for name in listed:
        what = (
            "is being migrated" if name in migrated else _why_not_in_index(db, target.table, name)
        )
        if what:
            yield Finding.of(
                "unique-columns",
                target,
                f"`unique` of {target} lists the column {shown(name)}, which {what}.",
                "List only unencrypted columns that a btree can hold, or write unique = true.",
            )
    if len(listed) >= (most := int(db.value("SHOW max_index_keys"))):
        message = f"`unique` of {target} lists more columns than an index can have."
        yield Finding.of("unique-columns", target, message, f"List at most {most - 1}.")
    partition_key = db.column(_PARTITION_KEY, target.table.sql)
    if has_children or None in partition_key:
        how = "has children that inherit it" if has_children else "is partitioned by an expression"
        yield Finding.of(
            "unique-columns",
            target,
            f"{target.table} {how}, so PostgreSQL can't keep {shown(target.column)} unique in it.",
            "Take `unique` out. The lookup works without it.",
        )
    elif missing := [name for name in partition_key if name not in listed]:
        yield Finding.of(
            "unique-columns",
            target,
            f"{target.table} is partitioned, so `unique` needs the partition key.",
            f"Write {lookup_fields(target.lookup, (*listed, *missing))[-1]}, which allows a value "
            "once for each value of those columns. Or take `unique` out.",
        )


def _why_not_in_index(db: Database, table: Relation, name: str) -> str:
    found = db.rows(_ATTRIBUTE, table.sql, name)
    if not found:
        return "does not exist"
    kind, is_virtual = found[0]
    try:
        # Sorting needs the type's btree class, and its elements' too, which CREATE INDEX skips.
        with db.transaction(undo=True):
            db.execute(f"SELECT (NULL::{table.sql}).{ident(name)} AS {ROW} ORDER BY 1")
    except psycopg.errors.UndefinedFunction:
        return f"has the type {kind}, whose values no unique index can compare"
    return "is virtual, and so can't be indexed" if is_virtual else ""


def of_sample(
    db: Database, state: State, target: Target, secrets: LegacySecrets | None
) -> Iterator[Finding]:
    """After the back-fill, the index's own build looks at every row."""
    if not target.lookup or secrets is None or state.is_filled:
        return
    others = [n for n in target.unique or () if catalog.column(db, target.table, n)]
    rest = f"ROW({', '.join(f'{ROW}.{ident(name)}' for name in others)})"
    # A key with a NULL in it is never a duplicate.
    more = [f"CASE WHEN {rest} IS NOT NULL THEN {rest}::text END"] if others else []
    sample = values.sample_rows(db, target, *more)
    opened = target.source.opener(db, secrets).open([row[0] for row in sample])
    throwaway = lookup.new_key(target.lookup)
    keys = [
        (lookup.tag(throwaway, plain), *row[1:])
        for row, plain in zip(sample, opened, strict=True)
        if isinstance(plain, bytes)
    ]
    if target.legacy.is_randomised and not state.has_begun:  # others show equal values already
        yield from few_values(target, [each[0] for each in keys])
    repeated = sum(n for each, n in Counter(keys).items() if n > 1 and None not in each)
    if target.unique is not None and repeated:
        yield Finding.of(
            "duplicates",
            target,
            f"{repeated} of {len(keys)} sampled rows of {target} are duplicates, though it must be "
            "unique.",
            "`aegis-migrate backfill` ends by listing them by row. Change or delete those before "
            "the flip, or take `unique` out before you begin.",
            phase=4,
        )


def few_values(target: Target, tags: Sequence[bytes]) -> Iterator[Finding]:
    distinct = len(set(tags))
    if len(tags) >= _ENOUGH_TO_JUDGE and distinct * 4 <= len(tags):
        yield Finding.of(
            "few-values",
            target,
            f"{len(tags)} sampled values of {target} hold only "
            f"{counted(distinct, 'distinct one')}. How often each tag occurs may give its "
            "value away.",
            "Take `lookup` out, unless the application must search this column.",
        )
