"""Tries the secrets on a sample, since decryption can fail, or succeed and be wrong."""

import json
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from statistics import median_low

from aegis_migrate.checks.finding import Finding, Remedy, run
from aegis_migrate.ciphers import openpgp, recognition, storage
from aegis_migrate.ciphers.legacy import (
    Cause,
    Failure,
    LegacyForm,
    LegacySecrets,
    in_row_of,
    of_tenant,
)
from aegis_migrate.database import catalog, row_security
from aegis_migrate.database.connection import READ_SETTINGS, Database, Row
from aegis_migrate.database.opener import Opener
from aegis_migrate.database.pgcrypto import Pgcrypto
from aegis_migrate.database.quoting import ROW
from aegis_migrate.schema.target import Target, text_settings

RoundTrips = dict[tuple[LegacyForm, LegacySecrets], bytes | Failure]

SAMPLE_ROWS = 200
_SAMPLE_PAGES = 100
_SAMPLE_BYTES = 8_000_000
_LOOKED_AT_BYTES = 65_536  # a small compressed value can open to a huge one
_MESSAGE_START = 4096  # holds any session-key packet, and ends where hex and base64 stay whole
# A session-key packet's first byte: as it is, escaped, in hex, in base64, or in armor.
_MAY_BE_A_MESSAGE = re.compile(rb"\s*(?:[\xc3\xc1\x8c\x84\x85\\]|[cC8][1345cC]|[wjh]|-)")
_ARMOR_HEADER = re.compile(rb"\s*-----BEGIN PGP MESSAGE-----\r?\n(?:[^\r\n]+\r?\n)*\r?\n")
_USUAL_S2K_COUNT = 253_952  # the most that pgcrypto picks by itself
_NOT_ENCRYPTED_AT_ALL = (
    "Values written with bf or cast5 on a server without OpenSSL's legacy provider were never "
    "really encrypted (CVE-2026-14663): treat backups of them as plaintext."
)


def sample_rows(db: Database, target: Target, *more: str, where: str = "true") -> list[Row]:
    """Stored values from all over the table, each with the further columns asked for."""
    pages = sum(leaf.pages for leaf in catalog.leaves(db, target.table))
    stored = f"octet_length({target.stored()})"
    size = " + ".join([stored, *(f"coalesce(pg_column_size({each}), 0)" for each in more)])
    tenant = [target.tenant_bytes()] if target.legacy.secret_by else []
    carried = f"*, {ROW}.ctid, {ROW}.tableoid" if more or tenant else target.legacy_sql
    found: list[Row] = []
    with db.transaction(undo=False, **READ_SETTINGS, **text_settings([target])):
        row_security.see_all_rows(db, target.table)
        # The second try is for a column that is NULL nearly everywhere.
        for percent in dict.fromkeys((min(100, 100 * _SAMPLE_PAGES / max(1, pages)), 100)):
            found = db.rows(
                f"""SELECT {", ".join([target.stored_bytes(), *more, *tenant])} FROM (
                    SELECT *, sum({size}) OVER (ROWS UNBOUNDED PRECEDING) - ({size}) AS aegis_bytes
                    FROM (SELECT * FROM (
                        SELECT {ROW}.{carried} FROM {target.table.sql} AS {ROW}
                        TABLESAMPLE SYSTEM ({percent})
                        WHERE {stored} <= {4 * _SAMPLE_BYTES} AND {where} LIMIT 20000
                    ) some_rows ORDER BY random() LIMIT {SAMPLE_ROWS}) {ROW}
                ) {ROW} WHERE aegis_bytes < {_SAMPLE_BYTES}""",
                binary=True,
            )
            if len(found) >= 10:
                break
    return [(of_tenant(row[0], row[-1]), *row[1:-1]) for row in found] if tenant else found


def findings(
    db: Database, target: Target, secrets: LegacySecrets, sample: Sequence[bytes], caveat: str
) -> Iterator[Finding]:
    """`caveat` is added to each remedy that edits how the playbook describes the legacy form."""
    form = target.legacy
    if not sample:
        yield Finding.of(
            "empty-sample",
            target,
            f"{target} has no values, so nothing shows that its legacy secret is the right one.",
            "Have the application write one row, then run `aegis-migrate plan` again.",
        )
        return
    plaintexts, causes, clear = _try(db, target, secrets, sample)
    found = "; ".join(f"{count} {cause}" for cause, count in causes.most_common(4))
    # Unencrypted values say nothing about the secret, unless there is nothing else.
    encrypted = len(sample) - len(clear)
    if len(plaintexts) * 2 < encrypted or (not encrypted and any(map(bytes.strip, sample))):
        edit = _likely_edit(form, sample, causes)
        yield Finding.of(
            "unreadable-sample",
            target,
            f"Only {len(plaintexts)} of {len(sample)} sampled values of {target} decrypt"
            f"{f' ({found})' if found else ''}.",
            Remedy(edit, rest=caveat) if edit else _wrong_secret(form),
        )
        return
    if causes:
        yield Finding.of(
            "rejects-expected",
            target,
            f"{causes.total()} of {len(sample)} sampled values of {target} fail ({found}).",
            "They will be listed by `aegis-migrate rejects`. "
            + "Another secret goes in the legacy.secret list. "
            * (not form.is_raw and not form.secret_by)
            + f"Blanks and clear text need legacy.unencrypted. {caveat}".strip(),
        )
    else:
        also = f"; {len(clear)} of them are in the clear, and will be sealed as they are"
        yield Finding.of(
            "sample",
            target,
            f"All {len(sample)} sampled values of {target} open{also * bool(clear)}.",
        )
    if form.unencrypted == "any" and (wrapped := sum(map(_is_a_message, clear))):
        yield Finding.of(
            "other-storage",
            target,
            f"{wrapped} sampled values of {target} look like pgcrypto messages in another storage "
            "than legacy.storage, and could be sealed as if they were plaintext.",
            "Rewrite such rows in the column's usual storage first.",
        )
    yield from _is_plausible(target, plaintexts, caveat)
    yield from _options_fit(target, sample, caveat)
    yield from _fits_column(db, target, secrets, plaintexts, clear)


def _try(
    db: Database, target: Target, secrets: LegacySecrets, sample: Sequence[bytes]
) -> tuple[list[bytes], Counter[str], list[bytes]]:
    """The starts of the plaintexts, the causes of rejects, and the values that are in the clear."""
    form = target.legacy
    strict = Opener(db, replace(form, unencrypted="reject"), secrets, db.encoding)
    plaintexts, causes, clear = [], Counter[str](), []
    for value, result in zip(sample, strict.open(sample), strict=True):
        if isinstance(result, bytes):
            plaintexts.append(in_row_of(value, result[:_LOOKED_AT_BYTES]))
        elif result.cause in (Cause.BLANK, Cause.NOT_CIPHERTEXT):
            clear.append(value)
        else:
            causes[result.cause] += 1
    results = Opener(db, form, secrets, db.encoding).open(clear)
    causes.update(result.cause for result in results if isinstance(result, Failure))
    return plaintexts, causes, clear


def _fits_column(
    db: Database,
    target: Target,
    secrets: LegacySecrets,
    plaintexts: Sequence[bytes],
    clear: Sequence[bytes],
) -> Iterator[Finding]:
    """A value that we write may be longer: with line breaks, in hex, or uncompressed."""
    if target.column_type == "bytea":
        return
    facts = catalog.column(db, target.table, target.legacy_column)
    limit = catalog.length_limit(facts.type) if facts else None
    values = [*plaintexts, *(clear if target.legacy.unencrypted == "any" else ())]
    if not limit or not values:
        return
    written = next(Pgcrypto(db, target.legacy, secrets).encrypt([max(values, key=len)]))
    if isinstance(written, bytes) and len(written) > limit:
        yield Finding.of(
            "column-length",
            target,
            f"Written anew, a sampled value of {target} takes {len(written)} characters, and the "
            f"column holds {limit}. Such a write through the new column would fail, and so "
            "could a rebuild.",
            run(
                "Widening it rewrites nothing, but our triggers pin its type. So before "
                "`add-columns`, or after `rollback --to 0`, and with no view on the column, run:",
                f"ALTER TABLE {catalog.quote_table(db, target.table)} ALTER "
                f"{catalog.quote_ident(db, target.column)} TYPE varchar;",
            ),
        )


def can_write(
    db: Database, target: Target, secrets: LegacySecrets, tried: RoundTrips, caveat: str
) -> Iterator[Finding]:
    """Columns with the same form and secrets share one trial."""
    if (target.legacy, secrets) not in tried:
        pgcrypto = Pgcrypto(db, target.legacy, secrets)
        plaintext = b"sixteen bytes..."
        if secrets.by_tenant:
            plaintext = of_tenant(plaintext, next(iter(secrets.by_tenant)))
        result = next(pgcrypto.encrypt([plaintext]))
        if isinstance(result, bytes):
            result = next(pgcrypto.decrypt([in_row_of(plaintext, result)]))
        tried[target.legacy, secrets] = result
    if isinstance(result := tried[target.legacy, secrets], Failure):
        yield Finding.of(
            "legacy-options",
            target,
            f"pgcrypto can't write and read back a value for {target}: {result.cause}.",
            Remedy(
                "Check legacy.options, and legacy.password if there is a private key.", rest=caveat
            ),
        )


def _with_option(form: LegacyForm, option: str) -> str:
    return f'legacy.options = "{", ".join(filter(None, [form.options, option]))}"'


def _likely_edit(form: LegacyForm, sample: Sequence[bytes], causes: Counter[str]) -> str | None:
    """The change to the legacy form that would open the sample, if the form looks wrong."""
    if any("Cipher cannot be initialized" in cause for cause in causes):
        setting = _with_option(form, "ignore-cipher-failure=1")
        return f"{_NOT_ENCRYPTED_AT_ALL} They open with {setting}."
    if Cause.BAD_TEXT in causes and form.is_text:
        return (
            "They were written in another encoding than this database's. To migrate their bytes "
            f'as they are, set legacy.form = "{form.form}_bytea".'
        )
    if "Not text data" in causes:
        return f'They were written as bytes: set legacy.form = "{form.form}_bytea".'
    if causes[Cause.NO_SECRET] * 2 > causes.total():
        return "Check legacy.secret_by, and the tenants' names in legacy.secret."
    if (found := recognition.pgp_framing(sample)) and found.prefix != form.prefix:
        prefix = f"legacy.prefix = {json.dumps(found.prefix)}" if found.prefix else "no prefix"
        return f'Try {prefix} and legacy.storage = "{found.storage}".'
    typical = max(sample[:20], key=len)[len(form.prefix) :]
    for name in storage.STORAGES:
        header = openpgp.header(storage.decode(name, typical) or b"")
        if header and (form.is_raw or name != form.storage):
            return f'They look like OpenPGP messages: try legacy.storage = "{name}" and a pgp form.'
        if header and header.public != form.is_public:
            return f'Try legacy.form = "{"pgp_pub" if header.public else "pgp_sym"}".'
    if not any(map(form.looks_encrypted, sample)):
        return "Check the column, legacy.form and legacy.storage; `aegis-migrate init` finds them."
    return None


def _wrong_secret(form: LegacyForm) -> str:
    what = "key or IV" if form.is_raw else "private key" if form.is_public else "passphrase"
    return f"The {what} is probably wrong: check legacy.secret."


def _is_text(data: bytes) -> bool:
    text = data.rstrip(b"\0").decode(errors="replace")
    odd = sum(c == "\ufffd" or (c < " " and c not in "\t\r\n") for c in text)
    return odd * 8 <= len(text)  # an older encoding's accents are no sign of garbage


def _is_a_message(data: bytes) -> bool:
    """An encrypted message in any storage, and not a key, a signature or a chance first byte."""
    if not _MAY_BE_A_MESSAGE.match(data):
        return False
    start = data[: 2 * _MESSAGE_START]
    if armor := _ARMOR_HEADER.match(start):
        start = start[armor.end() :].split(b"\n=")[0]
    start = b"".join(start.split())[:_MESSAGE_START]
    return any(
        recognition.message(name, value)
        for name in storage.STORAGES
        for value in (start, data[:_LOOKED_AT_BYTES])
    )


def _is_plausible(target: Target, plaintexts: Sequence[bytes], caveat: str) -> Iterator[Finding]:
    form = target.legacy
    if nested := sum(map(_is_a_message, plaintexts)):
        yield Finding.of(
            "double-encryption",
            target,
            f"{nested} sampled values of {target} decrypt to another pgcrypto message.",
            "Only the outer layer is migrated, so the application reads what it reads today. If "
            "they were encrypted twice by mistake, decrypt them twice and write them again.",
        )
    if form.is_text and not form.converts_crlf and any(b"\r\n" in text for text in plaintexts):
        yield Finding.of(
            "convert-crlf",
            target,
            f"Sampled values of {target} have CRLF line ends, and will keep them.",
            Remedy(
                "If the application passes convert-crlf=1, put that in legacy.options: the stored "
                "values don't record it.",
                rest=caveat,
            ),
        )
    if not form.is_raw or not plaintexts:
        return
    block = form.block_len
    tails = [text[block:] for text in plaintexts if len(text) > block]
    heads_are_text = sum(_is_text(text[:block]) for text in plaintexts) * 2 > len(plaintexts)
    if heads_are_text:
        yield Finding.of(
            "raw-plaintext", target, f"The sampled values of {target} decrypt to text."
        )
    elif tails and sum(map(_is_text, tails)) >= 0.9 * len(tails):
        yield Finding.of(
            "wrong-iv",
            target,
            f"The sampled values of {target} decrypt to text, except for their first block.",
            Remedy(
                "That is what a wrong IV gives: check legacy.form and legacy.iv. If each value "
                'starts with its own IV, they are "raw_iv" and "prefix".',
                rest=caveat,
            ),
        )
    else:
        # Padding is all that tells a wrong key from the right one.
        is_unchecked = "pad:none" in form.options.lower() or "cfb" in form.options.lower()
        yield Finding.of(
            "binary-plaintext" if is_unchecked else "binary-padded",
            target,
            f"The sampled values of {target} decrypt to bytes that are not text.",
            "A raw form can't prove its key or IV: compare a value with the application's.",
        )


def _options_fit(target: Target, sample: Sequence[bytes], caveat: str) -> Iterator[Finding]:
    form = target.legacy
    headers = [openpgp.header(form.message(value) or b"") for value in sample]
    ciphers = Counter(each.cipher for each in headers if each and each.cipher and not form.is_raw)
    if ciphers.keys() & {"bf", "cast5"} or "ignore-cipher-failure" in form.options:
        yield Finding.of(
            "weak-cipher", target, f"{target} has bf or cast5 values.", _NOT_ENCRYPTED_AT_ALL
        )
    count = median_low([each.s2k_count for each in headers if each] or [0])
    if count > 4 * _USUAL_S2K_COUNT and not form.is_raw:
        yield Finding.of(
            "slow-values",
            target,
            f"Opening a typical value of {target} hashes {count:,} bytes (s2k-count), against "
            f"pgcrypto's default of at most {_USUAL_S2K_COUNT:,}.",
            "The back-fill and verify will be slower by as much: give them more workers and hosts.",
        )
    usual = ciphers.most_common(1)[0][0] if ciphers else "aes128"
    if usual != "aes128" and "cipher-algo" not in form.options.lower():
        yield Finding.of(
            "other-cipher",
            target,
            f"Most values of {target} use {usual}, but ours would be written with aes128.",
            Remedy(
                f"Set {_with_option(form, f'cipher-algo={usual}')}, as the application does.",
                rest=caveat,
            ),
        )
