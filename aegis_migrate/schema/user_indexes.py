"""The user's indexes and UNIQUE constraints on a legacy column, and which a lookup replaces."""

import re
from dataclasses import dataclass

from aegis_migrate.database import catalog
from aegis_migrate.database.connection import Database
from aegis_migrate.database.indexes import Index
from aegis_migrate.database.quoting import Relation, sql_file
from aegis_migrate.schema import equality
from aegis_migrate.schema.target import Target

_INDEXES = sql_file(__file__, "user_indexes.sql")


@dataclass(frozen=True)
class UserIndex:
    identity: str  # as `Dependent` names it
    index: Index
    lookup: str  # the least that finds what it finds
    others: tuple[str, ...]  # the other columns of its key
    leads: bool  # the column is the first of the key
    obstacle: str  # why no lookup can replace it

    @property
    def fields(self) -> tuple[str, tuple[str, ...] | None]:
        """The `lookup` and `unique` that replace it."""
        return self.lookup, self.others if self.index.is_unique else None

    def is_replaced_by(self, target: Target) -> bool:
        """Ours may be stricter: caseless for exact, or unique over fewer columns."""
        if self.obstacle or target.lookup not in (self.lookup, "caseless"):
            return False
        has_key = target.unique is not None and set(target.unique) <= set(self.others)
        return has_key or not self.index.is_unique


def of_target(db: Database, target: Target) -> list[UserIndex]:
    """The definitions call the column by its own name."""
    foldings = equality.in_use(db, target) if target.lookup == "caseless" else None
    return of_column(db, target.table, target.legacy_column, target.column, foldings)


def of_column(
    db: Database, table: Relation, column: str, as_named: str = "", foldings: set[str] | None = None
) -> list[UserIndex]:
    """`foldings` are the normalisers of the lookup's key, if it has one."""
    old, new = (catalog.quote_ident(db, name) for name in (column, as_named or column))
    folded = re.compile(rf"(lower|upper)\({re.escape(old)}(::text)?\)")
    with db.transaction(undo=True, search_path="pg_catalog"):
        cursor = db.connection.execute(_INDEXES, [table.sql, column])
        names = [each.name for each in cursor.description or ()]
        rows = [dict(zip(names, row, strict=True)) for row in cursor.fetchall()]

    found = []
    for row in rows:
        keys, columns, where = row["keys"], row["columns"], row["predicate"]
        ours = [key == old or bool(folded.fullmatch(key)) for key in keys]
        others = [name for name, is_ours in zip(columns, ours, strict=True) if not is_ours]
        obstacle = row["obstacle"] or ""
        if sum(ours) != 1 or None in others:
            obstacle = "it is not on the value itself"
        elif where not in ("", f"({old} IS NOT NULL)"):
            obstacle = "it covers only some rows"
        elif not row["is_unique"] and not ours[0]:
            obstacle = "it begins with another column"
        function = next((call[1] for call in map(folded.fullmatch, keys) if call), "")
        lookup = "caseless" if row["is_citext"] or function else "exact"
        if not obstacle and (facts := catalog.column(db, table, column)):
            obstacle = equality.obstacle(db, facts.type, facts.collation, lookup)
            if row["is_unique"] and lookup == "caseless" and not obstacle:
                collation = equality.collation_of(db, facts.type, facts.collation)[0]
                obstacle = _laxer(db, foldings, function, collation)
        index = Index(
            name=row["name"],
            keys=keys,
            is_unique=row["is_unique"],
            using=row["using"].removesuffix(f" WHERE {where}"),
            where=where,
            constraint=row["constraint"],
            tablespace=row["tablespace"],
            comment=row["comment"],
            partition_names={str(Relation(s, t)): name for s, t, name in row["partitions"]},
        ).with_column_renamed(old, new)
        found.append(UserIndex(row["identity"], index, lookup, tuple(others), ours[0], obstacle))
    return found


def _laxer(db: Database, foldings: set[str] | None, function: str, collation: str) -> str:
    """Why ours would take a value that the user's UNIQUE refuses. No function means citext."""
    folds = (function, collation) if function else ("lower", equality.DEFAULT_COLLATION)
    if missed := equality.missed_letter(db, {equality.NEWEST_FOLDING}, *folds):
        return f"{missed}, and no lookup does"
    if missed := equality.missed_letter(db, foldings or set(), *folds):
        return f"{missed}, and this lookup key does not ({equality.HOW_TO_RENEW})"
    return ""


def replaced(db: Database, target: Target) -> list[UserIndex]:
    found = of_target(db, target) if target.lookup else []
    return [each for each in found if each.is_replaced_by(target)]
