"""Who can read a column's ciphertext today, and who will be able to read its plaintext."""

from collections.abc import Mapping
from dataclasses import dataclass

from aegis_migrate.database import roles
from aegis_migrate.database.connection import Database
from aegis_migrate.database.quoting import Relation
from aegis_migrate.database.state import State
from aegis_migrate.database.target import Target
from aegis_migrate.keys import rows
from aegis_migrate.playbook.model import Column

_WITH_EXTENSION = (
    "Keys leave SQL and its logs. But a granted role now reads plaintext with no passphrase, and "
    "a superuser reads everything."
)
_BY_APPLICATION = (
    "Keys leave SQL and its logs, and the database host gets none, so no role gains plaintext "
    "through SQL. Whoever holds the root key and can read the table reads everything."
)


@dataclass(frozen=True)
class TableUsers:
    """Superusers are left out: they need no grant."""

    readers: list[str]
    writers: list[str]  # those that can't also read
    read_all: list[str]
    is_public: bool


@dataclass(frozen=True)
class KeyAccess:
    key: str
    columns: list[str]
    granted: list[str]
    members: list[str]  # of the granted roles, directly or not


@dataclass(frozen=True)
class Access:
    statement: str
    keys: list[KeyAccess]
    superusers: list[str]


def table_users(db: Database, table: Relation, column: str) -> TableUsers:
    grants = db.rows(
        """SELECT r.rolname, bool_or(acl.privilege_type = 'SELECT')
        FROM pg_class c JOIN pg_attribute a ON a.attrelid = c.oid AND a.attname = $2,
             aclexplode(coalesce(c.relacl, acldefault('r', c.relowner)) || a.attacl) acl
             LEFT JOIN pg_roles r ON r.oid = acl.grantee
        WHERE c.oid = $1::regclass AND r.rolsuper IS NOT TRUE
          AND acl.privilege_type IN ('SELECT', 'INSERT', 'UPDATE') GROUP BY 1 ORDER BY 1""",
        table.sql,
        column,
    )
    readers = [role for role, reads in grants if role and reads]
    return TableUsers(
        readers=readers,
        writers=[role for role, reads in grants if role and not reads],
        read_all=[role for role in _members(db, ["pg_read_all_data"]) if role not in readers],
        is_public=(None, True) in grants,
    )


def to_plaintext(
    db: Database, state: State, columns: Mapping[Target, Column], by_application: bool
) -> Access:
    if by_application:
        return Access(_BY_APPLICATION, [], [])
    stored = rows.fetch(db)
    keys = []
    for key in dict.fromkeys(target.key for target in columns):
        sharing = {target: column for target, column in columns.items() if target.key == key}
        versions = [row for row in stored if row.name == key and row.retired_at is None]
        listed = {role for column in sharing.values() for role in column.roles or ()}
        granted = {role for row in versions for role in row.roles}
        if not versions and all(column.roles is None for column in sharing.values()):
            granted = {db.value("SELECT current_user")}
        # The next command applies the playbook's edits, and leaves other grants as they are.
        applied = set((state.notes.get("roles") or {}).get(key, ()))
        added = listed - applied if state.phase else listed
        holders = sorted(granted - (applied - listed) | added)
        keys.append(KeyAccess(key, list(map(str, sharing)), holders, _members(db, holders)))
    return Access(_WITH_EXTENSION, keys, roles.to_show(db, "rolsuper"))


def _members(db: Database, groups: list[str]) -> list[str]:
    """Membership without INHERIT counts too, since SET ROLE gives the key."""
    return roles.to_show(
        db,
        """r.rolname <> ALL ($1) AND NOT r.rolsuper AND EXISTS (SELECT FROM pg_roles g
            WHERE g.rolname = ANY ($1) AND pg_has_role(r.oid, g.oid, 'MEMBER'))""",
        groups,
    )
