"""Proposes `lookup` and `unique` from how the application finds a column's values today."""

import re
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from aegis_migrate.checks.usersql import routines, statements
from aegis_migrate.checks.usersql.tables import Tables
from aegis_migrate.database.connection import Database
from aegis_migrate.database.quoting import Relation, shown
from aegis_migrate.playbook.write import Section
from aegis_migrate.schema import user_indexes

Sections = Mapping[tuple[Relation, str], Section]

_DIGEST = r"(hash(ed)?|hmac|digest|sha_?\d+|md5|bidx|blind_?index|lookup|fingerprint)"
_ENCRYPTED = re.compile(r"^enc(rypted)?_|_(enc(rypted)?|cipher(text)?|crypt|pgp)$")
_COLUMNS = """SELECT attname::text FROM pg_attribute
    WHERE attrelid = $1::regclass AND attnum > 0 AND NOT attisdropped ORDER BY attnum"""


class Evidence(NamedTuple):
    why: str
    lookup: str
    unique: tuple[str, ...] | None = None


def propose(db: Database, sections: Sections) -> None:
    """Call it once keys are shared: the columns of one key need the same lookup."""
    tables = Tables(db, {table for table, _ in sections})
    seen = statements.application_statements(db, tables).statements
    searches = [(f"the {each.label}", each.usage.searches) for each in routines.scan(db, tables)]
    searches += [("a recent statement", each.usage.searches) for each in seen]
    for (table, column), section in sections.items():
        found = [
            *_of_indexes(db, table, column, section),
            *_of_digests(db, table, column),
            *(
                Evidence(f"{label} compares it", "caseless" if is_folded else "exact")
                for label, searched in searches
                for each, is_folded in searched
                if each == (table, column)
            ),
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
