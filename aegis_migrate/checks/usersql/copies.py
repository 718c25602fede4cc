"""Which tables receive copies of which table's columns, by the user's triggers and functions."""

from collections.abc import Collection

from aegis_migrate.checks.usersql import routines
from aegis_migrate.checks.usersql.tables import Tables
from aegis_migrate.checks.usersql.usage import Column, Fit, tables_of
from aegis_migrate.database.connection import Database
from aegis_migrate.database.quoting import Relation
from aegis_migrate.schema.facts import ClearCopy
from aegis_migrate.schema.target import Target


def copied_tables(db: Database, tables: Collection[Relation]) -> set[tuple[Relation, Relation]]:
    """Each (source, destination) among `tables`. A pair that may be one is included."""
    return {(source[0], into[0]) for source, into in copied_columns(db, tables)}


def copied_columns(db: Database, tables: Collection[Relation]) -> set[tuple[Column, Column]]:
    """As `copied_tables`, column by column."""
    return {pair for pair in copies_from(db, tables) if pair[1][0] in tables}


def copies_from(db: Database, tables: Collection[Relation]) -> set[tuple[Column, Column]]:
    """Each column of `tables`, with a column of any other table that it is copied to."""
    names = Tables(db, tables)
    return {
        (source, into)
        for routine in routines.scan(db, names)
        for copy in routine.usage.copies
        for source, into in names.pairs(copy)
        if source[0] != into[0] and source[0] in names.ours
    }


def in_the_clear(db: Database, targets: Collection[Target]) -> frozenset[ClearCopy]:
    """Where the plain ones are copied to. A whole row's copy counts even once they are dropped."""
    plain = {
        (each.table, each.column): str(each) for each in targets if each.source.is_in_the_clear
    }
    if not plain:
        return frozenset()
    names, found = Tables.of(db, targets), set()
    for copy in (each for routine in routines.scan(db, names) for each in routine.usage.copies):
        whole = [each for each in plain if each[0] in copy.source]
        if copy.fit is Fit.DOCUMENT:
            keys = [(each.column, each.name) for each in names.values(copy.source) if each.column]
            keys += [(each, each[1]) for each in whole]
            intos = [each.column for each in names.values(copy.into) if each.column]
            found |= {(source, into, key) for source, key in keys for into in intos}
            continue
        found |= {(source, into, "") for source, into in names.pairs(copy)}
        for table in tables_of(copy.into if copy.fit is Fit.BY_NAME else ()):
            found |= {(e, (table, e[1]), "") for e in whole if e[1] in names.columns(table)}
    return frozenset(
        ClearCopy(plain[source], into[0].schema, into[0].name, into[1], key)
        for source, into, key in found
        if source in plain and into not in plain
    )


def destinations(db: Database, tables: Collection[Relation]) -> set[Column]:
    """The columns of `tables` that get copies of stored rows of `tables`, their own included.

    A trigger that puts NEW into its own table is routing the application's row to a child.
    """
    names = Tables(db, tables)
    return {
        into
        for routine in routines.scan(db, names)
        for copy in routine.usage.copies
        for source, into in names.pairs(copy)
        if {source[0], into[0]} <= names.ours
        and (source[0] != into[0] or copy not in routine.copies_of_new)
    }
