"""The guard: the trigger that stays on a sealed column in trigger mode, and its record.

A role without the key may copy sealed values. pg_aegis opens them for such a role only in the
table that the record names, and only a holder of the root key can make a record.
"""

from aegis_migrate.ciphers.envelope import pack_fields
from aegis_migrate.database.catalog import TREE
from aegis_migrate.database.connection import Database
from aegis_migrate.database.quoting import ident, literal
from aegis_migrate.keys import rows
from aegis_migrate.keys.keyring import Keyring
from aegis_migrate.keys.rows import GUARD_FORMAT, KeyRow
from aegis_migrate.schema import rules
from aegis_migrate.schema.rules import Rules
from aegis_migrate.schema.sealed import SealedColumn

DEFAULT_FUNCTION = "aegis_default"
_UNGUARDED = f"""SELECT c.oid::regclass::text FROM pg_class c
    LEFT JOIN pg_trigger t ON t.tgrelid = c.oid AND t.tgname = $2
    LEFT JOIN pg_proc p ON p.oid = t.tgfoid
    WHERE c.oid IN {TREE} AND (t.tgenabled = 'A' AND p.proname = 'aegis_guard') IS NOT TRUE
    ORDER BY c.relispartition, 1 LIMIT 1"""


def record_name(column: SealedColumn) -> str:
    return f"guard:{column.stable_name}"


def rules_argument(column: SealedColumn) -> str:
    return column.rules_table.name if column.has_rules else column.plaintext_type


def record_payload(column: SealedColumn, table_oid: int) -> bytes:
    fields = {
        "key": column.key,
        "schema": column.table.schema,
        "table": column.table.name,
        "oid": str(table_oid),
        "rules": rules_argument(column),
    }
    return pack_fields(each.encode() for pair in fields.items() for each in pair)


def record_row(column: SealedColumn, row_id: int) -> KeyRow:
    return KeyRow(row_id, record_name(column), 1, GUARD_FORMAT, ())


def _record_now(
    db: Database, keyring: Keyring, column: SealedColumn
) -> tuple[KeyRow | None, bytes]:
    """The row that is stored, and the payload that it should have."""
    oid = db.value("SELECT $1::pg_catalog.regclass::oid", column.table.sql)
    known = next((row for row in keyring.rows if row.name == record_name(column)), None)
    return known, record_payload(column, oid)


def has_present_record(db: Database, keyring: Keyring, column: SealedColumn) -> bool:
    """False after a rename or a restore too. It serves after one of the two, but not after both."""
    known, payload = _record_now(db, keyring, column)
    return known is not None and keyring.payload(known) == payload


def is_recorded(db: Database, column: SealedColumn) -> bool:
    return bool(db.value("SELECT true FROM aegis.keys WHERE name = $1", record_name(column)))


def store_record(db: Database, keyring: Keyring, column: SealedColumn) -> None:
    """Call it inside `editing.editing`."""
    known, payload = _record_now(db, keyring, column)
    row = record_row(column, known.id if known else rows.new_id(keyring.rows))
    rows.store(db, row.wrap(keyring.wrapping_root, payload))
    keyring.refresh(db)


def install(column: SealedColumn, held_to: Rules | None, extension_schema: str) -> list[str]:
    """The rules must be stored already. WHEN is always true, and tells the guard its column."""
    schema, key = ident(extension_schema), literal(column.key)
    name = literal(rules_argument(column))
    statements = column.create_trigger(
        column.guard,
        "INSERT OR UPDATE",
        f"WHEN (pg_catalog.num_nulls(NEW.{column.new_sql}) >= 0)"
        f" EXECUTE FUNCTION {schema}.aegis_guard({literal(record_name(column))}, {key}, {name})",
    )
    if held_to and held_to.default:
        default = f"{schema}.{DEFAULT_FUNCTION}({name}, {key})"
        statements.append(
            f"ALTER TABLE {column.table.sql} ALTER {column.new_sql} SET DEFAULT {default}"
        )
    return statements


def remove_trigger(column: SealedColumn) -> list[str]:
    return column.drop_trigger(column.guard)


def remove_the_rest(column: SealedColumn) -> list[str]:
    """The rules and the record. These lock no table of the user's."""
    record = f"DELETE FROM aegis.keys WHERE name = {literal(record_name(column))}"
    return [*rules.remove(column), record]


def table_without(db: Database, column: SealedColumn) -> str | None:
    """The table, a partition or a child where the guard is missing, changed or switched off."""
    table: str | None = db.value(_UNGUARDED, column.table.sql, column.guard)
    return table
