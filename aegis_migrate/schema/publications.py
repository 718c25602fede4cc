"""What each publication sends of a table, and the statements that change that."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from aegis_migrate.database.catalog import TREE
from aegis_migrate.database.connection import Database
from aegis_migrate.database.quoting import Relation, shown
from aegis_migrate.schema.target import Target, by_table

# The tree has the root and each partition, so it does not matter which of them a publication names.
_ENTRIES = f"""SELECT DISTINCT ON (p.pubname, r.oid) p.pubname, quote_ident(p.pubname),
        format('%I.%I', n.nspname, c.relname),
        (SELECT array_agg(attname::text ORDER BY attnum) FROM pg_attribute
         WHERE attrelid = c.oid AND attnum = ANY (r.prattrs)),
        pg_get_expr(r.prqual, c.oid),
        ARRAY(SELECT attname::text FROM pg_attribute
              WHERE attrelid = c.oid AND r.prqual::text ~ (':varattno ' || attnum || ' ')),
        array_remove(ARRAY[CASE WHEN pubinsert THEN 'insert' END,
            CASE WHEN pubupdate THEN 'update' END, CASE WHEN pubdelete THEN 'delete' END,
            CASE WHEN pubtruncate THEN 'truncate' END], NULL),
        p.pubviaroot, p.puballtables,
        EXISTS (SELECT FROM pg_publication_rel WHERE prpubid = p.oid AND prrelid <> c.oid)
            OR EXISTS (SELECT FROM pg_publication_namespace WHERE pnpubid = p.oid),
        concat_ws('/', p.oid, p.xmin, r.oid, s.oid)
    FROM pg_class c JOIN pg_namespace n ON n.oid = c.relnamespace CROSS JOIN pg_publication p
    LEFT JOIN pg_publication_rel r ON (r.prpubid, r.prrelid) = (p.oid, c.oid)
    LEFT JOIN pg_publication_namespace s ON (s.pnpubid, s.pnnspid) = (p.oid, n.oid)
    WHERE c.oid IN {TREE} AND c.relpersistence = 'p'
      AND (p.puballtables OR r.oid IS NOT NULL OR s.oid IS NOT NULL)
    ORDER BY p.pubname, r.oid, c.oid <> $1::regclass, c.oid"""
# To publish an UPDATE, the replica identity must hold the row filter's columns, and be in the list.
_IDENTITIES = """WITH RECURSIVE leaves (listed, oid) AS (
        SELECT c.oid, c.oid FROM pg_publication_tables t
        JOIN pg_namespace n ON n.nspname = t.schemaname
        JOIN pg_class c ON c.relnamespace = n.oid AND c.relname = t.tablename WHERE pubname = $2
        UNION SELECT listed, c.oid FROM leaves JOIN pg_inherits ON inhparent = leaves.oid
        JOIN pg_class c ON c.oid = inhrelid AND c.relispartition)
    SELECT c.oid::regclass::text, c.oid IN {tree}, c.relreplident = 'f', i.indrelid IS NOT NULL,
        CASE WHEN c.relreplident = 'f' THEN r.prattrs IS NULL ELSE NOT EXISTS (
            SELECT FROM pg_attribute a JOIN pg_attribute own USING (attname)
            WHERE (a.attrelid, own.attrelid) = (listed, c.oid) AND a.attnum > 0
              AND CASE WHEN own.attnum = ANY ((i.indkey::int2[])[:i.indnkeyatts - 1])
                  THEN a.attnum <> ALL (r.prattrs)
                  ELSE r.prqual::text ~ (':varattno ' || a.attnum || ' ') END) END
    FROM leaves JOIN pg_class c USING (oid)
    LEFT JOIN pg_index i ON i.indexrelid = pg_get_replica_identity_index(c.oid)
    LEFT JOIN pg_publication_rel r ON r.prrelid = listed
        AND r.prpubid = (SELECT oid FROM pg_publication WHERE pubname = $2)
    WHERE c.relkind = 'r' ORDER BY 1""".replace("{tree}", TREE)


@dataclass(frozen=True)
class Entry:
    """A table, or one of its partitions, in a publication."""

    publication: str
    publication_sql: str
    table_sql: str
    columns: list[str] | None  # None without a column list
    row_filter: str | None
    filtered_by: list[str]
    actions: list[str]
    is_via_root: bool
    is_for_all_tables: bool
    has_other_tables: bool
    stamp: str  # changes whenever any of the above may have

    def lists(self, column: str) -> bool:
        return self.columns is None or column in self.columns

    def carries(self, target: Target) -> bool:
        """Whether subscribers get the target's values, in either column."""
        is_listed = self.lists(target.legacy_column) or self.lists(target.new_column)
        return is_listed and ("insert" in self.actions or "update" in self.actions)

    def relist_sql(self, db: Database, add: Sequence[str], remove: Sequence[str] = ()) -> str:
        """It keeps the row filter, and the publication's other tables."""
        names = [
            name for name in dict.fromkeys([*(self.columns or ()), *add]) if name not in remove
        ]
        quoted = db.column("SELECT quote_ident(unnest($1::text[]))", names)
        alter, table = f"ALTER PUBLICATION {self.publication_sql}", f"TABLE ONLY {self.table_sql}"
        where = f" WHERE ({self.row_filter})" if self.row_filter else ""
        anew = f"{table} ({', '.join(quoted)}){where};"
        if self.has_other_tables:
            return f"BEGIN; {alter} DROP {table}; {alter} ADD {anew} COMMIT;"
        return f"{alter} SET {anew}"


@dataclass(frozen=True)
class Identity:
    """The replica identity of a published table that holds rows."""

    table: str
    is_asked_for: bool  # it is the table in question, or one of its partitions
    is_full: bool
    has_key: bool
    fits: bool  # the row filter and the column list

    @property
    def allows_updates(self) -> bool:
        return self.fits and (self.is_full or self.has_key)


def entries(db: Database, table: Relation) -> list[Entry]:
    return [Entry(*row) for row in db.rows(_ENTRIES, table.sql)]


def identities(db: Database, publication: str, table: Relation) -> list[Identity]:
    """Those of all the publication's tables."""
    return [Identity(*row) for row in db.rows(_IDENTITIES, table.sql, publication)]


def carrying(db: Database, targets: Iterable[Target]) -> list[tuple[Entry, list[Target]]]:
    """Each entry that gives subscribers values of these targets, with those targets."""
    if not db.value("SELECT EXISTS (SELECT FROM pg_publication)"):
        return []
    return [
        (entry, carried)
        for table, of_table in by_table(targets).items()
        for entry in entries(db, table)
        if (carried := [target for target in of_table if entry.carries(target)])
    ]


def gap(entry: Entry, columns: Iterable[str]) -> str | None:
    """Why an UPDATE of these columns would not reach the subscribers."""
    if missing := [shown(column) for column in columns if not entry.lists(column)]:
        return f"{entry.publication_sql} leaves out {', '.join(missing)} of {entry.table_sql}"
    if "update" not in entry.actions:
        return f"{entry.publication_sql} leaves out updates of {entry.table_sql}"
    return None
