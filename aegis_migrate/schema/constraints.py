"""Our two CHECKs: the proof that a column is complete, and the format of the new one."""

from aegis_migrate.database.quoting import ident
from aegis_migrate.schema.sealed import SealedColumn
from aegis_migrate.schema.target import Target


def add_proof(target: Target, complete: str, other: str, not_null: bool) -> list[str]:
    """From now on, updating an unfilled row fails: so add it only after a sweep found none."""
    # SET NOT NULL skips its scan only for a CHECK that says exactly that.
    test = f"{complete} IS NOT NULL" + ("" if not_null else f" OR {other} IS NULL")
    return [*remove_proof(target), _add(target, target.proof_check, test)]


def remove_proof(target: Target) -> list[str]:
    return [_remove(target, target.proof_check)]


def format_test(target: SealedColumn) -> str:
    """True for what could be a sealed value."""
    length = f"pg_catalog.octet_length({target.new_sql})"
    first = f"pg_catalog.substr({target.new_sql}, 1, 1)"
    if not target.lookup and not target.pending:
        return f"{length} >= 37 AND {first} <= pg_catalog.decode('03', 'hex')"
    # A value with no tag would escape searches and `unique`. Only a kept one (0x00) may lack it.
    allowed = ("00", *(() if target.lookup else ("01", "02", "03")), "11", "12", "13")
    formats = ", ".join(f"pg_catalog.decode('{each}', 'hex')" for each in allowed)
    return f"{length} >= 37 AND {first} IN ({formats})"


def add_format_check(target: SealedColumn) -> list[str]:
    """This one stays: it stops an INSERT with no column list from shifting other data in here."""
    return [*remove_format_check(target), _add(target, target.format_check, format_test(target))]


def remove_format_check(target: SealedColumn) -> list[str]:
    return [_remove(target, target.format_check)]


def validate(target: SealedColumn, name: str) -> str:
    return f"ALTER TABLE {target.table.sql} VALIDATE CONSTRAINT {ident(name)}"


def _add(target: SealedColumn, name: str, test: str) -> str:
    return f"ALTER TABLE {target.table.sql} ADD CONSTRAINT {ident(name)} CHECK ({test}) NOT VALID"


def _remove(target: SealedColumn, name: str) -> str:
    return f"ALTER TABLE {target.table.sql} DROP CONSTRAINT IF EXISTS {ident(name)}"
