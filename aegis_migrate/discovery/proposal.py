"""Turns a sampled column into a playbook's section, trying the secrets at hand on it."""

import zlib
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

from aegis_migrate.ciphers import _native, recognition, storage
from aegis_migrate.ciphers.legacy import MAX_VALUE_BYTES, Failure, LegacyForm, LegacySecrets
from aegis_migrate.database.connection import Database
from aegis_migrate.database.opener import Opener
from aegis_migrate.database.quoting import shown
from aegis_migrate.discovery.search import Sampled
from aegis_migrate.errors import SecretUnavailable, UsageError
from aegis_migrate.keys import legacy_secrets
from aegis_migrate.playbook.model import Column, SecretSource
from aegis_migrate.playbook.write import Section
from aegis_migrate.schema import names

_ZIP, _ZLIB = 1, 2
_RAW_CIPHERS = ("aes", "aes-ecb", "bf")
_RAW_TRIAL_VALUES = 40
_NEEDS_IV, _BINARY, _TEXT = 1, 2, 3  # how well a raw key fits; 0 is not at all


@dataclass(frozen=True)
class _Trial:
    source: SecretSource
    secrets: LegacySecrets
    opened: dict[bytes, bytes]  # stored value to plaintext
    causes: set[str]


def propose(db: Database, found: Sampled, sources: Sequence[SecretSource]) -> Section | None:
    """None if the column holds nothing that pgcrypto could have written."""
    if name := recognition.pgp_storage(found.values):
        return _pgp(db, found, name, sources)
    if raw := recognition.raw_storage(found.values):
        return _raw(db, found, *raw, sources)
    return None


def _section(found: Sampled, form: LegacyForm) -> Section:
    return Section(str(found.table), shown(found.column), form, names.storage(found.is_bytea))


def _try(db: Database, form: LegacyForm, source: SecretSource, values: list[bytes]) -> _Trial:
    try:
        given = legacy_secrets.read(db, Column("", "", (source,), form), form, values)
    except SecretUnavailable:
        raise
    except UsageError:  # the wrong kind of secret for this form, such as a passphrase for a key
        return _Trial(source, LegacySecrets(()), {}, set())
    results = dict(zip(values, Opener(db, form, given, db.encoding).open(values), strict=True))
    opened = {value: result for value, result in results.items() if isinstance(result, bytes)}
    return _Trial(
        source, given, opened, {r.cause for r in results.values() if isinstance(r, Failure)}
    )


def _pgp(db: Database, found: Sampled, name: str, sources: Sequence[SecretSource]) -> Section:
    parsed = {value: each for value in found.values if (each := recognition.message(name, value))}
    is_public = sum(each.header.public for each in parsed.values()) * 2 > len(parsed)
    values = [value for value, each in parsed.items() if each.header.public == is_public]
    options = recognition.pgp_options([parsed[value] for value in values])
    form = LegacyForm("pgp_pub" if is_public else "pgp_sym", name)
    section = _section(found, form)
    times = Counter(found.values)
    total = sum(times[value] for value in values)
    section.evidence = f"{total} of {times.total()} sampled values are such messages"

    as_bytes = replace(form, form=f"{form.form}_bytea")
    trials = [_try(db, as_bytes, source, values) for source in sources]
    fitting = sorted((each for each in trials if each.opened), key=lambda each: -len(each.opened))
    opened = sum(times[value] for value in values if any(value in t.opened for t in fitting))
    section.secrets = [each.source for each in fitting]
    if fitting:
        section.evidence += f", and {opened} of them decrypt"
        options += _options_of_decrypted(db, section, fitting)
    elif locked := [t.source for t in trials if any("Need password" in c for c in t.causes)]:
        section.secrets, section.needs_password = locked[:1], True
    else:
        section.notes.append(
            "With no secret that opens them, compression and text or bytea could not be seen."
        )
    if fitting and opened < total:
        section.notes.append(
            f"{total - opened} did not decrypt. If there is another secret, make "
            "legacy.secret a list."
        )
    if is_public:
        section.notes.append("These don't show their cipher: copy the application's options.")
    elif len({parsed[value].style for value in values}) > 1:
        section.notes.append("Their options vary. All are read; legacy.options is for writing.")
    section.form = replace(section.form, options=", ".join(options))

    others = [value for value in found.values if value not in parsed]
    _note_unencrypted(section, others)
    if not fitting and total < sum(bool(value.strip()) for value in others):
        section.doubt = "most of its values are not encrypted"
    return section


def _options_of_decrypted(db: Database, section: Section, trials: Sequence[_Trial]) -> list[str]:
    """Settles text or bytea, and returns the options that only show once decrypted."""
    form = section.form
    binary, insides = 0, Counter[tuple[int, bool]]()
    for trial in trials:
        values = list(trial.opened)
        as_text = Opener(db, form, trial.secrets, db.encoding).open(values)
        binary += sum(isinstance(result, Failure) for result in as_text)
        if not form.is_public:
            messages = [storage.decode(form.storage, value) or b"" for value in values]
            kinds, contents = _native.pgp_open(messages, trial.secrets.keys[0])
            insides.update(_inside(*each) for each in zip(kinds, contents, strict=True) if each[0])
    if binary:
        section.form = replace(form, form=f"{form.form}_bytea")
    if 0 < binary < sum(len(trial.opened) for trial in trials):
        section.notes.append(f"Only {binary} are not text. The _bytea form opens both kinds.")
    if not insides:
        if not form.is_public:
            section.notes.append("Compression could not be seen: copy the application's options.")
        return []
    compression, is_unicode = insides.most_common(1)[0][0]
    return [f"compress-algo={compression}"] * bool(compression) + ["unicode-mode=1"] * is_unicode


def _inside(kind: int, content: bytes) -> tuple[int, bool]:
    compression = kind if kind in (_ZIP, _ZLIB) else 0
    if compression:
        with suppress(zlib.error):
            inflater = zlib.decompressobj(-15 if kind == _ZIP else 15)
            kind, _ = _native.pgp_literal(inflater.decompress(content, MAX_VALUE_BYTES))
    return compression, kind == ord("u")


def _note_unencrypted(section: Section, others: Sequence[bytes]) -> None:
    strays = [value for value in others if value.strip()]
    if blanks := len(others) - len(strays):
        section.form = replace(section.form, unencrypted="blank")
        section.notes.append(f"{blanks} sampled values are blank, and will be sealed as they are.")
    if not strays:
        return
    # With a raw form, only its length tells an unencrypted value from ciphertext.
    if not section.form.is_raw and all(map(recognition.is_clear_text, strays)):
        section.form = replace(section.form, unencrypted="any")
        section.notes.append(
            f"{len(strays)} sampled values are in the clear, and will be sealed as they are."
        )
    else:
        section.notes.append(
            f"{len(strays)} sampled values are in some other form, and will be listed as rejects."
        )


def _raw(
    db: Database, found: Sampled, name: str, values: list[bytes], sources: Sequence[SecretSource]
) -> Section:
    sizes = {value: len(storage.decode(name, value) or b"") for value in values}
    is_aes = sum(size % 16 == 0 for size in sizes.values()) >= 0.9 * len(sizes)
    ciphers = [each for each in _RAW_CIPHERS if is_aes or not each.startswith("aes")]
    section = _section(found, LegacyForm("raw", name, ciphers[0]))
    lengths = set(sizes.values())
    section.evidence = "its values are whole blocks of random bytes"
    if len(lengths) == 1:
        section.evidence += f" (always {min(lengths)}, as with hashes and tokens)"
    _note_unencrypted(section, [value for value in found.values if value not in sizes])

    tried = values[:_RAW_TRIAL_VALUES]
    verdicts = []
    for source in sources:
        for encoding in ("", "hex", "base64"):
            for cipher in ciphers:
                form = replace(section.form, options=cipher)
                trial = _try(db, form, replace(source, encoding=encoding), tried)
                if verdict := _raw_verdict(trial, [sizes[value] for value in tried], form):
                    verdicts.append((verdict, len(trial.opened), form, trial.source))
    if not verdicts:
        section.doubt = "no secret given opens it" if sources else "only its key could confirm it"
        return section
    verdict, _, section.form, source = max(verdicts, key=lambda each: each[:2])
    section.secrets = [source]
    section.evidence = "the key fits the sampled values"
    if verdict == _NEEDS_IV:
        section.form = replace(section.form, form="raw_iv")
        section.notes.append("Their first blocks come out wrong, so they were written with an IV.")
    elif verdict == _BINARY:
        section.notes.append("They are not text, so a wrong IV would not show: compare one.")
    return section


def _raw_verdict(trial: _Trial, sizes: Sequence[int], form: LegacyForm) -> int:
    """A wrong key passes the padding check 4 times in 1,000, and a wrong IV nearly always."""
    block = 16 if form.options.startswith("aes") else 8
    texts = list(trial.opened.values())
    if sum(map(recognition.is_readable, texts)) >= 0.9 * len(sizes):
        return _TEXT
    tails = [text[block:] for text in texts if len(text) > block]
    longer = sum(size > block for size in sizes)
    tails_are_text = tails and sum(map(recognition.is_readable, tails)) >= 0.9 * len(tails)
    if tails_are_text and len(texts) >= max(2, 0.9 * longer) and "ecb" not in form.options:
        return _NEEDS_IV
    return _BINARY if len(texts) >= max(3, 0.9 * len(sizes)) else 0
