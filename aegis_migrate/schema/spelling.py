"""Asks the server whether plaintexts are values of a column's type, and the same ones."""

import math
from collections.abc import Iterable, Iterator, Sequence

from aegis_migrate.ciphers.legacy import Failure, to_utf8
from aegis_migrate.database import user_types
from aegis_migrate.database.catalog import length_limit
from aegis_migrate.database.connection import Database
from aegis_migrate.database.plain import PlainValues, without_length
from aegis_migrate.schema.rules import Rules
from aegis_migrate.schema.target import Target


def spelt_like(
    db: Database,
    target: Target,
    opened: Sequence[bytes | Failure],
    sealed: Sequence[bytes | Failure | None],
) -> Iterator[bytes | Failure]:
    """The legacy plaintexts. Where the sealed one is the same value, it takes the other's place.

    With a lookup the spelling counts, since the tag is made from it.
    """
    pairs = list(zip(opened, sealed, strict=True))
    others = [new for old, new in pairs if isinstance(new, bytes) and new != old]
    may_differ = target.has_spellings and not target.lookup
    ours = PlainValues(db, target.legacy, target.column_type).respell(others if may_differ else [])
    return (new if isinstance(new, bytes) and ours.get(new) == old else old for old, new in pairs)


def as_held(
    db: Database, target: Target, held_to: Rules, plaintexts: Iterable[bytes | None]
) -> dict[bytes, bytes | None]:
    """Those that the column would spell otherwise, or refuse (None).

    The server sees only what it must judge.
    """
    kind, left = without_length(held_to.type), {p for p in plaintexts if p is not None}
    refused: set[bytes] = set()
    if target.legacy.is_text:
        client_encoding = "SQL_ASCII" if db.encoding == "SQL_ASCII" else "UTF8"
        refused = {each for each in left if to_utf8(each, client_encoding) is None}
    if kind in ("text", "character varying", "bytea") and not held_to.valid_checks:
        is_converted = kind != "bytea" and db.encoding not in ("UTF8", "SQL_ASCII")
        limit = length_limit(held_to.type) or math.inf
        left = {each for each in left if len(each) > limit or (is_converted and not each.isascii())}
    # With no key the server is to see no plaintext, but it knows an enum's labels already.
    if not (target.reader or held_to.checks or user_types.has_labels(db, kind)):
        left = set()
    judge = PlainValues(db, target.legacy, held_to.declaration, held_to.test)
    judged = judge.respell(list(left - refused))
    return dict.fromkeys(refused) | {each: held for each, held in judged.items() if held != each}
