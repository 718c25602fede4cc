"""Reads a column's legacy secrets, and finds by trial which spelling of each opens the values."""

import binascii
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from aegis_migrate import files
from aegis_migrate.ciphers import openpgp, storage
from aegis_migrate.ciphers.legacy import (
    ByTenant,
    Failure,
    LegacyForm,
    LegacySecrets,
    Row,
    is_plaintext,
    to_utf8,
)
from aegis_migrate.database.connection import Database
from aegis_migrate.database.opener import Opener
from aegis_migrate.database.pgcrypto import Pgcrypto
from aegis_migrate.errors import SecretUnavailable, UsageError
from aegis_migrate.keys import providers, tenant_file
from aegis_migrate.playbook.model import Column, SecretSource


def read(
    db: Database,
    column: Column,
    form: LegacyForm,
    sample: Sequence[Row],
    stored: LegacySecrets | None = None,
) -> LegacySecrets:
    """If the sample opens with two spellings of a secret alike, the stored spelling is kept."""
    if not column.secrets:
        raise SecretUnavailable(
            f"The playbook gives {column.table}.{column.column} no `legacy.secret`.",
            'Add it: legacy.secret = { env = "PII_PASSPHRASE" }. A column that is not encrypted '
            'takes legacy.form = "plain" instead, and one that does not exist yet takes `type`.',
        )
    if form.secret_by:
        return LegacySecrets((), by_tenant=_by_tenant(db, column.secrets[0], form))
    password = b""
    if column.password:
        text = files.text(providers.read(column.password), column.password)
        password = next(iter(_passphrases(db, [text.encode()])), b"")
    known = stored.keys if stored else ()
    unopened = [row for row in sample if row.value.strip()]
    keys: list[bytes] = []
    for source in column.secrets:
        likely, unlikely = _spellings(db, source, form)
        spellings = list(dict.fromkeys([key for key in known if key in likely + unlikely] + likely))
        opened: Counter[bytes] = Counter()
        candidates = dict.fromkeys(spellings + unlikely)
        for key in candidates if len(candidates) > 1 else ():
            failed = _failing(db, form, LegacySecrets((key,), password), unopened)
            opened[key] = len(unopened) - len(failed)
            # A raw form sometimes accepts a wrong key, so each key is tried on every value.
            if not form.is_raw or not failed:
                unopened = failed
        proved = [key for key, count in opened.most_common() if count]
        keys += (proved or spellings)[: 1 if form.is_raw else None]
    return LegacySecrets(tuple(dict.fromkeys(keys)), password)


def merged(form: LegacyForm, given: LegacySecrets, stored: LegacySecrets) -> LegacySecrets:
    """A secret dropped from the playbook may still be the only one that opens some row."""

    def joined(keys: tuple[bytes, ...], earlier: tuple[bytes, ...]) -> tuple[bytes, ...]:
        if keys[:1] == earlier[:1] and set(keys) <= set(earlier):
            return earlier
        return keys if form.is_raw else tuple(dict.fromkeys(keys + earlier))

    by_tenant = dict(stored.by_tenant)
    for tenant, keys in given.by_tenant.items():
        by_tenant[tenant] = joined(keys, by_tenant.get(tenant, ()))
    keys = joined(given.keys, stored.keys)
    return replace(stored, keys=keys, password=given.password, by_tenant=by_tenant)


def plaintext_kind(
    db: Database, form: LegacyForm, secrets: LegacySecrets, sample: Sequence[Row]
) -> str:
    """What most values of a raw form decrypt to, or "" if the sample does not show."""
    opener = Opener(
        db, replace(form, unencrypted="reject"), replace(secrets, plaintext=""), db.encoding
    )
    results = opener.open(sample)
    opened = [each for each in results if isinstance(each, bytes) and each.strip(b"\0")]
    utf8, eight_bit = (sum(is_plaintext(k, each) for each in opened) for k in ("utf8", "8bit"))
    if eight_bit * 2 <= len(opened):
        return "bytes" if opened else ""
    # Where all is ASCII so far, the database's encoding says what an accent will look like.
    has_utf8 = any(not each.isascii() and is_plaintext("utf8", each) for each in opened)
    is_utf8 = (db.encoding == "UTF8" or has_utf8) and (eight_bit - utf8) * 20 <= len(opened)
    return "utf8" if is_utf8 else "8bit"


def _by_tenant(db: Database, source: SecretSource, form: LegacyForm) -> ByTenant:
    found = {}
    for tenant, texts in tenant_file.parse(source, providers.read_exact(source)).items():
        texts = list(dict.fromkeys(texts))
        keys = (
            [_decoded(source, text) for text in texts]
            if source.encoding
            else _passphrases(db, texts)
        )
        if len(keys) < len(texts):
            raise UsageError(
                f"A secret in {source} is not text that this {db.encoding} database can hold.",
                'If the secrets are bytes, write them in hex, and add encoding = "hex".',
            )
        if form.is_raw and len(keys) > 1:
            raise UsageError(
                f"A tenant in {source} has several keys.",
                "Give each one key: a raw form can't tell a wrong key from the right.",
            )
        found[tenant] = tuple(keys)
    return found


def _failing(
    db: Database, form: LegacyForm, secrets: LegacySecrets, rows: Sequence[Row]
) -> list[Row]:
    results = Opener(db, replace(form, unencrypted="reject"), secrets, db.encoding).open(rows)
    return [row for row, result in zip(rows, results, strict=True) if isinstance(result, Failure)]


def _spellings(
    db: Database, source: SecretSource, form: LegacyForm
) -> tuple[list[bytes], list[bytes]]:
    """The likely spellings of the secret, and others that are used only if they open a value.

    A final newline is usually an editor's, but may be part of the secret.
    """
    exact = providers.read_exact(source)
    tidy = providers.tidy(exact)
    if not tidy:
        raise UsageError(f"The legacy secret in {source} is empty.", "Put the secret there.")
    if source.encoding:
        return [_decoded(source, tidy)], []
    if form.is_public:
        return [_private_key(source, exact, tidy)], []
    likely = [tidy, exact]
    unlikely = [tidy.strip(), exact.removesuffix(b"\n"), tidy + b"\n"]
    if form.is_raw:  # text that the application casts to bytea
        unlikely += [*_passphrases(db, [tidy]), storage.decode("text", tidy) or b""]
        return likely, [each for each in unlikely if each]
    if not (likely := _passphrases(db, likely)):
        raise UsageError(
            f"The passphrase in {source} is not text that this {db.encoding} database can hold.",
            "Save it as UTF-8.",
        )
    return likely, _passphrases(db, unlikely)


def _passphrases(db: Database, spellings: list[bytes]) -> list[bytes]:
    """pgcrypto hashes a passphrase as the database encodes it, not as the client sent it."""
    encoded: list[bytes | Failure] = []
    for raw in dict.fromkeys(spellings):
        if db.encoding == "SQL_ASCII" or raw.isascii():
            encoded.append(raw)
        elif to_utf8(raw, "UTF8") is None:
            encoded += [raw] * (db.encoding != "UTF8")  # it is already in the database's encoding
        elif db.encoding == "UTF8":
            encoded.append(raw)
        else:
            encoded += Pgcrypto(db, LegacyForm(), LegacySecrets(())).from_utf8([raw])
    return [each for each in encoded if isinstance(each, bytes) and each and 0 not in each]


def _decoded(source: SecretSource, text: bytes) -> bytes:
    digits = text.strip()
    key = storage.decode(source.encoding, digits)
    if not key:
        raise UsageError(
            f"The legacy secret in {source} is not {source.encoding}.",
            "Correct it, or remove `encoding` if the secret is plain text.",
        )
    return key


def _private_key(source: SecretSource, exact: bytes, tidy: bytes) -> bytes:
    key = exact
    if b"-----BEGIN PGP" in tidy:
        lines = [line.strip() for line in tidy[tidy.index(b"-----BEGIN PGP") :].splitlines()]
        # gpg may leave the checksum line out, which `dearmor` would not accept.
        data = [
            line for line in lines[1:] if b":" not in line and not line.startswith((b"=", b"-"))
        ]
        try:
            key = binascii.a2b_base64(b"".join(data))
        except binascii.Error:
            key = b""
    if not openpgp.public_key(key):
        raise UsageError(
            f"There is no OpenPGP private key in {source}.",
            "For a pgp_pub form, legacy.secret is the output of `gpg --export-secret-keys`.",
        )
    return key
