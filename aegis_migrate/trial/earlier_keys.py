"""Gives the copy a stand-in for each key that production has from before this migration.

Production's data keys never reach the copy, so the sampled values are sealed again.
"""

import re
from collections.abc import Mapping
from dataclasses import replace

from aegis_migrate.ciphers import lookup
from aegis_migrate.ciphers.envelope import FORMATS, SealingKey
from aegis_migrate.database.connection import Database
from aegis_migrate.errors import DecryptionError
from aegis_migrate.keys import editing, rows
from aegis_migrate.keys.rows import KeyRow
from aegis_migrate.migration.session import Session
from aegis_migrate.schema import state_store
from aegis_migrate.schema.target import Target
from aegis_migrate.trial.rows import Sample
from aegis_migrate.trial.scratch import Scratch

# A bytea in a line of COPY that may be a sealed value. The second group is its key's id.
_SEALED = re.compile(rb"(?<=\\x)([01][123]([0-9a-f]{8})[0-9a-f]+)")


def targets(source: Session) -> list[Target]:
    """The columns of production's other migrations, and those that were born sealed."""
    return [
        target
        for part in state_store.load_parts(source.db)
        for target in part.targets
        if part.name != source.state.name or not target.source.has_column
    ]


def install(source: Session, db: Database, place: Scratch, sample: Sample) -> Sample:
    """Only a database with such keys needs production's root key."""
    own = {name for target in source.targets for name in (target.key, target.record)}
    own -= {target.key for target in targets(source)}
    earlier = [row for row in rows.fetch(source.db) if row.name not in own]
    if not earlier:
        return sample
    db.execute(editing.CREATE_TABLE)
    keyring, pairs = source.keyring, {}
    lookup_keys = {row.name: lookup.new_key(row.normaliser) for row in earlier}
    for row in (each for each in earlier if each.retired_at is None):
        payload = keyring.payload(row)
        if row.is_data_key:
            stand_in = SealingKey.generate(row.id, FORMATS[row.format], lookup_keys[row.name])
            pairs[row.id], payload = (keyring.key(row), stand_in), stand_in.payload
        rows.store(db, _for_stand_ins(row, place).wrap(place.root_key, payload))
    resealed = [
        replace(each, lines=[_SEALED.sub(lambda m: _reseal(m, pairs), line) for line in each.lines])
        for each in sample.rows
    ]
    return replace(sample, rows=resealed)


def _for_stand_ins(row: KeyRow, place: Scratch) -> KeyRow:
    roles = {place.stand_ins[role] for role in row.roles if role in place.stand_ins}
    return replace(row, roles=tuple(sorted({place.owner, *roles}))) if row.is_data_key else row


def _reseal(found: re.Match[bytes], pairs: Mapping[int, tuple[SealingKey, SealingKey]]) -> bytes:
    try:
        real, stand_in = pairs[int(found[2], 16)]
        return stand_in.seal(real.open(bytes.fromhex(found[1].decode()))).hex().encode()
    except (KeyError, ValueError, DecryptionError):  # other bytes, or sealed with associated data
        return found[1]
