"""Turns a sampled column into a playbook's section, trying the secrets at hand on it."""

import zlib
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import product

from aegis_migrate.checks import ivs
from aegis_migrate.ciphers import _native, recognition
from aegis_migrate.ciphers.legacy import (
    IV_PREFIX,
    MAX_VALUE_BYTES,
    Failure,
    LegacyForm,
    LegacySecrets,
    Row,
)
from aegis_migrate.database.connection import Database
from aegis_migrate.database.opener import Opener
from aegis_migrate.database.quoting import shown
from aegis_migrate.discovery import tenants
from aegis_migrate.discovery.search import Sampled
from aegis_migrate.errors import SecretUnavailable, UsageError
from aegis_migrate.keys import legacy_secrets
from aegis_migrate.playbook.model import Column, SecretSource
from aegis_migrate.playbook.write import Section
from aegis_migrate.schema import names
from aegis_migrate.wording import counted

_ZIP, _ZLIB = 1, 2
_RAW_CIPHERS = ("aes", "aes-ecb", "bf")
_RAW_TRIAL_VALUES = 40
# What pgcrypto says of a private key without its password. For another key it says "Wrong key".
_LOCKED_KEY = {"Wrong key or corrupt data", "Corrupt key packet"}
_SEALED = (
    "and will be sealed as stored. We would write such values back encrypted: `plan` asks about it."
)
_MORE_SECRETS = (
    "If there is another secret, make legacy.secret a list. If a column chooses each row's, see "
    "legacy.secret_by."
)
_NEEDS_IV, _BINARY, _TEXT = 1, 2, 3  # how well a raw key fits; 0 is not at all


@dataclass(frozen=True)
class _Trial:
    source: SecretSource
    secrets: LegacySecrets
    opened: dict[Row, bytes]  # stored value to plaintext
    causes: set[str]


def propose(db: Database, found: Sampled, sources: Sequence[SecretSource]) -> Section | None:
    """None if the column holds nothing that pgcrypto could have written."""
    by_tenant = [
        (len(_try(db, section.form, source, marked.rows(marked.values)).opened), section)
        for source in sources
        for name, marked in tenants.listed_in(db, found, source)
        if (section := _propose(db, marked, [source], name)) and section.secrets
    ]
    if not by_tenant:
        return _propose(db, found, sources)
    _, section = max(by_tenant, key=lambda each: each[0])
    section.form = replace(section.form, secret_by=shown(section.form.secret_by))
    section.notes.append("The tenants will share one AEGIS key.")
    return section


def _propose(
    db: Database, found: Sampled, sources: Sequence[SecretSource], secret_by: str = ""
) -> Section | None:
    framing = recognition.pgp_framing(found.values)
    if not framing and any(b"-----BEGIN PGP MESSAGE" in value for value in found.values):
        framing = recognition.Framing("", "armor")  # perhaps of a kind that only pgcrypto decodes
    if framing:
        form = LegacyForm("pgp_sym", framing.storage, prefix=framing.prefix, secret_by=secret_by)
        if section := _pgp(db, found, form, sources):
            return section
    doubtful = None
    for prefix, name in recognition.raw_framings(found.values):
        section = _raw(
            db, found, LegacyForm("raw", name, prefix=prefix, secret_by=secret_by), sources
        )
        if not section.doubt:
            return section
        if not prefix[-1:].isalnum():  # otherwise the values may just start alike
            doubtful = doubtful or section
    return doubtful


def opens_most(db: Database, section: Section, values: Sequence[bytes]) -> bool:
    rows = [Row(value, None) for value in dict.fromkeys(values)]
    opened = {row for each in section.secrets for row in _try(db, section.form, each, rows).opened}
    return len(opened) * 2 > len(rows)


def _section(found: Sampled, form: LegacyForm) -> Section:
    return Section(str(found.table), shown(found.column), form, names.storage(found.is_bytea))


def _try(db: Database, form: LegacyForm, source: SecretSource, values: list[Row]) -> _Trial:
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


def _messages(
    db: Database, form: LegacyForm, values: Sequence[bytes], may_ask_pgcrypto: bool
) -> dict[bytes, recognition.Message]:
    decoded = {value: form.message(value) for value in values}
    if may_ask_pgcrypto:
        decoded = Opener(db, form, LegacySecrets(()), db.encoding).messages(values)
    return {value: m for value, data in decoded.items() if (m := recognition.parsed(data or b""))}


def _pgp(
    db: Database, found: Sampled, form: LegacyForm, sources: Sequence[SecretSource]
) -> Section | None:
    if not (parsed := _messages(db, form, found.values, may_ask_pgcrypto=bool(sources))):
        return None
    is_public = sum(each.header.public for each in parsed.values()) * 2 > len(parsed)
    values = [value for value, each in parsed.items() if each.header.public == is_public]
    options = recognition.pgp_options([parsed[value] for value in values])
    form = replace(form, form="pgp_pub" if is_public else "pgp_sym")
    section = _section(found, form)
    times = Counter(found.values)
    total = sum(times[value] for value in values)
    section.evidence = f"{total} of {times.total()} sampled values are such messages"

    as_bytes = replace(form, form=f"{form.form}_bytea")
    trials = [_try(db, as_bytes, source, found.rows(values)) for source in sources]
    fitting = sorted((each for each in trials if each.opened), key=lambda each: -len(each.opened))
    opened = sum(times[row.value] for row in {row for t in fitting for row in t.opened})
    section.secrets = [each.source for each in fitting]
    if fitting:
        section.evidence += f", and {opened} of them decrypt"
        options += _options_of_decrypted(db, section, fitting)
    elif locked := [t.source for t in trials if is_public and t.causes & _LOCKED_KEY]:
        section.secrets, section.needs_password = locked[:1], True
    else:
        section.notes.append(
            "With no secret that opens them, compression and text or bytea could not be seen."
        )
    if len(fitting) > 1 and not is_public:
        section.notes.append(tenants.advice(db, found, as_bytes, [t.secrets for t in fitting]))
    if fitting and opened < total:
        remedy = "Add their tenants' secrets." if form.secret_by else _MORE_SECRETS
        section.notes.append(f"{total - opened} did not decrypt. {remedy}")
    if is_public:
        section.notes.append("These don't show their cipher: copy the application's options.")
    elif len({parsed[value].style for value in values}) > 1:
        section.notes.append("Their options vary. All are read; legacy.options is for writing.")
    if section.form.is_text and any(call.converts_crlf for call in found.calls):
        options.append("convert-crlf=1")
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
            messages = [form.message(row.value) or b"" for row in values]
            own = [b"".join(trial.secrets.of(row.tenant)[:1]) for row in values]
            kinds, contents = _native.pgp_open(messages, b"", own)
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
        section.notes.append(f"{blanks} sampled values are blank, {_SEALED}")
    if not strays:
        return
    some = counted(len(strays), "sampled value is", "sampled values are")
    # With a raw form, only its length tells an unencrypted value from ciphertext.
    if not section.form.is_raw and all(map(recognition.is_clear_text, strays)):
        section.form = replace(section.form, unencrypted="any")
        section.notes.append(f"{some} in the clear, {_SEALED}")
    else:
        section.notes.append(f"{some} in some other form, and will be rejected.")


def _raw(
    db: Database, found: Sampled, form: LegacyForm, sources: Sequence[SecretSource]
) -> Section:
    sizes = {value: len(form.message(value) or b"") for value in found.values}
    sizes = {value: size for value, size in sizes.items() if size and size % 8 == 0}
    is_aes = sum(size % 16 == 0 for size in sizes.values()) >= 0.9 * len(sizes)
    ciphers = [each for each in _RAW_CIPHERS if is_aes or not each.startswith("aes")]
    section = _section(found, replace(form, options=ciphers[0]))
    lengths = set(sizes.values())
    section.evidence = "its values are whole blocks of random bytes"
    if len(lengths) == 1:
        section.evidence += f" (always {min(lengths)}, as with hashes and tokens)"
    _note_unencrypted(section, [value for value in found.values if value not in sizes])

    tried = found.rows(list(sizes)[:_RAW_TRIAL_VALUES])
    given_ivs = {call.iv for call in found.calls if call.is_raw}
    fixed = [
        replace(section.form, form="raw_iv", iv=iv.hex()) for iv in sorted(filter(None, given_ivs))
    ]
    verdicts = []
    for source in sources:
        for encoding in ("", "hex", "base64"):
            for base, cipher in product([*fixed, section.form], ciphers):
                form = replace(base, options=cipher)
                trial = _try(db, form, replace(source, encoding=encoding), tried)
                verdict = _raw_verdict(trial, [sizes[row.value] for row in tried], form)
                if verdict := verdict or _short_verdict(db, trial, tried, form):
                    verdicts.append((verdict, len(trial.opened), form, trial))
    if not verdicts:
        section.doubt = "no secret given opens it" if sources else "only its key could confirm it"
        return section
    verdict, _, section.form, trial = max(verdicts, key=lambda each: each[:2])
    section.secrets = [trial.source]
    section.evidence = "the key fits the sampled values"
    if verdict == _NEEDS_IV or (given_ivs == {None} and section.form.is_chained):
        section.form = replace(section.form, form="raw_iv", iv="")
        if _start_with_their_iv(db, section.form, trial, tried):
            section.form = replace(section.form, iv=IV_PREFIX)
            section.notes.append("Each starts with its own IV.")
        elif verdict == _NEEDS_IV:
            section.notes.append(
                "Their first blocks come out wrong, so they were written with an IV."
            )
        else:
            section.notes.append("Your SQL passes an IV for it, whose value does not show.")
    elif section.form.iv:
        section.notes.append("The IV is the one that your SQL passes.")
    elif verdict == _BINARY and section.form.is_chained and not given_ivs:
        section.notes.append(
            "They are not text, so a wrong IV would not show: `plan` asks about that."
        )
    return section


def _short_verdict(db: Database, trial: _Trial, values: list[Row], form: LegacyForm) -> int:
    """Under a wrong IV, a value of one block fails the padding check, as under a wrong key."""
    if not form.is_chained or not any(trial.secrets.of(row.tenant) for row in values):
        return 0
    return _NEEDS_IV * ivs.start_with_text(db, form, trial.secrets, ivs.first_blocks(form, values))


def _start_with_their_iv(db: Database, form: LegacyForm, trial: _Trial, values: list[Row]) -> bool:
    """With one IV for all, values open in this way too, but lack their first block."""
    if len(values) < 4 or not ivs.are_fresh(db, form, trial.secrets, values):
        return False
    opened = Opener(db, replace(form, iv=IV_PREFIX), trial.secrets, db.encoding).open(values)
    texts = sum(isinstance(each, bytes) and recognition.is_readable(each) for each in opened)
    return texts >= 0.9 * len(values)


def _raw_verdict(trial: _Trial, sizes: Sequence[int], form: LegacyForm) -> int:
    """A wrong key passes the padding check 4 times in 1,000, and a wrong IV nearly always."""
    block = form.block_len
    texts = list(trial.opened.values())
    if sum(map(recognition.is_readable, texts)) >= 0.9 * len(sizes):
        return _TEXT
    tails = [text[block:] for text in texts if len(text) > block]
    longer = sum(size > block for size in sizes)
    tails_are_text = tails and sum(map(recognition.is_readable, tails)) >= 0.9 * len(tails)
    if tails_are_text and len(texts) >= max(2, 0.9 * longer) and form.is_chained:
        return _NEEDS_IV
    return _BINARY if len(texts) >= max(3, 0.9 * len(sizes)) else 0
