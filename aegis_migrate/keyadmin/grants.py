"""Makes data keys and their versions, and says who may use them."""

import logging
from collections.abc import Sequence

from aegis_migrate.checks import access, exposure, extension_version, finding, legacy_access
from aegis_migrate.ciphers.envelope import CIPHERS, FORMATS
from aegis_migrate.ciphers.lookup import new_key as new_lookup_key
from aegis_migrate.database.connection import Database
from aegis_migrate.database.quoting import shown
from aegis_migrate.database.roles import existing as existing_roles
from aegis_migrate.errors import GateError, UsageError
from aegis_migrate.keys import editing
from aegis_migrate.keys.keyring import Keyring
from aegis_migrate.keys.rows import KeyRow
from aegis_migrate.playbook.model import Playbook
from aegis_migrate.schema import equality, state_store
from aegis_migrate.schema.history import History
from aegis_migrate.schema.names import DEFAULT_CIPHER, folded

log = logging.getLogger(__name__)

_MAX_NAME_BYTES = 255


def create(
    db: Database,
    keyring: Keyring,
    history: History,
    name: str,
    cipher: str | None,
    roles: Sequence[str],
    lookup: str | None = None,
) -> tuple[KeyRow, bool]:
    """The key's newest version, and whether it was made now."""
    _check_name(name)
    extension_version.require(db)
    wanted = [_existing_role(db, role) for role in roles]
    refuse_leaks(db, keyring, history.playbook, name, wanted)
    with editing.editing(db, keyring):
        if not keyring.versions(name):
            owners = wanted or [db.value("SELECT current_user")]
            chosen = CIPHERS[cipher or DEFAULT_CIPHER]
            lookup_key = new_lookup_key(equality.normaliser(lookup))
            row = editing.add_version(db, keyring, name, chosen, owners, lookup_key)
            record_version(history, "keys create", row)
            return row, True
        keyring.verified_versions(name)
        row = keyring.newest_row(name)
    if (lookup or row.lookup) != row.lookup:
        raise GateError(
            f"The key {name} exists already, with {row.lookup or 'no'} lookup.",
            "Give the new key another name. For a playbook's columns, `apply` changes the lookup.",
        )
    in_use = FORMATS[row.format].cipher
    if (cipher or in_use) != in_use or (wanted and set(wanted) != set(row.roles)):
        raise GateError(
            f"The key {name} exists already, for {in_use} and {listed(row.roles)}.",
            "`keys grant` and `keys revoke` change its roles, `keys rotate --cipher` its cipher.",
        )
    return row, False


def rotate(
    db: Database, keyring: Keyring, history: History, name: str, cipher: str | None
) -> KeyRow:
    with editing.editing(db, keyring):
        last = keyring.verified_versions(name)[-1]
        # The last one may be from a `keys rotate --lookup` that did not finish.
        in_use = keyring.key((keyring.active_versions(name) or [last])[-1])
        chosen = CIPHERS[cipher] if cipher else in_use.format
        row = editing.add_version(db, keyring, name, chosen, last.roles, in_use.lookup_key)
        record_version(history, "keys rotate", row)
    return row


def grant(
    db: Database, keyring: Keyring, history: History, name: str, roles: Sequence[str]
) -> tuple[KeyRow, bool]:
    """The key's newest version, and whether anything changed."""
    wanted = {_existing_role(db, role) for role in roles}
    refuse_leaks(db, keyring, history.playbook, name, sorted(wanted))
    with editing.editing(db, keyring):
        versions = keyring.verified_versions(name)
        added = sorted({role for row in versions for role in wanted - set(row.roles)})
        if added:
            editing.change_roles(db, keyring, name, added)
            history.record("keys grant", key=name, roles=added)
    return keyring.versions(name)[-1], bool(added)


def refuse_leaks(
    db: Database, keyring: Keyring, playbook: Playbook, name: str, roles: Sequence[str]
) -> None:
    """A grant by command has the same risks as one by `roles`."""
    held = {role for row in keyring.active_versions(name) for role in row.roles}
    if added := [role for role in roles if role not in held]:
        found = [
            *exposure.too_wide(db, added, "Name the roles that need the key."),
            *legacy_access.of_grant(db, keyring, name, added),
        ]
        finding.enforce(finding.judged(found, playbook), 5)


def revoke(
    db: Database, keyring: Keyring, history: History, name: str, roles: Sequence[str]
) -> tuple[KeyRow, bool]:
    with editing.editing(db, keyring):
        held = {role for row in keyring.verified_versions(name) for role in row.roles}
        # A role that was dropped can still be revoked, but a misspelt name is an error.
        named = {role if role in held else _existing_role(db, role) for role in roles}
        if removed := sorted(named & held):
            editing.change_roles(db, keyring, name, (), removed)
            history.record("keys revoke", key=name, roles=removed)
    listers = access.listed_by(state_store.load_all(db), name)
    for role in sorted(named):
        if role in removed and role in listers:
            log.warning(
                "%s is still in `roles` of %s. Take it out there, or `doctor` reports it.",
                *(shown(role), ", ".join(listers[role])),
            )
    if kept := [why for role in sorted(named) if (why := _other_access(db, role, held - named))]:
        raise GateError(
            f"The key {name} is granted to {listed(sorted(held - named))}.", " ".join(kept)
        )
    return keyring.versions(name)[-1], bool(removed)


def listed(roles: Sequence[str]) -> str:
    return ", ".join(map(shown, roles)) or "no role"


def record_version(history: History, event: str, row: KeyRow, **details: object) -> None:
    cipher = FORMATS[row.format].cipher
    lookup = {"lookup": row.lookup} if row.lookup else {}
    history.record(
        event,
        None,
        key=row.name,
        version=row.version,
        cipher=cipher,
        roles=row.roles,
        **lookup,
        **details,
    )


def _check_name(name: str) -> None:
    is_plain = name.isprintable() and name == name.strip()
    if not (is_plain and 0 < len(name.encode()) <= _MAX_NAME_BYTES) or name.startswith("legacy:"):
        raise UsageError(
            "A key can't have this name.",
            f"Use 1 to {_MAX_NAME_BYTES} bytes of printable text, with no space at either end. "
            "Names that start with legacy: are kept for legacy secrets.",
        )


def _existing_role(db: Database, given: str) -> str:
    """The role with this very name, or else the one that SQL would take it for."""
    for spelling in (given, folded(given)):
        if existing_roles(db, [spelling]):
            return spelling
    if given.lower() == "public":
        raise UsageError("A key is never granted to PUBLIC.", "Name the roles that need it.")
    raise UsageError(f"There is no role {shown(given)}.", "Correct the name, or create the role.")


def _other_access(db: Database, role: str, granted: set[str]) -> str:
    if db.value("SELECT rolsuper FROM pg_roles WHERE rolname::text = $1", role):
        return f"But {shown(role)} can use every key for as long as it is a superuser."
    if groups := db.column(
        """SELECT g.rolname FROM pg_roles r, pg_roles g
        WHERE r.rolname::text = $1 AND g.rolname::text = ANY ($2)
          AND pg_has_role(r.oid, g.oid, 'MEMBER') ORDER BY 1""",
        role,
        list(granted),
    ):
        return (
            f"So {shown(role)} can still use it, as a member of {listed(groups)}. End that "
            "membership, or revoke the key there too."
        )
    return ""
