"""Tries the secrets on a sample, since decryption can fail, or succeed and be wrong."""

from collections import Counter
from collections.abc import Iterator, Sequence

from aegis_migrate.backfill.opener import Opener
from aegis_migrate.backfill.reading import READ_SETTINGS
from aegis_migrate.ciphers import openpgp, storage
from aegis_migrate.ciphers.legacy import LegacyForm, LegacySecrets
from aegis_migrate.database import catalog
from aegis_migrate.database.connection import Database, Row
from aegis_migrate.database.pgcrypto import Pgcrypto
from aegis_migrate.database.target import ROW, Target
from aegis_migrate.preflight.finding import Finding, blocker, note, risk, warning

SAMPLE_ROWS = 200
_SAMPLE_PAGES = 100
_SAMPLE_BYTES = 8_000_000
_NOT_ENCRYPTED_AT_ALL = (
    "Values written with bf or cast5 on a server without OpenSSL's legacy provider were never "
    "really encrypted (CVE-2026-14663): treat backups of them as plaintext."
)


def sample_rows(db: Database, target: Target, *more: str, where: str = "true") -> list[Row]:
    """Stored values from all over the table, each with the further columns asked for."""
    pages = sum(leaf.pages for leaf in catalog.leaves(db, target.table))
    size = f"octet_length({ROW}.{target.legacy_sql})"
    found: list[Row] = []
    with db.transaction(undo=False, **READ_SETTINGS):
        # The second try is for a column that is NULL nearly everywhere.
        for percent in dict.fromkeys((min(100, 100 * _SAMPLE_PAGES / max(1, pages)), 100)):
            found = db.rows(
                f"""SELECT {", ".join([target.stored_bytes(), *more])} FROM (
                    SELECT *, sum({size}) OVER (ROWS UNBOUNDED PRECEDING) - {size} AS aegis_bytes
                    FROM (SELECT * FROM (
                        SELECT {ROW}.* FROM {target.table.sql} AS {ROW}
                        TABLESAMPLE SYSTEM ({percent})
                        WHERE {size} <= {4 * _SAMPLE_BYTES} AND {where} LIMIT 20000
                    ) some_rows ORDER BY random() LIMIT {SAMPLE_ROWS}) {ROW}
                ) {ROW} WHERE aegis_bytes < {_SAMPLE_BYTES}""",
                binary=True,
            )
            if len(found) >= 10:
                break
    return found


def findings(
    db: Database, target: Target, secrets: LegacySecrets, sample: Sequence[bytes]
) -> Iterator[Finding]:
    form = target.legacy
    yield from _can_write(db, target, secrets)
    if not sample:
        yield warning(
            "empty-sample",
            f"{target} has no values, so nothing shows that its legacy secret is the right one.",
            "Have the application write one row, then run `aegis-migrate plan` again.",
        )
        return
    results = list(Opener(db, form, secrets, db.encoding).open(sample))
    pairs = list(zip(sample, results, strict=True))
    encrypted = [result for value, result in pairs if form.looks_encrypted(value)]
    plaintexts = [result for result in encrypted if isinstance(result, bytes)]
    causes = Counter(result for result in results if isinstance(result, str))
    found = "; ".join(f"{count} {cause}" for cause, count in causes.most_common(4))
    # Blanks and strays say nothing about the secret, unless there is nothing else.
    if len(plaintexts) * 2 < len(encrypted) or (not encrypted and any(map(bytes.strip, sample))):
        yield risk(
            "unreadable-sample",
            f"Only {len(plaintexts)} of {len(sample)} sampled values of {target} decrypt"
            f"{f' ({found})' if found else ''}.",
            _likely_remedy(target, sample, causes),
        )
        return
    if causes:
        yield warning(
            "rejects-expected",
            f"{causes.total()} of {len(sample)} sampled values of {target} fail ({found}).",
            "They will be listed by `aegis-migrate rejects`. Another passphrase goes in the "
            "legacy.secret list; blanks and clear text need legacy.unencrypted.",
        )
    else:
        clear = len(sample) - len(encrypted)
        also = (
            f"; {clear} of them are in the clear, and will be sealed as they are" if clear else ""
        )
        yield note("sample", f"All {len(sample)} sampled values of {target} open{also}.")
    yield from _is_plausible(target, plaintexts)
    yield from _options_fit(target, sample)


def _can_write(db: Database, target: Target, secrets: LegacySecrets) -> Iterator[Finding]:
    pgcrypto = Pgcrypto(db, target.legacy, secrets)
    result = next(pgcrypto.encrypt([b"sixteen bytes..."]))
    if isinstance(result, bytes):
        result = next(pgcrypto.decrypt([result]))
    if isinstance(result, str):
        yield blocker(
            "legacy-options",
            f"pgcrypto can't write and read back a value for {target}: {result}.",
            "Check legacy.options, and legacy.password if there is a private key.",
        )


def _likely_remedy(target: Target, sample: Sequence[bytes], causes: Counter[str]) -> str:
    form = target.legacy
    if any("Cipher cannot be initialized" in cause for cause in causes):
        return f'{_NOT_ENCRYPTED_AT_ALL} They open with legacy.options = "ignore-cipher-failure=1".'
    if "Not text data" in causes:
        return f'They were written as bytes: set legacy.form = "{form.form}_bytea".'
    for name in storage.STORAGES:
        header = openpgp.header(storage.decode(name, sample[0]) or b"")
        if header and not any(map(form.looks_encrypted, sample)):
            return f'They look like OpenPGP messages: try legacy.storage = "{name}" and a pgp form.'
        if header and header.public != form.is_public:
            return f'Try legacy.form = "{"pgp_pub" if header.public else "pgp_sym"}".'
    if not any(map(form.looks_encrypted, sample)):
        return "Check the column, legacy.form and legacy.storage; `aegis-migrate init` finds them."
    what = "key or IV" if form.is_raw else "private key" if form.is_public else "passphrase"
    return f"The {what} is probably wrong: check legacy.secret."


def _is_text(data: bytes) -> bool:
    text = data.rstrip(b"\0").decode(errors="replace")
    odd = sum(c == "\ufffd" or (c < " " and c not in "\t\r\n") for c in text)
    return odd * 8 <= len(text)  # an older encoding's accents are no sign of garbage


def _is_plausible(target: Target, plaintexts: Sequence[bytes]) -> Iterator[Finding]:
    form = target.legacy
    nested = sum(
        any(LegacyForm(storage=name).looks_encrypted(text[:4096]) for name in storage.STORAGES)
        for text in plaintexts
    )
    if nested:
        yield warning(
            "double-encryption",
            f"{nested} sampled values of {target} decrypt to another pgcrypto message.",
            "Only the outer layer is migrated. Decrypt such rows twice and rewrite them first.",
        )
    if form.is_text and not form.converts_crlf and any(b"\r\n" in text for text in plaintexts):
        yield warning(
            "convert-crlf",
            f"Sampled values of {target} have CRLF line ends, and will keep them.",
            "If the application passes convert-crlf=1, put that in legacy.options: the stored "
            "values don't record it.",
        )
    if not form.is_raw or not plaintexts:
        return
    block = 16 if form.options.lower().startswith(("aes", "rijndael")) else 8
    tails = [text[block:] for text in plaintexts if len(text) > block]
    heads_are_text = sum(_is_text(text[:block]) for text in plaintexts) * 2 > len(plaintexts)
    if heads_are_text:
        yield note("raw-plaintext", f"The sampled values of {target} decrypt to text.")
    elif tails and sum(map(_is_text, tails)) >= 0.9 * len(tails):
        yield risk(
            "wrong-iv",
            f"The sampled values of {target} decrypt to text, except for their first block.",
            "That is what a wrong IV gives: check legacy.form and legacy.iv.",
        )
    else:
        # Padding is all that tells a wrong key from the right one.
        is_unchecked = "pad:none" in form.options.lower() or "cfb" in form.options.lower()
        yield (risk if is_unchecked else warning)(
            "binary-plaintext",
            f"The sampled values of {target} decrypt to bytes that are not text.",
            "A raw form can't prove its key or IV: compare a value with the application's.",
        )


def _options_fit(target: Target, sample: Sequence[bytes]) -> Iterator[Finding]:
    form = target.legacy
    headers = [openpgp.header(storage.decode(form.storage, value) or b"") for value in sample]
    ciphers = Counter(each.cipher for each in headers if each and each.cipher and not form.is_raw)
    if ciphers.keys() & {"bf", "cast5"} or "ignore-cipher-failure" in form.options:
        yield warning("weak-cipher", f"{target} has bf or cast5 values.", _NOT_ENCRYPTED_AT_ALL)
    usual = ciphers.most_common(1)[0][0] if ciphers else "aes128"
    if usual != "aes128" and "cipher-algo" not in form.options.lower():
        yield warning(
            "legacy-options",
            f"Most values of {target} use {usual}, but ours would be written with aes128.",
            f'Set legacy.options = "cipher-algo={usual}", as the application does.',
        )
