"""Writes a commented playbook. It is given where secrets are, and never the secrets."""

import json
import re
import textwrap
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain

from aegis_migrate.ciphers.legacy import LegacyForm
from aegis_migrate.playbook.model import SecretSource

ROOT_KEY_FILE = "root.key"
PASSWORD_VARIABLE = "PII_KEY_PASSWORD"

_BACKFILL = """
[backfill]
# workers = 4                     # on each host; by default, one a core
# max_rows_per_second = 5000      # over all hosts; by default, no limit
# max_wal_per_second = "20MB"     # workers wait while the server writes more WAL than this
# max_replica_lag = "10s"         # workers wait for a replica that is further behind"""
_NO_BYPASS = '# bypass = "owner"                # lets a plain owner pass triggers and row security'
_CUTOVER = """
[cutover]
# soak = "24h"                    # from the flip until a drop is allowed
# quiet = "1h"                    # how long the old way of writing must have been out of use
# lock_timeout = "200ms"          # the longest that the application queues behind us
# replicas = ["host=replica-1 dbname=app"]    # standbys that serve reads"""


@dataclass
class Section:
    """One [[columns]] section, with the reasons for it."""

    table: str
    column: str
    form: LegacyForm
    usual_storage: str  # the default for the column's type
    evidence: str = ""
    notes: list[str] = field(default_factory=list)
    doubt: str = ""  # why it is written commented out
    secrets: list[SecretSource] = field(default_factory=list)
    is_confirmed: bool = False  # these secrets are known to fit
    needs_password: bool = False
    roles: list[str] = field(default_factory=list)
    key: str = ""  # if it must share one
    key_note: str = ""
    role_notes: list[str] = field(default_factory=list)
    lookup: str | None = None
    unique: tuple[str, ...] | None = None
    lookup_note: str = ""
    schemas: str = ""  # with this pattern, `table` has no schema

    def __str__(self) -> str:
        return ".".join(filter(None, (self.schemas, self.table, self.column)))

    @property
    def kind(self) -> str:
        options = f" ({self.form.options})" if self.form.options else ""
        prefix = f", after {_string(self.form.prefix)}" if self.form.prefix else ""
        secret_by = f", with a secret by {self.form.secret_by}" if self.form.secret_by else ""
        return f"{self.form.form} in {self.form.storage}{options}{prefix}{secret_by}"


@dataclass(frozen=True)
class Unsearched:
    """A table that may hold pgcrypto columns, and that `init` could not look at in full."""

    table: str
    reason: str
    remedy: str

    def __str__(self) -> str:
        return f"{self.table}: {self.reason}. {self.remedy}"


@dataclass(frozen=True)
class Choice:
    """A field's value, and the comment above it."""

    value: str
    reason: str


@dataclass(frozen=True)
class Draft:
    name: str
    sections: list[Section]
    mode: Choice
    unsearched: Sequence[Unsearched] = ()
    passed_over: Sequence[str] = ()
    bypass: Choice | None = None

    @property
    def has_roles(self) -> bool:
        """In application mode the server has no key to grant."""
        return self.mode.value == "trigger"

    @property
    def sure(self) -> list[Section]:
        return [section for section in self.sections if not section.doubt]

    @property
    def doubtful(self) -> list[Section]:
        return [section for section in self.sections if section.doubt]


def render(draft: Draft) -> str:
    lines = [
        "# Written by `aegis-migrate init` from a sample. Check it with `aegis-migrate plan`.",
        "# It holds no secret. Paths are relative to this file.",
        *_gaps(draft),
        "version = 2",
        f"name = {_string(draft.name)}",
        "",
        "[keys]",
        "# `aegis-migrate keys init` makes it. Back it up: no AEGIS value opens without it.",
        f"root = {{ file = {_string(ROOT_KEY_FILE)} }}",
    ]
    if defaults := _defaults(draft):
        lines += ["", "[defaults]    # for every column below", *chain(*defaults)]
    for section in (*draft.sure, *draft.doubtful):
        lines += ["", *_section(section, draft.has_roles, defaults)]
    lines.append(_BACKFILL)
    if draft.bypass:
        lines += [*_comment(draft.bypass.reason), f"bypass = {_string(draft.bypass.value)}"]
    else:
        lines.append(_NO_BYPASS)
    lines.append(_CUTOVER)
    lines += [*_comment(draft.mode.reason), f"dual_write = {_string(draft.mode.value)}"]
    return "\n".join(lines) + "\n"


def _gaps(draft: Draft) -> Iterator[str]:
    """Not wrapped, since the remedies hold SQL that gets pasted."""
    if draft.unsearched:
        yield "#"
        yield "# INCOMPLETE: these tables could not be searched, and may hold pgcrypto columns."
        yield from (f"#   {_one_line(str(each))}" for each in draft.unsearched)
        yield "# After those remedies, remove this file and run `aegis-migrate init` again."
    if draft.passed_over:
        yield "#"
        yield "# Passed over:"
        yield from (f"#   {_one_line(each)}" for each in draft.passed_over)


def _defaults(draft: Draft) -> list[list[str]]:
    """For tenants' schemas: the fields that all sections share, each with its comment."""
    if not any(section.schemas for section in draft.sure):
        return []
    roles = [[list(_roles(each))] for each in draft.sections if draft.has_roles]
    legacy = [[[line] for line in _legacy(e)] for e in draft.sections if not e.form.is_plain]
    return [
        lines
        for sections in filter(None, (roles, legacy))
        for lines in sections[0]
        if all(lines in other for other in sections)
    ]


def _section(section: Section, has_roles: bool, defaults: list[list[str]]) -> Iterator[str]:
    if section.doubt:
        yield from _comment(f"Left out, because {section.doubt}. Uncomment it if it is pgcrypto's.")
    yield from _comment(" ".join([f"{section.kind}: {section.evidence}.", *section.notes]))
    for line in _fields(section, has_roles, defaults):
        yield f"# {line}" if section.doubt else line


def _fields(section: Section, has_roles: bool, defaults: list[list[str]]) -> Iterator[str]:
    yield "[[columns]]"
    if section.schemas:
        yield f"schemas = {_string(section.schemas)}    # that table in each, under one key"
    yield f"table = {_string(section.table)}"
    yield f"column = {_string(section.column)}"
    if section.key:
        yield from _comment(section.key_note)
        yield f"key = {_string(section.key)}"
    else:
        yield '# key = "pii"    # the name that values are sealed by; default: schema.table.column'
    yield from _comment(section.lookup_note)
    yield from lookup_fields(section.lookup, section.unique)
    if has_roles and list(_roles(section)) not in defaults:
        yield from _roles(section)
    yield from (line for line in _legacy(section) if [line] not in defaults)


def _legacy(section: Section) -> Iterator[str]:
    form = section.form
    if form.is_plain:
        yield f"legacy.form = {_string(form.form)}"
        return
    sources = ", ".join(map(_source, section.secrets))
    yield f"legacy.secret = {f'[{sources}]' if len(section.secrets) > 1 else sources}"
    if form.is_public:
        line = f"legacy.password = {{ env = {_string(PASSWORD_VARIABLE)} }}"
        yield line if section.needs_password else f"# {line}    # if the private key has one"
    yield f"legacy.form = {_string(form.form)}"
    if form.secret_by:
        yield f"legacy.secret_by = {_string(form.secret_by)}"
    if form.iv:
        yield f"legacy.iv = {_string(form.iv)}"
    elif form.form == "raw_iv":
        yield '# legacy.iv = "<hex digits>"    # required: the IV given to encrypt_iv, or "prefix"'
    if form.prefix:
        yield f"legacy.prefix = {_string(form.prefix)}"
    if form.storage != section.usual_storage:
        yield f"legacy.storage = {_string(form.storage)}"
    if form.options:
        yield f"legacy.options = {_string(form.options)}"
    if form.unencrypted != "reject":
        yield f"legacy.unencrypted = {_string(form.unencrypted)}"


def _roles(section: Section) -> Iterator[str]:
    advice = (
        "These read the column's plaintext today, and would read it with no passphrase."
        if section.roles
        else "Name the application's roles. By default, only the migrating role has the key."
    )
    yield from _comment(" ".join([advice, *section.role_notes]))
    listed = ", ".join(map(_string, section.roles))
    yield f"roles = [{listed}]" if section.roles else '# roles = ["app"]'


def lookup_fields(lookup: str | None, unique: Sequence[str] | None) -> list[str]:
    lines = [f"lookup = {_string(lookup)}"] if lookup else []
    if unique is not None:
        lines.append(f"unique = [{', '.join(map(_string, unique))}]" if unique else "unique = true")
    return lines


def _source(source: SecretSource) -> str:
    encoding = f", encoding = {_string(source.encoding)}" if source.encoding else ""
    return f"{{ {source.kind} = {_string(str(source.value))}{encoding} }}"


def _string(text: str) -> str:
    if '"' in text and "'" not in text and text.isprintable():
        return f"'{text}'"
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")


def _one_line(text: str) -> str:
    """A name may hold a line break, which must not end a comment."""
    return re.sub(r"[\x00-\x1f\x7f]", " ", text)


def _comment(text: str) -> list[str]:
    return [f"# {line}" for line in textwrap.wrap(_one_line(text), 96, break_on_hyphens=False)]
