"""Asks the server whether plaintexts are values of a column's type, and the same ones."""

from collections.abc import Iterable, Iterator, Sequence

from aegis_migrate.ciphers.legacy import Failure, to_utf8
from aegis_migrate.database import user_types
from aegis_migrate.database.connection import Database
from aegis_migrate.database.plain import PlainValues, without_length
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


def unreadable(db: Database, target: Target, plaintexts: Iterable[bytes | None]) -> set[bytes]:
    """Those that are no value of the column's type. The server sees only what it must judge."""
    kind, left = without_length(target.plaintext_type), {p for p in plaintexts if p is not None}
    refused: set[bytes] = set()
    if target.legacy.is_text:
        client_encoding = "SQL_ASCII" if db.encoding == "SQL_ASCII" else "UTF8"
        refused = {each for each in left if to_utf8(each, client_encoding) is None}
    if kind in ("text", "character varying"):
        is_converted = db.encoding not in ("UTF8", "SQL_ASCII")
        left = {each for each in left if is_converted and not each.isascii()}
    # With no reader the server is to see no plaintext, but it knows an enum's labels already.
    if kind == "bytea" or not (target.reader or user_types.has_labels(db, kind)):
        return refused
    judged = PlainValues(db, target.legacy, kind).respell(list(left - refused))
    return refused | {each for each, spelt in judged.items() if spelt is None}
