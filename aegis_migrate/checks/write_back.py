"""Compares sampled legacy values with what the trigger and a rebuild would write in their place.

The right plaintext under another secret, or without a header, is lost to the old application.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from aegis_migrate.checks.finding import Finding, Remedy
from aegis_migrate.ciphers import storage
from aegis_migrate.ciphers.legacy import LegacyForm, LegacySecrets, Row
from aegis_migrate.database.connection import Database
from aegis_migrate.database.opener import Opener
from aegis_migrate.schema.facts import WriteBack
from aegis_migrate.schema.target import Target

_WRITERS = "A write through the new column, and the rollback of a drop,"
# By kind, as it is stored: the risk's name, what differs, and the remedy.
_DIFFERENCES = {
    "secret": (
        "write-back-secret",
        f"open only with a secret that is not the first. {_WRITERS} put them under the first.",
        "If a column chooses each row's secret, name it in legacy.secret_by. If the application "
        "tries every secret on every row, nothing is lost.",
    ),
    "clear": (
        "write-back-clear",
        f"are not encrypted. {_WRITERS} encrypt them.",
        'If the application reads this column as it is, set legacy.form = "plain". If it decrypts '
        "every value that is encrypted, nothing is lost.",
    ),
    "blank": (
        "write-back-clear",
        f"are blank, and not encrypted. {_WRITERS} encrypt them.",
        "Nothing is lost, unless the application compares this column with the empty string.",
    ),
    "hex": (
        "write-back-format",
        rf"start with \x. {_WRITERS} leave that out.",
        'If the application casts them to bytea, set legacy.storage = "text".',
    ),
    "lead": (
        "write-back-format",
        f"have text before or after their armor. {_WRITERS} leave that out.",
        "If all start with the same text, put it in legacy.prefix.",
    ),
    "headers": (
        "write-back-format",
        f"have other armor headers than we would write. {_WRITERS} write only those that every "
        "sampled value has at `add-columns`.",
        "Nothing is lost, unless the application reads those headers.",
    ),
    "lines": (
        "write-back-format",
        f"are base64 on one line. {_WRITERS} break it into lines, unless every sampled value "
        "was on one line at `add-columns`.",
        "Nothing is lost if the application's decoder skips line breaks, as PostgreSQL's does.",
    ),
}


def compare(
    db: Database, form: LegacyForm, secrets: LegacySecrets, sample: Sequence[Row]
) -> WriteBack:
    """Values that don't open are left out: they are rejected or kept, and never written anew."""
    strict = replace(form, unencrypted="reject")

    def split(
        rows: Sequence[Row], form: LegacyForm, secrets: LegacySecrets
    ) -> tuple[list[bytes], list[Row]]:
        """The stored values that open, and the rows that are left."""
        pairs = list(zip(rows, Opener(db, form, secrets, db.encoding).open(rows), strict=True))
        opened = [row.value for row, result in pairs if isinstance(result, bytes)]
        return opened, [row for row, result in pairs if not isinstance(result, bytes)]

    writing = secrets.only_those_that_write()
    alike, rest = split(sample, strict, writing)
    under_others, rest = split(rest, strict, secrets) if writing != secrets else ([], rest)
    clear = split(rest, form, secrets)[0] if form != strict else []
    blanks = sum(not value.strip() for value in clear)
    counts = {"secret": len(under_others), "clear": len(clear) - blanks, "blank": blanks}
    encoded = [value[len(form.prefix) :] for value in alike + under_others]
    counts |= _in_other_style(form.storage, secrets.style, encoded)
    differences = {kind: count for kind, count in counts.items() if count}
    if writing != secrets:  # a further secret is there for a reason, though a sample may miss it
        differences.setdefault("secret", 0)
    return WriteBack(len(sample), differences)


def _in_other_style(name: str, ours: storage.Style, encoded: Sequence[bytes]) -> dict[str, int]:
    digits, armored = (storage.in_layer(layer, name, encoded) for layer in ("hex", "armor"))
    headers = sorted(ours.headers.splitlines())
    bare = [value.strip() for value in armored]
    # If some values have line breaks, the application evidently reads them.
    is_lost = storage.shared_style(name, encoded).one_line and not ours.one_line
    return {
        "hex": sum(value[:2].lower() == b"\\x" for value in digits),
        "headers": sum(sorted(storage.armor_headers(value)) != headers for value in armored),
        "lead": sum(not (v.startswith(b"-----") and v.endswith(b"-----")) for v in bare),
        "lines": len(encoded) * is_lost,
    }


def unsampled(form: LegacyForm, secrets: LegacySecrets) -> WriteBack:
    """What the legacy record alone suggests, for a column that was dropped with no comparison."""
    suspected = {
        "secret": secrets.only_those_that_write() != secrets,
        "clear": form.unencrypted == "any",
    }
    return WriteBack(0, {kind: 0 for kind, applies in suspected.items() if applies})


def findings(target: Target, compared: WriteBack, caveat: str = "") -> Iterator[Finding]:
    """`caveat` is added to each remedy that edits how the playbook describes the legacy form."""
    for kind, count in compared.differences.items():
        name, difference, remedy = _DIFFERENCES[kind]
        which = f"{count} of {compared.sampled} sampled values of {target}"
        if not compared.sampled:
            which = f"No sample of {target} was compared before its drop. Perhaps some values"
        elif not count:
            which = f"{target} has several secrets. So values outside the sample may"
        yield Finding.of(
            name,
            target,
            f"{which} {difference}",
            Remedy(remedy, rest=caveat * ("legacy." in remedy)),
        )
