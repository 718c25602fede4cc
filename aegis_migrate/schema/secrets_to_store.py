"""Works out what a column's legacy record should hold, from the playbook and from a sample."""

from collections.abc import Sequence
from dataclasses import replace

from aegis_migrate.ciphers import storage
from aegis_migrate.ciphers.legacy import LegacyForm, LegacySecrets, Row, values_of
from aegis_migrate.database.connection import Database
from aegis_migrate.keys import legacy_secrets


def of(
    db: Database,
    form: LegacyForm,
    sample: Sequence[Row],
    given: LegacySecrets,
    stored: LegacySecrets | None,
    *,
    plaintext: str,
    may_gain_fields: bool,
    lets_anyone_convert: bool,
) -> LegacySecrets:
    """`given` and `plaintext` are the playbook's. An older pg_aegis refuses a field it lacks."""
    if stored:
        secrets = legacy_secrets.merged(form, given, stored)
    else:  # only now, since our own writes would blur the sample
        secrets = replace(given, style=_style(form, values_of(sample)), needs_grant=form.is_raw)
    if not form.is_raw:
        return secrets
    kind = plaintext or secrets.plaintext
    if not kind and (may_gain_fields or not stored):
        kind = legacy_secrets.plaintext_kind(db, form, secrets, sample)
    needs_grant = secrets.needs_grant and not lets_anyone_convert
    return replace(secrets, plaintext=kind, needs_grant=needs_grant)


def _style(form: LegacyForm, sample: Sequence[bytes]) -> storage.Style:
    """The headers and line breaks that all encrypted values of the sample share."""
    if form.storage == "armor":  # also what only the server decodes
        encrypted = [value for value in sample if b"-----BEGIN PGP" in value]
    else:
        encrypted = list(filter(form.looks_encrypted, sample))
    return storage.shared_style(form.storage, [value[len(form.prefix) :] for value in encrypted])
