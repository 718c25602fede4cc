"""Whether a lookup can give one tag to all the values that a column takes for equal."""

import re
from functools import lru_cache

from aegis_migrate.ciphers import lookup
from aegis_migrate.database import plain
from aegis_migrate.database.connection import Database
from aegis_migrate.keys import rows
from aegis_migrate.schema.sealed import SealedColumn

NEWEST_FOLDING = "caseless-2"
HOW_TO_RENEW = "`keys rotate --lookup`, `keys reencrypt` and `keys retire` replace it"
_NUMBERS = ("numeric", "real", "double precision")
# Equal values of these have one text. json and xml have no `=` that could differ from their text's.
_ONE_TEXT = """'text', 'varchar', 'name', 'char', 'bytea', 'bool', 'int2', 'int4', 'int8', 'oid',
    'money', 'uuid', 'date', 'time', 'timetz', 'timestamp', 'timestamptz', 'inet', 'cidr',
    'macaddr', 'macaddr8', 'bit', 'varbit', 'json', 'xml', 'int4range', 'int8range', 'daterange',
    'tsrange', 'tstzrange'"""
_HAS_ONE_TEXT = f"""SELECT t.typtype = 'e'
        OR t.typnamespace = 'pg_catalog'::regnamespace AND t.typname IN ({_ONE_TEXT})
    FROM pg_type given JOIN pg_type t ON t.oid = CASE given.typcategory
        WHEN 'A' THEN given.typelem ELSE given.oid END WHERE given.oid = $1::regtype"""
_COLLATION = """SELECT format('%s.%I', collnamespace::regnamespace, collname), collisdeterministic
    FROM pg_collation WHERE oid = coalesce(
        $2::regcollation, (SELECT typcollation FROM pg_type WHERE oid = $1::regtype))"""
# Each character that the function changes. No plane after the first two has letters with a case.
CHANGED = """SELECT letter, {0}(letter COLLATE {1}) FROM generate_series(1, CASE
        WHEN getdatabaseencoding() = 'UTF8' THEN 131071
        WHEN getdatabaseencoding() <> 'SQL_ASCII'
            AND pg_encoding_max_length(pg_char_to_encoding(getdatabaseencoding())) = 1 THEN 255
        ELSE 127 END) code, chr(CASE WHEN code BETWEEN 55296 AND 57343 THEN 1 ELSE code END) letter
    WHERE {0}(letter COLLATE {1}) COLLATE "C" <> letter ORDER BY code"""
DEFAULT_COLLATION = 'pg_catalog."default"'


def is_citext(base_type: str) -> bool:
    return base_type.endswith(".citext")


def is_string(base_type: str) -> bool:
    named = re.fullmatch(r"text|bpchar|character( varying)?(\(\d+\))?", base_type)
    return bool(named) or is_citext(base_type)


def normaliser(kind: str | None, base_type: str = "text") -> str | None:
    """What a new lookup key gets, for a playbook's `lookup` on a column of that type."""
    if kind == "caseless":
        return NEWEST_FOLDING
    return "number" if kind and base_type in _NUMBERS else kind


def wanted_by(db: Database, column: SealedColumn) -> str | None:
    return column.lookup and normaliser(column.lookup, plain.base_type(db, column.plaintext_type))


def in_use(db: Database, column: SealedColumn) -> set[str]:
    """The normalisers that its tags may have: its key's, or else the one that a new key gets."""
    versions = [row for row in rows.fetch(db) if row.name == column.key and not row.retired_at]
    return set(filter(None, [row.normaliser for row in versions] or [wanted_by(db, column)]))


def collation_of(db: Database, type_name: str, declared: str | None) -> tuple[str, bool]:
    """The collation that a column's values have, and whether it is deterministic."""
    name, is_deterministic = (db.rows(_COLLATION, type_name, declared) or [("", True)])[0]
    return name or DEFAULT_COLLATION, is_deterministic


def obstacle(db: Database, type_name: str, collation: str | None, kind: str) -> str:
    """Why no lookup of this kind can be right for such a column, or nothing."""
    base = plain.base_type(db, type_name)
    name, is_deterministic = collation_of(db, type_name, collation)
    if not is_deterministic:
        return f"the collation {name} takes different texts for equal"
    if is_citext(base):
        return "" if kind == "caseless" else "citext ignores case, and an exact lookup does not"
    if base in _NUMBERS:
        return "" if kind == "exact" else f"equal values of {base} differ in more than case"
    is_padded = re.fullmatch(r"(numeric|character)\([\d,-]+\)", base)
    if is_padded or db.value(_HAS_ONE_TEXT, base):
        return ""
    return f"equal values of {base} can be written differently"


@lru_cache(maxsize=16)
def _changed_by(db: Database, function: str, collation: str) -> list[tuple[str, str]]:
    return [(row[0], row[1]) for row in db.rows(CHANGED.format(function, collation))]


def missed_letter(db: Database, normalisers: set[str], function: str, collation: str) -> str:
    """A letter that lower() or upper() takes for another, and the tags do not. Or nothing."""
    for key in map(lookup.new_key, sorted(normalisers)):
        for letter, other in _changed_by(db, function, collation):
            if lookup.tag(key, letter.encode()) != lookup.tag(key, other.encode()):
                return f"{function}() takes {letter} for {other}"
    return ""
