"""Tries the secrets on a sample, since decryption can fail, or succeed and be wrong."""

import json
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from statistics import median_low
from typing import Any

from aegis_migrate.checks import evidence
from aegis_migrate.checks.finding import Finding, Remedy, run
from aegis_migrate.checks.usersql.usage import Call
from aegis_migrate.ciphers import openpgp, recognition, storage
from aegis_migrate.ciphers.legacy import (
    Cause,
    Failure,
    LegacyForm,
    LegacySecrets,
    Row,
    values_of,
)
from aegis_migrate.database import catalog, row_security
from aegis_migrate.database.connection import READ_SETTINGS, Database
from aegis_migrate.database.opener import Opener
from aegis_migrate.database.pgcrypto import Pgcrypto
from aegis_migrate.database.quoting import ROW
from aegis_migrate.schema.target import Target, text_settings
from aegis_migrate.wording import counted

RoundTrips = dict[tuple[LegacyForm, LegacySecrets], bytes | Failure]

SAMPLE_ROWS = 200
_SAMPLE_PAGES = 100
_SAMPLE_BYTES = 8_000_000
_LOOKED_AT_BYTES = 65_536  # a small compressed value can open to a huge one
_USUAL_S2K_COUNT = 253_952  # the most that pgcrypto picks by itself
_NOT_ENCRYPTED_AT_ALL = (
    "Values written with bf or cast5 on a server without OpenSSL's legacy provider were never "
    "really encrypted (CVE-2026-14663): treat backups of them as plaintext."
)


def sample_rows(
    db: Database, target: Target, *more: str, where: str = "true"
) -> list[tuple[Any, ...]]:
    """Stored values from all over the table, each as a `Row` with the further columns."""
    pages = sum(leaf.pages for leaf in catalog.leaves(db, target.table))
    stored = f"octet_length({target.stored()})"
    size = " + ".join([stored, *(f"coalesce(pg_column_size({each}), 0)" for each in more)])
    carried = (
        f"*, {ROW}.ctid, {ROW}.tableoid"
        if more or target.source.other_columns
        else target.legacy_sql
    )
    selected = ", ".join([target.stored_bytes(), target.source.tenant_bytes(), *more])
    found: list[Any] = []
    with db.transaction(undo=False, **READ_SETTINGS, **text_settings([target])):
        row_security.see_all_rows(db, target.table)
        # The second try is for a column that is NULL nearly everywhere.
        for percent in dict.fromkeys((min(100, 100 * _SAMPLE_PAGES / max(1, pages)), 100)):
            found = db.rows(
                f"""SELECT {selected} FROM (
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
    return [(Row(*each[:2]), *each[2:]) for each in found]


def empty_sample(target: Target) -> Finding:
    return Finding.of(
        "empty-sample",
        target,
        f"{target} has no values, so nothing shows that its legacy secret and form are the "
        "application's. With wrong ones, it could not read what we write there.",
        "Have the application write one row, then run `aegis-migrate plan` again.",
    )


def findings(
    db: Database,
    target: Target,
    secrets: LegacySecrets,
    sample: Sequence[Row],
    caveat: str,
    calls: Collection[Call],
) -> Iterator[Finding]:
    """`caveat` is added to each remedy that edits how the playbook describes the legacy form."""
    form = target.legacy
    opened, causes, in_the_clear = _try(db, target, secrets, sample)
    stored, plaintexts, clear = map(values_of, (sample, opened, in_the_clear))
    found = "; ".join(f"{count} {cause}" for cause, count in causes.most_common(4))
    # Unencrypted values say nothing about the secret, unless there is nothing else.
    encrypted = len(sample) - len(clear)
    if len(plaintexts) * 2 < encrypted or not encrypted:
        edit = _likely_edit(form, stored, causes)
        yield Finding.of(
            "unreadable-sample",
            target,
            f"Only {len(plaintexts)} of {counted(len(sample), 'sampled value')} of {target} decrypt"
            f"{f' ({found})' if found else ''}.",
            Remedy(edit, rest=caveat) if edit else _wrong_secret(form),
        )
        return
    if causes:
        yield Finding.of(
            "rejects-expected",
            target,
            f"{causes.total()} of {len(sample)} sampled values of {target} fail ({found}).",
            Remedy(" ".join(_for_rejects(form, causes)), rest=caveat * _are_clear(causes)),
        )
    else:
        also = f"; {len(clear)} of them are in the clear, and will be sealed as they are"
        yield Finding.of(
            "sample",
            target,
            f"Every sampled value of {target} opens ({len(sample)} tried){also * bool(clear)}.",
        )
    if form.unencrypted == "any" and (wrapped := sum(map(recognition.begins_with_message, clear))):
        yield Finding.of(
            "other-storage",
            target,
            f"In {counted(wrapped, 'sampled row')}, {target} looks like a pgcrypto message in "
            "another storage than legacy.storage. Such values could be sealed as plaintext.",
            "Rewrite such rows in the column's usual storage first.",
        )
    if nested := sum(map(recognition.begins_with_message, plaintexts)):
        yield Finding.of(
            "double-encryption",
            target,
            f"In {counted(nested, 'sampled row')}, {target} decrypts to another pgcrypto message.",
            "Only the outer layer is migrated, so the application reads what it reads today. If "
            "they were encrypted twice by mistake, decrypt them twice and write them again.",
        )
    yield from evidence.other_keys(target, secrets, causes)
    yield from evidence.findings(target, plaintexts, calls, caveat)
    yield from _options_fit(target, stored, caveat)
    yield from _fits_column(db, target, secrets, opened, in_the_clear)


def _are_clear(causes: Counter[str]) -> bool:
    return Cause.BLANK in causes or Cause.NOT_CIPHERTEXT in causes


def _for_rejects(form: LegacyForm, causes: Counter[str]) -> Iterator[str]:
    yield "They will be listed by `aegis-migrate rejects`."
    if form.secret_by:
        yield "Check their tenants' secrets."
    elif not form.is_raw:
        yield "Another secret goes in the legacy.secret list."
    if Cause.NOT_TEXT in causes:
        yield 'If the column holds binary values too, set legacy.plaintext = "bytes".'
    if _are_clear(causes):
        yield "Blanks and clear text need legacy.unencrypted."


def _try(
    db: Database, target: Target, secrets: LegacySecrets, sample: Sequence[Row]
) -> tuple[list[Row], Counter[str], list[Row]]:
    """The starts of the plaintexts, the causes of rejects, and the values that are in the clear."""
    form = target.legacy
    strict = Opener(db, replace(form, unencrypted="reject"), secrets, db.encoding)
    plaintexts, causes, clear = [], Counter[str](), []
    for row, result in zip(sample, strict.open(sample), strict=True):
        if isinstance(result, bytes):
            plaintexts.append(row.holding(result[:_LOOKED_AT_BYTES]))
        elif result.cause in (Cause.BLANK, Cause.NOT_CIPHERTEXT):
            clear.append(row)
        else:
            causes[result.cause] += 1
    results = Opener(db, form, secrets, db.encoding).open(clear)
    causes.update(result.cause for result in results if isinstance(result, Failure))
    return plaintexts, causes, clear


def _fits_column(
    db: Database,
    target: Target,
    secrets: LegacySecrets,
    plaintexts: Sequence[Row],
    clear: Sequence[Row],
) -> Iterator[Finding]:
    """A value that we write may be longer: with line breaks, in hex, or uncompressed."""
    if target.column_type == "bytea":
        return
    facts = catalog.column(db, target.table, target.legacy_column)
    limit = catalog.length_limit(facts.type) if facts else None
    values = [*plaintexts, *(clear if target.legacy.unencrypted == "any" else ())]
    if not limit or not values:
        return
    longest = max(values, key=lambda row: len(row.value))
    written = next(Pgcrypto(db, target.legacy, secrets).encrypt([longest]))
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
        plaintext = Row(b"sixteen bytes...", next(iter(secrets.by_tenant), None))
        result = next(pgcrypto.encrypt([plaintext]))
        if isinstance(result, bytes):
            result = next(pgcrypto.decrypt([plaintext.holding(result)]))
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


def _likely_edit(form: LegacyForm, sample: Sequence[bytes], causes: Counter[str]) -> str | None:
    """The change to the legacy form that would open the sample, if the form looks wrong."""
    if any("Cipher cannot be initialized" in cause for cause in causes):
        setting = evidence.with_option(form, "ignore-cipher-failure=1")
        return f"{_NOT_ENCRYPTED_AT_ALL} They open with {setting}."
    if Cause.BAD_TEXT in causes and form.is_text:
        return (
            "They were written in another encoding than this database's. To migrate their bytes "
            f'as they are, set legacy.form = "{form.form}_bytea".'
        )
    if causes[Cause.NOT_TEXT] * 2 > causes.total():
        return 'If the key is right, and they are binary, set legacy.plaintext = "bytes".'
    if "Not text data" in causes:
        return f'They were written as bytes: set legacy.form = "{form.form}_bytea".'
    if causes[Cause.NO_SECRET] * 2 > causes.total():
        return "Check legacy.secret_by, and the tenants' names in legacy.secret."
    if (found := recognition.pgp_framing(sample)) and found.prefix != form.prefix:
        prefix = f"legacy.prefix = {json.dumps(found.prefix)}" if found.prefix else "no prefix"
        return f'Try {prefix} and legacy.storage = "{found.storage}".'
    typical = max(sample[:20], key=len)[len(form.prefix) :]
    for name, data in storage.readings(typical):
        header = openpgp.header(data)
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
                f"Set {evidence.with_option(form, f'cipher-algo={usual}')}.",
                rest=caveat,
            ),
        )
