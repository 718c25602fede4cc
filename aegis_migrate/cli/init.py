"""`init`: from a database to a playbook."""

import os
from collections.abc import Iterator
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from aegis_migrate.cli import output
from aegis_migrate.cli.options import DEFAULT_PLAYBOOK, Dsn, PlaybookPath
from aegis_migrate.discovery import copies, search
from aegis_migrate.discovery.drafting import DEFAULT_VARIABLE
from aegis_migrate.playbook.write import Draft
from aegis_migrate.reports.init import discover
from aegis_migrate.wording import counted

_MOST_LISTED = 20


class DualWrite(StrEnum):
    TRIGGER = "trigger"
    APPLICATION = "application"


def init(
    playbook: PlaybookPath = DEFAULT_PLAYBOOK,
    dsn: Dsn = "",
    table: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help="Search only this table, or a pattern. May be repeated."),
    ] = None,
    secret_env: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME",
            help=f"A variable with a secret to try; by default {DEFAULT_VARIABLE}, if it is set. "
            "May be repeated.",
        ),
    ] = None,
    secret_file: Annotated[
        list[Path] | None,
        typer.Option(
            metavar="FILE",
            help="A file with a passphrase, raw key or private key to try. May be repeated.",
        ),
    ] = None,
    plain: Annotated[
        list[str] | None,
        typer.Option(
            metavar="TABLE.COLUMN",
            help="Also encrypt this column, which holds plaintext. May be repeated.",
        ),
    ] = None,
    dual_write: Annotated[
        DualWrite | None,
        typer.Option(
            help="Who writes both columns. By default the application on a hosted service, and "
            "pg_aegis's trigger elsewhere."
        ),
    ] = None,
) -> None:
    """Find the pgcrypto columns by sampling, and write a playbook. The database is only read.

    It exits with 3 if it wrote a playbook but could not search every table.
    """
    found = discover(
        playbook, dsn, table or [], secret_env or [], secret_file or [], plain or [], dual_write
    )
    sampled = counted(found.survey.tables - found.missed, "table")
    output.say(f"Sampled {sampled} of {found.database}.")
    for line in _found(found.draft, found.survey):
        output.say(line)
    for line in _copies(found.copies):
        output.say(line)
    found.write_playbook()
    output.say(f"\nWrote {playbook}. Next:")
    for number, step in enumerate(found.next_steps(), start=1):
        output.say(f"  {number}. {step}")
    if dsn and dsn != os.environ.get("AEGIS_MIGRATE_DSN"):
        output.say("Give each command the same --dsn, or export it as AEGIS_MIGRATE_DSN.")
    found.require_complete()


def _copies(found: copies.Copies) -> Iterator[str]:
    if found.holders:
        yield "\nCopies that a playbook does not move; `aegis-migrate leftovers` lists them too:"
    yield from (f"  {each}: {each.description}." for each in found.holders)
    if found.unsearched:
        yield "\nNot searched for copies:"
    yield from (f"  {each}" for each in found.unsearched)


def _found(draft: Draft, survey: search.Survey) -> Iterator[str]:
    if draft.sure:
        yield "\nFound:"
    for section in draft.sure:
        yield f"  {section}: {section.kind}"
        yield from (f"    {line}" for line in (f"{section.evidence}.", *section.notes))
        if section.key:
            yield f"    Key: {section.key}. {section.key_note}"
        if section.roles and draft.has_roles:
            yield f"    Proposed roles: {', '.join(section.roles)}"
    if draft.doubtful:
        yield "\nMay be pgcrypto's, and left out:"
    for section in draft.doubtful:
        yield f"  {section}: {section.kind}? {section.evidence}, but {section.doubt}."
    if survey.passed_over:
        yield "\nPassed over:"
    yield from (f"  {line}" for line in survey.passed_over[:_MOST_LISTED])
    if (more := len(survey.passed_over) - _MOST_LISTED) > 0:
        yield f"  and {more} more; --table narrows the search"
    if survey.unsearched:
        yield "\nNot searched:"
    yield from (f"  {each}" for each in survey.unsearched)
