"""Who can read a column's ciphertext today, and who will be able to read its plaintext."""

import shlex
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cache

from aegis_migrate.checks.finding import Finding
from aegis_migrate.database import roles
from aegis_migrate.database.connection import Database
from aegis_migrate.database.quoting import Relation, shown
from aegis_migrate.keys import rows
from aegis_migrate.playbook.model import Column
from aegis_migrate.schema import facts, state_store
from aegis_migrate.schema.state import State
from aegis_migrate.schema.target import Target

_WITH_EXTENSION = (
    "Keys leave SQL and its logs. But a granted role now reads plaintext with no passphrase, and "
    "a superuser reads everything."
)


@dataclass(frozen=True)
class TableUsers:
    """Superusers are left out: they need no grant."""

    readers: list[str]
    writers: list[str]  # those that can't also read
    read_all: list[str]  # other members of pg_read_all_data
    is_public: bool  # PUBLIC may read the column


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


NONE_THROUGH_SQL = Access(
    "Keys leave SQL and its logs, and the database host gets none, so no role gains plaintext "
    "through SQL. Whoever holds the root key and can read the table reads everything.",
    [],
    [],
)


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


def readers_among(db: Database, table: Relation, column: str, names: Collection[str]) -> list[str]:
    """Those of these roles, named as in SQL, that may read the column and are no superusers."""
    return roles.to_show(
        db,
        """r.oid::regrole::text = ANY ($1) AND NOT r.rolsuper
        AND has_column_privilege(r.oid, $2::regclass, $3::text, 'SELECT')""",
        *(list(names), table.sql, column),
    )


def to_plaintext(db: Database, state: State, columns: Mapping[Target, Column]) -> Access:
    stored = rows.fetch(db)
    others = [each for each in state_store.load_all(db) if each.name != state.name]
    current_user = db.value("SELECT current_user")
    members = cache(lambda holders: _members(db, list(holders)))
    by_key: dict[str, dict[Target, Column]] = {}
    for target, column in columns.items():
        by_key.setdefault(target.key, {})[target] = column
    keys = []
    for key, sharing in by_key.items():
        versions = [row for row in stored if row.name == key and row.retired_at is None]
        listed = {role for column in sharing.values() for role in column.roles or ()}
        granted = {role for row in versions for role in row.roles}
        if not versions and all(column.roles is None for column in sharing.values()):
            granted = {current_user}
        # The next command applies the playbook's edits, and leaves other grants as they are.
        applied = applied_roles(state, key)
        added = listed - applied if state.has_begun else listed
        removed = applied - listed - set(listed_by(others, key))
        holders = sorted(granted - removed | added)
        keys.append(KeyAccess(key, list(map(str, sharing)), holders, members(tuple(holders))))
    return Access(_WITH_EXTENSION, keys, roles.to_show(db, "rolsuper"))


def applied_roles(state: State, key: str) -> set[str]:
    """The roles that a migration's playbook listed for a key when it was last applied."""
    migrated = state.fact(facts.LISTED_ROLES).get(key, ()) if state.has_begun else ()
    return {*migrated, *state.fact(facts.BORN_ROLES).get(key, ())}


def listed_by(states: Iterable[State], key: str) -> dict[str, list[str]]:
    """Each role that a begun or finished migration lists for a key, with those migrations."""
    found: dict[str, list[str]] = {}
    for state in states:
        for role in applied_roles(state, key):
            found.setdefault(role, []).append(state.name)
    return found


def missing_grants(
    db: Database, state: State, columns: Mapping[Target, Column]
) -> Iterator[Finding]:
    """The roles that this playbook lists, and that can't use the key."""
    stored = rows.fetch(db)
    for target, column in columns.items():
        for role in _without_grant(db, stored, target.key, column.roles or ()):
            is_applied = role in applied_roles(state, target.key)
            name = "missing-grant" if is_applied else "pending-grant"
            yield _missing_grant(name, "The playbook", target.key, role)


def missing_grants_of_others(db: Database, apart_from: str | None) -> Iterator[Finding]:
    """The same for the other migrations, by what their playbooks last listed."""
    stored = rows.fetch(db)
    for state in state_store.load_parts(db):
        if state.name != apart_from and state.mode.uses_extension:
            for key in dict.fromkeys(target.key for target in state.targets):
                for role in _without_grant(db, stored, key, applied_roles(state, key)):
                    yield _missing_grant("missing-grant", f"The migration {state.name}", key, role)


def _without_grant(
    db: Database, stored: list[rows.KeyRow], key: str, listed: Collection[str]
) -> list[str]:
    """The listed roles that lack a grant on some active version of the key."""
    lacking: set[str] = set()
    for row in stored:
        if row.name == key and row.retired_at is None and set(listed) - set(row.roles):
            lacking.update(
                db.column(
                    """SELECT r.rolname FROM pg_roles r
                    WHERE r.rolname::text = ANY ($1) AND NOT r.rolsuper AND NOT EXISTS (
                        SELECT FROM pg_roles g WHERE g.rolname::text = ANY ($2)
                        AND pg_has_role(r.oid, g.oid, 'USAGE'))""",
                    list(listed),
                    list(row.roles),
                )
            )
    return sorted(lacking)


def _missing_grant(name: str, who: str, key: str, role: str) -> Finding:
    return Finding.of(
        name,
        role,
        f"{who} lists {shown(role)} for the key {key}, but that role lacks the grant.",
        f"Run `aegis-migrate keys grant {shlex.join([key, role])}`. If it must not have the key, "
        "take it out of `roles`; the migration's next step or `apply` records that.",
    )


def _members(db: Database, groups: list[str]) -> list[str]:
    """Membership without INHERIT counts too, since SET ROLE gives the key."""
    return roles.to_show(
        db,
        """r.rolname <> ALL ($1) AND NOT r.rolsuper AND EXISTS (SELECT FROM pg_roles g
            WHERE g.rolname = ANY ($1) AND pg_has_role(r.oid, g.oid, 'MEMBER'))""",
        groups,
    )
