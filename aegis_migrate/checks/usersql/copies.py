"""Which tables receive copies of which table's columns, by the user's triggers and functions."""

from collections.abc import Collection

from aegis_migrate.checks.usersql import routines
from aegis_migrate.checks.usersql.tables import Tables
from aegis_migrate.checks.usersql.usage import Column
from aegis_migrate.database.connection import Database
from aegis_migrate.database.quoting import Relation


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
