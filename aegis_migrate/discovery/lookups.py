"""Proposes `lookup` and `unique` from how the application finds a column's values today."""

import re
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from aegis_migrate.checks.usersql import sqltext, statements
from aegis_migrate.checks.usersql.table_names import TableNames
from aegis_migrate.database import catalog
from aegis_migrate.database.connection import Database
from aegis_migrate.database.quoting import Relation, shown
from aegis_migrate.playbook.write import Section
from aegis_migrate.schema import user_indexes

Sections = Mapping[tuple[Relation, str], Section]

_DIGEST = r"(hash(ed)?|hmac|digest|sha_?\d+|md5|bidx|blind_?index|lookup|fingerprint)"
_ENCRYPTED = re.compile(r"^enc(rypted)?_|_(enc(rypted)?|cipher(text)?|crypt|pgp)$")
_COLUMNS = """SELECT attname::text FROM pg_attribute
    WHERE attrelid = $1::regclass AND attnum > 0 AND NOT attisdropped ORDER BY attnum"""
_SOURCES = f"""SELECT 'the function ' || p.oid::regproc, {catalog.utf8_bytes_sql("p.prosrc")}
    FROM pg_proc p WHERE p.prosrc ~* 'crypt' AND p.probin IS NULL ORDER BY 1"""
# A call with its arguments, which may hold two more levels of brackets.
_ARGUMENTS = r"(?:[^()]|\((?:[^()]|\([^()]*\))*\))*"
_DECRYPTS = r"(?:\w+\.)?(?:pgp_(?:sym|pub)_decrypt(?:_bytea)?|decrypt(?:_iv)?)"
_WRAPS = r"(?:(?:lower|upper|convert_from|encode)\s*\(\s*|\(\s*)*"
_UNWRAPS = r"(?:\s*::\s*\w+|\s*(?:,[^(),]*)?\))*"


class Evidence(NamedTuple):
    why: str
    lookup: str
    unique: tuple[str, ...] | None = None


def propose(db: Database, sections: Sections) -> None:
    """Call it once keys are shared: the columns of one key need the same lookup."""
    sql = list(_application_sql(db, sections))
    for (table, column), section in sections.items():
        found = [
            *_of_indexes(db, table, column, section),
            *_of_digests(db, table, column),
            *_of_searches(table, column, sql),
        ]
        if not found:
            continue
        keys = [each.unique for each in found if each.unique is not None]
        section.unique = min(keys, key=len, default=None)
        section.lookup = "caseless" if any(e.lookup == "caseless" for e in found) else "exact"
        reasons = "; ".join(list(dict.fromkeys(each.why for each in found))[:3])
        section.lookup_note = f"It is searched: {reasons}. A lookup reveals which rows are equal."
    for section in sections.values():
        sharing = [each for each in sections.values() if each.key and each.key == section.key]
        if kinds := {each.lookup for each in sharing if each.lookup}:
            section.lookup = "caseless" if "caseless" in kinds else "exact"
            section.lookup_note = section.lookup_note or "A column that shares its key has one."


def _of_indexes(db: Database, table: Relation, column: str, section: Section) -> Iterator[Evidence]:
    """On a randomised form, an index finds nothing and a constraint refuses nothing."""
    if not section.form.is_randomised:
        for each in user_indexes.of_column(db, table, column):
            if not each.obstacle:
                yield Evidence(f"it has the index {shown(each.index.name)}", *each.fields)


def _of_digests(db: Database, table: Relation, column: str) -> Iterator[Evidence]:
    stem = re.escape(_ENCRYPTED.sub("", column.lower()))
    for name in db.column(_COLUMNS, table.sql):
        if re.fullmatch(rf"{stem}_?{_DIGEST}|{_DIGEST}_{stem}", name.lower()):
            why = f"{shown(name)} looks like its digest (make it caseless if that is)"
            yield Evidence(why, "exact")
            for each in user_indexes.of_column(db, table, name):
                if not each.obstacle:
                    yield Evidence(why, "exact", each.fields[1])


def _application_sql(db: Database, sections: Sections) -> Iterator[tuple[str, str]]:
    """Where each text is from, and the text. It may hold secrets, and is never shown."""
    names = TableNames(db, {table for table, _ in sections})
    for label, source in db.rows(_SOURCES):
        yield label, sqltext.without_constants(catalog.decode_text(source))
    for statement in statements.application_statements(db, names).statements:
        yield "a recent statement", statement.text


def _of_searches(table: Relation, column: str, sql: list[tuple[str, str]]) -> Iterator[Evidence]:
    value = rf"(?<!\w)(?P<value>{_WRAPS}{_DECRYPTS}\s*\((?P<arguments>{_ARGUMENTS})\){_UNWRAPS})"
    # A SET assigns with = too, so a value on the right counts only after WHERE, AND, OR or ON.
    left = rf"{value}\s*(?:=|in\s*\()"
    right = rf"\b(?:where|and|or|on)\s+[^\s=<>!]+\s*=\s*{value}"
    for label, text in sql:
        if not _names(text, table.name):
            continue
        for pattern in (left, right):
            for found in re.finditer(pattern, text, re.IGNORECASE):
                # With a bracket to spare, what is compared is some other function's result.
                is_whole = found["value"].count(")") <= found["value"].count("(")
                if (is_whole or pattern == right) and _names(found["arguments"], column):
                    folds = re.search(r"\b(lower|upper)\s*\(", found[0], re.IGNORECASE)
                    yield Evidence(f"{label} compares it", "caseless" if folds else "exact")


def _names(text: str, name: str) -> bool:
    return bool(re.search(rf"(?<!\w){re.escape(name)}(?!\w)", text, re.IGNORECASE))
