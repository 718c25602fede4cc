"""What the names in the user's SQL stand for: tables, their migrated columns, and pgcrypto."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from aegis_migrate.checks.usersql.syntax import Node
from aegis_migrate.checks.usersql.tables import Tables
from aegis_migrate.database import catalog, plain
from aegis_migrate.database.connection import Database
from aegis_migrate.database.quoting import Relation, literal
from aegis_migrate.discovery.callers import CIPHER_FUNCTIONS, USERS_FUNCTION
from aegis_migrate.schema.target import Target

_RELATIONS = """SELECT c.oid, n.nspname, c.relname FROM pg_class c
    JOIN pg_namespace n ON n.oid = c.relnamespace
    WHERE c.relkind IN ('r', 'p', 'v', 'm', 'f', 'c') AND c.relpersistence <> 't'"""
_COLUMNS = """SELECT attname FROM pg_attribute
    WHERE attrelid = $1::oid AND attnum > 0 AND NOT attisdropped ORDER BY attnum"""
_NAMESAKES = """SELECT proname, generate_series(pronargs - pronargdefaults, pronargs::int)
    FROM pg_proc WHERE proname = ANY ($1) AND probin IS DISTINCT FROM '$libdir/pgcrypto'"""
_USERS_FUNCTIONS = f"""SELECT p.proname::text FROM pg_proc p
    JOIN pg_namespace n ON n.oid = p.pronamespace JOIN pg_language l ON l.oid = p.prolang
    WHERE {USERS_FUNCTION}"""
_COLLATION = """SELECT ' COLLATE ' || attcollation::regcollation FROM pg_attribute
    JOIN pg_type t ON t.oid = atttypid
    WHERE attrelid = $1::regclass AND attname = $2 AND attcollation <> typcollation"""
_IS_INDEXED = """SELECT true FROM pg_index JOIN pg_attribute ON attrelid = indrelid
    WHERE indrelid = $1::regclass AND attname = $2 AND (attnum = ANY (indkey) OR EXISTS (
        SELECT FROM pg_depend WHERE (classid, objid) = ('pg_class'::regclass, indexrelid)
          AND (refobjid, refobjsubid) = (attrelid, attnum)))"""

# CAST would cut a long string short. The type's own length cast refuses it, as an assignment does,
# if its last argument is false. Here is its name, and what the type modifier adds to the length.
_LENGTH_CASTS = {
    "character varying": ('"varchar"', 4),
    "character": ("bpchar", 4),
    "bit varying": ("varbit", 0),
    "bit": ('"bit"', 0),
}
_SIZED = re.compile(rf"({'|'.join(_LENGTH_CASTS)})\((\d+)\)")


@dataclass(frozen=True)
class Range:
    """Something that has columns: an item of FROM, or a variable that holds a row."""

    name: str
    columns: Sequence[str] | None = None  # None if they are not known
    targets: Mapping[str, Target] = field(default_factory=dict)  # by legacy column
    doubt: str = ""  # why the reader can't be called on it


class Names:
    def __init__(self, db: Database, targets: Iterable[Target], extension_schema: str) -> None:
        self.targets = tuple(targets)
        self.catalog = Tables.of(db, self.targets)
        self.legacy_columns = {each.column for each in self.targets}
        self._db, self._extension_schema = db, extension_schema
        self._pgcrypto = catalog.extension_schema(db, "pgcrypto")
        self._namesakes = set(db.rows(_NAMESAKES, list(CIPHER_FUNCTIONS)))
        self.users_functions = set(db.column(_USERS_FUNCTIONS))
        self._quoted: dict[str, str] = {}
        self._columns: dict[int, list[str]] = {}
        self.migrated: dict[int, dict[str, Target]] = {}  # partitions and children too
        for target in self.targets:
            for oid in db.column(f"SELECT oid::oid FROM {catalog.TREE} t (oid)", target.table.sql):
                self.migrated.setdefault(oid, {})[target.column] = target
        self._oids: dict[str, dict[str, int]] = {}
        for oid, schema, name in db.rows(_RELATIONS):
            self._oids.setdefault(name, {})[schema] = oid
        self.tables = {
            name for name, oids in self._oids.items() if self.migrated.keys() & oids.values()
        }

    def of_oid(self, name: str, oid: int) -> Range:
        if oid not in self._columns:
            self._columns[oid] = self._db.column(_COLUMNS, oid)
        return Range(name, self._columns[oid], self.migrated.get(oid, {}))

    def of_table(self, name: str, table: Sequence[str], path: Sequence[str]) -> Range:
        """`path` is a function's own search_path. Without one, it has its caller's."""
        oids = self._oids.get(table[-1], {})
        schemas = table[-2:-1] or path
        found = [oids[each] for each in schemas if each in oids][:1] if schemas else oids.values()
        ranges = [self.of_oid(name, oid) for oid in found]
        if len(ranges) == 1:
            return ranges[0]
        return Range(
            name,
            targets={column: t for each in ranges for column, t in each.targets.items()},
            doubt="several schemas have a table of this name: name the schema, or give the "
            "function a search_path",
        )

    def pgcrypto_call(self, node: Node) -> str:
        """The function's name, if this is a call of one of pgcrypto's ciphers."""
        if node.kind != "FuncCall" or node["funcname"][-1] not in CIPHER_FUNCTIONS:
            return ""
        *schema, name = node["funcname"]
        if schema:
            return str(name) if schema[-1] == self._pgcrypto else ""
        return "" if (name, len(node["args"])) in self._namesakes else str(name)

    def quote(self, *parts: str) -> str:
        """A name with quotes only where PostgreSQL needs them."""
        for part in set(parts) - self._quoted.keys():
            self._quoted[part] = catalog.quote_ident(self._db, part)
        return ".".join(self._quoted[part] for part in parts)

    def relation(self, relation: Relation) -> str:
        return self.quote(relation.schema, relation.name)

    def row_function(self, target: Target, name: str, row: Range) -> str:
        """A call of the reader or the matcher, without its closing bracket."""
        schema = target.reader_schema or target.table.schema
        return f"{self.quote(schema, name)}({self.quote(row.name)}.*"

    def declaration(self, target: Target) -> str:
        """The length and collation of a plain column, which a function's result does not have."""
        cast = f"::{target.column_type}" if "(" in target.column_type else ""
        return cast + (self._db.value(_COLLATION, target.table.sql, target.column) or "")

    def is_indexed(self, target: Target) -> bool:
        return bool(self._db.value(_IS_INDEXED, target.table.sql, target.column))

    def _sized(self, kind: str) -> re.Match[str] | None:
        return _SIZED.fullmatch(kind) or _SIZED.fullmatch(plain.base_type(self._db, kind))

    def is_sized_array(self, target: Target) -> bool:
        kinds = (target.column_type, plain.base_type(self._db, target.column_type))
        return any(each.endswith("[]") and self._sized(each[:-2]) for each in kinds)

    def sealing(self, target: Target) -> tuple[str, str]:
        """What goes before and after a plaintext."""
        schema, declared = self.quote(self._extension_schema), target.column_type
        before = after = ""
        if target.source.is_in_the_clear:
            before, after = "CAST(", f" AS {declared})"
            if sized := self._sized(declared):
                name, header = _LENGTH_CASTS[sized[1]]
                before += f"pg_catalog.{name}(CAST("
                after = f" AS pg_catalog.{name}), {int(sized[2]) + header}, false){after}"
            if target.has_spellings:
                before, after = f"{schema}.aegis_text({before}", f"{after})"
        twin = "" if target.legacy.is_text else "_bytea"
        return f"{schema}.aegis_encrypt{twin}({before}", f"{after}, {literal(target.key)})"
