"""The DDL for a target's two columns, and for the grants, NOT NULL and comment that move."""

from collections.abc import Iterable

from aegis_migrate.database import catalog, roles
from aegis_migrate.database.catalog import TREE, ColumnFacts
from aegis_migrate.database.connection import Database
from aegis_migrate.database.quoting import do_block, ident, literal
from aegis_migrate.schema import closing, domains, legacy_record, rules, tracking
from aegis_migrate.schema.facts import DROPPED_COLUMNS
from aegis_migrate.schema.modes import Mode
from aegis_migrate.schema.position import Event
from aegis_migrate.schema.sealed import SealedColumn
from aegis_migrate.schema.state import State
from aegis_migrate.schema.target import Target, by_table


def existing(db: Database, state: State) -> list[Target]:
    """A rollback can pass over a table that is gone, once the operator has overridden drift."""
    return [target for target in state.targets if tracking.has_table(db, target)]


def reached_by(db: Database, state: State, event: Event) -> list[Target]:
    """The existing targets, less those that this step was cut short before it reached."""
    untouched = state.not_reached_by(event)
    return [target for target in existing(db, state) if target not in untouched]


def legacy_facts(db: Database, state: State, target: Target) -> ColumnFacts | None:
    """The legacy column as it is, or as it was when it was dropped."""
    if state.new_is_master and (saved := state.fact(DROPPED_COLUMNS).get(target.slug)):
        return saved
    name = target.rehearsal_column if state.renamed else target.column
    return catalog.column(db, target.table, name)


def add_new(db: Database, state: State, target: Target, mode: Mode) -> list[str]:
    """Nullable and with no default at first, so nothing is rewritten."""
    return [
        _alter(target, f"ADD COLUMN {target.new_sql} bytea"),
        *_grants(db, target, legacy_facts(db, state, target), target.new_sql),
        *(closing.show_omission(db, target) if mode.uses_extension else []),
    ]


def set_storage(target: SealedColumn) -> list[str]:
    """Ciphertext does not compress, so PostgreSQL should not try."""
    return [_alter(target, f"ALTER COLUMN {target.new_sql} SET STORAGE EXTERNAL")]


def drop_new(target: Target) -> list[str]:
    return [
        _alter(target, f"DROP COLUMN IF EXISTS {target.new_sql}"),
        *_drop_in_children(target, target.new_sql),
    ]


def drop_legacy(target: Target) -> list[str]:
    return [
        _alter(target, f"DROP COLUMN {target.legacy_sql}"),
        *_drop_in_children(target, target.legacy_sql),
        legacy_record.retire(target),
    ]


def _drop_in_children(target: Target, column: str) -> list[str]:
    """A child that declared the column itself keeps it when its parent drops it."""
    return [f"ALTER TABLE {child.sql} DROP COLUMN IF EXISTS {column}" for child in target.children]


def add_legacy(db: Database, state: State, target: Target) -> list[str]:
    facts, legacy = legacy_facts(db, state, target), target.legacy_sql
    collation = f" COLLATE {facts.collation}" if facts and facts.collation else ""
    if domains.is_domain(db, target):
        statements = domains.add_column(db, target, collation)
    else:
        described = rules.stored(db, target) or facts  # the user may have widened it there
        kind = described.type if described else target.column_type
        statements = [_alter(target, f"ADD COLUMN {legacy} {kind}{collation}")]
    statements.append(legacy_record.put_to_use(target))
    if facts and facts.storage:
        statements.append(_alter(target, f"ALTER COLUMN {legacy} SET STORAGE {facts.storage}"))
    return statements + _grants(db, target, facts, legacy)


def hide_name(target: Target) -> list[str]:
    return _rename(target, target.column, target.rehearsal_column)


def restore_name(target: Target) -> list[str]:
    return _rename(target, target.rehearsal_column, target.column)


def _rename(target: Target, old: str, new: str) -> list[str]:
    """If the column has the old name: a step that was cut short renamed only some."""
    rename = _alter(target, f"RENAME COLUMN {ident(old)} TO {ident(new)}")
    code = f"""BEGIN IF EXISTS (SELECT FROM pg_catalog.pg_attribute
        WHERE attrelid = {literal(target.table.sql)}::pg_catalog.regclass
          AND attname = {literal(old)}) THEN
    {rename}; END IF; END"""
    return [do_block(code)]


def move_attributes_to_new(db: Database, state: State, target: Target) -> list[str]:
    facts = legacy_facts(db, state, target)
    statements = _grants(db, target, facts, target.new_sql)
    if facts and facts.not_null:
        statements.append(_alter(target, f"ALTER COLUMN {target.new_sql} SET NOT NULL"))
    if facts and facts.comment:
        statements.append(_comment(target, target.new_sql, literal(facts.comment)))
    return statements


def allow_null_in_legacy(db: Database, state: State, target: Target) -> list[str]:
    facts = legacy_facts(db, state, target)
    drop = _alter(target, f"ALTER COLUMN {target.legacy_sql} DROP NOT NULL")
    return [drop] if facts and facts.not_null else []


def move_attributes_back(db: Database, state: State, target: Target, not_null: bool) -> list[str]:
    facts, statements = legacy_facts(db, state, target), []
    if not_null:
        statements.append(_alter(target, f"ALTER COLUMN {target.legacy_sql} SET NOT NULL"))
        statements.append(_alter(target, f"ALTER COLUMN {target.new_sql} DROP NOT NULL"))
    if facts and facts.comment:
        statements.append(_comment(target, target.legacy_sql, literal(facts.comment)))
        statements.append(_comment(target, target.new_sql, "NULL"))
    return statements


def share_digests(db: Database, targets: Iterable[Target]) -> list[str]:
    """Whoever can dump the user's tables today must be able to dump ours."""
    readers = {
        role
        for table in by_table(targets)
        for role in db.column(
            f"""SELECT (SELECT rolname FROM pg_roles WHERE oid = acl.grantee)
            FROM pg_class c, aclexplode(coalesce(c.relacl, acldefault('r', c.relowner))) acl
            WHERE c.oid IN {TREE} AND acl.privilege_type = 'SELECT'""",
            table.sql,
        )
    }
    grant = "GRANT SELECT ON aegis_migrate.rejects, aegis_migrate.kept TO "
    return [grant + ", ".join(sorted(map(_grantee, readers)))] if readers else []


def _grants(db: Database, target: Target, facts: ColumnFacts | None, column: str) -> list[str]:
    grants = facts.grants if facts else ()
    grantees = {None, *roles.existing(db, filter(None, (each["role"] for each in grants)))}
    return [
        f"GRANT {grant['privilege']} ({column}) ON {target.table.sql} TO {_grantee(grant['role'])}"
        + (" WITH GRANT OPTION" if grant["grantable"] else "")
        for grant in grants
        if grant["role"] in grantees
    ]


def _grantee(role: str | None) -> str:
    return ident(role) if role else "PUBLIC"


def _alter(target: SealedColumn, action: str) -> str:
    return f"ALTER TABLE {target.table.sql} {action}"


def _comment(target: Target, column: str, text: str) -> str:
    return f"COMMENT ON COLUMN {target.table.sql}.{column} IS {text}"
