"""A value can decrypt and be wrong, since it records neither an IV nor `convert-crlf`.

The evidence for those is what the plaintexts look like, and how the application calls pgcrypto.
"""

import re
from collections.abc import Collection, Iterable, Iterator, Sequence

from aegis_migrate.checks.finding import Finding, Remedy
from aegis_migrate.checks.usersql.usage import Call
from aegis_migrate.ciphers.legacy import IV_PREFIX, LegacyForm, LegacySecrets
from aegis_migrate.database.connection import Database
from aegis_migrate.schema.target import Target

_ENOUGH_PADDINGS = 3  # a wrong key passes that many once in 16 million times


def findings(
    target: Target, plaintexts: Sequence[bytes], calls: Collection[Call], caveat: str
) -> Iterator[Finding]:
    calls = [call for call in calls if call.is_raw == target.legacy.is_raw]
    if target.legacy.is_raw:
        yield from _key_and_iv(target, plaintexts, calls, caveat)
    elif target.legacy.is_text and "convert-crlf" not in target.legacy.options.lower():
        yield from _line_ends(target, plaintexts, calls, caveat)


def other_keys(target: Target, secrets: LegacySecrets, causes: Iterable[str]) -> Iterator[Finding]:
    """`causes` say why values did not open. Only text shows which ones opened by chance."""
    if not target.legacy.is_raw or secrets.plaintext in ("utf8", "8bit"):
        return
    if any(cause.startswith("decrypt") for cause in causes):
        yield Finding.of(
            "binary-plaintext",
            target,
            f"Some values of {target} don't open, so they may be under another key. About 4 in "
            "1,000 of those decrypt all the same, and in binary values that garbage does not show.",
            "Find every row that was written under another key, also if it is no reject, and "
            "write it again under this one. We can't tell when that is done.",
        )


def rejected_for(db: Database, target: Target) -> list[str]:
    """The causes that the workers gave. They meet the rare values that a sample misses."""
    query = "SELECT DISTINCT cause FROM aegis_migrate.rejects WHERE target = $1"
    return db.column(query, target.slug)


def with_option(form: LegacyForm, option: str) -> str:
    return f'legacy.options = "{", ".join(filter(None, [form.options, option]))}"'


def _line_ends(
    target: Target, plaintexts: Sequence[bytes], calls: Collection[Call], caveat: str
) -> Iterator[Finding]:
    if any(call.converts_crlf for call in calls):
        sign = f"Your SQL passes convert-crlf=1 for {target}"
    elif any(b"\r\n" in text for text in plaintexts):
        # The option leaves no line feed by itself.
        has_bare = any(re.search(rb"(?<!\r)\n", text) for text in plaintexts)
        if has_bare or (calls and all(call.options is not None for call in calls)):
            return
        sign = f"The sampled values of {target} end their lines with CRLF, as convert-crlf=1 does"
    else:
        return
    yield Finding.of(
        "convert-crlf",
        target,
        f"{sign}. Without that option, we would seal other line ends than the application reads.",
        Remedy(
            f"If it passes the option, set {with_option(target.legacy, 'convert-crlf=1')}. If not, "
            "write convert-crlf=0 there.",
            rest=caveat,
        ),
    )


def _has_iv_of(form: LegacyForm, call: Call) -> bool | None:
    """None if the call's IV does not show. pgcrypto cuts an IV, or fills it with zeros."""
    if call.iv is None:
        return None if form.form == "raw_iv" else False
    ours, theirs = (iv[: form.block_len].rstrip(b"\0") for iv in (form.fixed_iv, call.iv))
    return form.iv != IV_PREFIX and ours == theirs


def _is_text(data: bytes) -> bool:
    text = data.rstrip(b"\0").decode(errors="replace")
    odd = sum(c == "\ufffd" or (c < " " and c not in "\t\r\n") for c in text)
    return odd * 8 <= len(text)  # an older encoding's accents are no sign of garbage


def _key_and_iv(
    target: Target, plaintexts: Sequence[bytes], calls: Collection[Call], caveat: str
) -> Iterator[Finding]:
    form, block = target.legacy, target.legacy.block_len
    agreement = {_has_iv_of(form, call) for call in calls} if form.is_chained else {True}
    tails = [text[block:] for text in plaintexts if len(text) > block]
    heads_are_text = sum(_is_text(text[:block]) for text in plaintexts) * 2 > len(plaintexts)
    sign = ""
    if agreement == {False}:
        sign = f"Your SQL calls pgcrypto for {target} with another IV than the playbook has."
    elif not heads_are_text and tails and sum(map(_is_text, tails)) >= 0.9 * len(tails):
        sign = f"The sampled values of {target} decrypt to text, except for their first block."
    if sign:
        remedy = (
            "That is what a wrong IV gives: check legacy.form and legacy.iv. If each value "
            'starts with its own IV, they are "raw_iv" and "prefix".'
        )
        yield Finding.of("wrong-iv", target, sign, Remedy(remedy, rest=caveat))
    elif heads_are_text:
        message = f"The sampled values of {target} decrypt to text."
        yield Finding.of("raw-plaintext", target, message)
    elif agreement != {True} or not form.has_padding or len(set(plaintexts)) < _ENOUGH_PADDINGS:
        yield Finding.of(
            "binary-plaintext",
            target,
            f"The sampled values of {target} decrypt to bytes that are not text, so a wrong key "
            "or IV would not show. Every value would then be sealed wrong.",
            Remedy(
                "Compare legacy.form, legacy.iv and legacy.options with the application's calls. "
                'If it calls encrypt_iv, the form is "raw_iv".',
                rest=caveat,
            ),
        )
