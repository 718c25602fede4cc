"""What `aegis.keys` holds, for an operator or an auditor. It needs no root key."""

from dataclasses import dataclass, field
from datetime import datetime
from itertools import groupby

from aegis_migrate.ciphers.envelope import FORMATS
from aegis_migrate.database import roles
from aegis_migrate.database.connection import Database
from aegis_migrate.database.quoting import shown
from aegis_migrate.keyadmin import columns
from aegis_migrate.keys import rows
from aegis_migrate.keys.rows import KeyRow
from aegis_migrate.schema import clocks, state_store

ROTATE_AFTER_DAYS = 90


@dataclass(frozen=True)
class Version:
    version: int
    id: int
    cipher: str
    status: str  # newest, active or retired
    roles: tuple[str, ...]
    root_fingerprint: str
    age_days: int
    created_at: datetime | None
    retired_at: datetime | None


@dataclass(frozen=True)
class Key:
    name: str
    rotation_due: bool
    columns: list[str]
    versions: list[Version]
    lookup: str | None


@dataclass
class Inventory:
    keys: list[Key] = field(default_factory=list)
    legacy_records: list[str] = field(default_factory=list)
    root_fingerprints: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)


def take(db: Database) -> Inventory:
    found, now = rows.fetch(db), clocks.now(db)
    uses = [columns.use_of(db, state, state.targets) for state in state_store.load_parts(db)]
    targets = [target for use in uses for target in (*use.targets, *use.missing)]
    existing = roles.existing(db, {role for row in found for role in row.roles})
    inventory = Inventory(
        legacy_records=[row.name for row in found if row.is_legacy_record],
        root_fingerprints=sorted({row.root_fingerprint for row in found}),
        warnings=[str(each) for each in columns.missing(uses)],
    )
    for name, group in groupby((row for row in found if row.is_data_key), lambda row: row.name):
        of_key = list(group)
        versions, lookup = _versions(of_key, now), of_key[-1].lookup
        age = next((each.age_days for each in versions if each.status == "newest"), 0)
        users = [columns.name_of(target) for target in targets if target.key == name]
        inventory.keys.append(Key(name, age >= ROTATE_AFTER_DAYS, users, versions, lookup))
        if age >= ROTATE_AFTER_DAYS:
            inventory.warnings.append(
                f"The newest version of {name} is {age} days old. Run `keys rotate`."
            )
        inventory.warnings += [
            f"{name} is granted to {shown(role)}, which is not a role. A new role of that name "
            "would get the key. Run `keys revoke`."
            for role in sorted({role for each in versions for role in each.roles} - existing)
        ]
    return inventory


def _versions(of_key: list[KeyRow], now: float) -> list[Version]:
    newest = max((row.version for row in of_key if row.retired_at is None), default=None)
    return [
        Version(
            row.version,
            row.id,
            FORMATS[row.format].cipher if row.format in FORMATS else f"format {row.format}",
            "retired" if row.retired_at else "newest" if row.version == newest else "active",
            row.roles,
            row.root_fingerprint,
            max(0, int((now - row.created_at.timestamp()) // 86400)) if row.created_at else 0,
            row.created_at,
            row.retired_at,
        )
        for row in of_key
    ]
