"""`init`: from a database to a playbook."""

import os
import re
import shlex
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import typer

from aegis_migrate.cli import output
from aegis_migrate.cli.options import DEFAULT_PLAYBOOK, Dsn, PlaybookPath
from aegis_migrate.database.connection import Database
from aegis_migrate.discovery import drafting, search
from aegis_migrate.discovery.drafting import DEFAULT_VARIABLE
from aegis_migrate.errors import AegisMigrateError, GateError, UsageError
from aegis_migrate.keys import providers, rows
from aegis_migrate.playbook import write
from aegis_migrate.playbook.model import SecretSource
from aegis_migrate.playbook.write import Draft

_MOST_LISTED = 20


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
) -> None:
    """Find the pgcrypto columns by sampling, and write a playbook. The database is only read.

    It exits with 3 if it wrote a playbook but could not search every table.
    """
    folder = playbook.absolute().parent
    if os.path.lexists(playbook):
        raise _exists(playbook)
    if not folder.is_dir():
        raise UsageError(f"There is no folder {playbook.parent}.", "Create it first.")
    sources = _sources(secret_env or [], secret_file or [], folder)
    with Database(dsn) as db:
        tried = sources if drafting.can_try_secrets(db) else []
        if sources and not tried:
            output.log.warning(
                "No secret is tried: that needs pgcrypto, a primary and the TEMP privilege."
            )
        survey = search.survey(db, table or ())
        draft = drafting.draft(db, survey, sources, folder)
        has_keys = bool(rows.fetch(db))
        name = db.connection.info.dbname
    missed = len({each.table for each in survey.unsearched})
    sampled = survey.tables - missed
    output.say(f"Sampled {sampled} table{'s' * (sampled != 1)} of {name}.")
    gap = f"{missed} table{'s' * (missed != 1)} could not be searched."
    for line in _found(draft, survey):
        output.say(line)
    if not draft.sure:
        remedy = "Check the database and the role. An empty column can't be recognised."
        if draft.doubtful:
            remedy = (
                "To confirm one of those above, give its secret: --secret-env or --secret-file."
            )
        if missed:
            remedy = f"{gap} Apply the remedies above, and run this again."
        raise AegisMigrateError("Found no pgcrypto column, and wrote nothing.", remedy)
    _create(playbook, write.render(draft))
    output.say(f"\nWrote {playbook}. Next:")
    steps = _next_steps(draft, playbook, tried, has_keys)
    for number, step in enumerate(steps, start=1):
        output.say(f"  {number}. {step}")
    if dsn and dsn != os.environ.get("AEGIS_MIGRATE_DSN"):
        output.say("Give each command the same --dsn, or export it as AEGIS_MIGRATE_DSN.")
    if missed:
        raise GateError(
            f"{playbook} may be incomplete: {gap}",
            "Apply the remedies above, remove the playbook, and run this again. If those tables "
            "hold no pgcrypto column, the playbook can be used as it is.",
        )


def _exists(path: Path) -> UsageError:
    return UsageError(
        f"{path} exists, and `init` never overwrites.", "Name another file with -p, or remove it."
    )


def _create(path: Path, text: str) -> None:
    try:
        with path.open("x", encoding="utf-8") as file:
            file.write(text)
    except FileExistsError:
        raise _exists(path) from None


def _sources(variables: list[str], files: list[Path], folder: Path) -> list[SecretSource]:
    if not variables and not files and os.environ.get(DEFAULT_VARIABLE):
        variables = [DEFAULT_VARIABLE]
    # Neither message repeats its argument, which may be the passphrase itself.
    if not all(re.fullmatch(r"[A-Za-z_]\w*", name) and os.environ.get(name) for name in variables):
        raise UsageError(
            "--secret-env names a variable that is not set.",
            "Give the variable's name, without $, and export it first.",
        )
    if not all(os.path.isfile(path) for path in files):  # noqa: PTH113 (never raises)
        raise UsageError("--secret-file names no regular file.", "Give the file's path.")
    sources = [SecretSource("env", name, folder) for name in variables]
    for path in (each.absolute() for each in files):
        written = path.relative_to(folder) if path.is_relative_to(folder) else path
        sources.append(SecretSource("file", str(written), folder))
    for source in sources:
        if not providers.read(source):
            raise UsageError(f"The secret in {source} is empty.", "Put the secret there.")
    return list(dict.fromkeys(sources))


def _found(draft: Draft, survey: search.Survey) -> Iterator[str]:
    if draft.sure:
        yield "\nFound:"
    for section in draft.sure:
        yield f"  {section}: {section.kind}"
        yield from (f"    {line}" for line in (f"{section.evidence}.", *section.notes))
        if section.key:
            yield f"    Key: {section.key}. {section.key_note}"
        if section.roles and not draft.by_application:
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


def _next_steps(
    draft: Draft, path: Path, tried: list[SecretSource], has_keys: bool
) -> Iterator[str]:
    option = "" if path == DEFAULT_PLAYBOOK else f" -p {shlex.quote(str(path))}"
    yield from dict.fromkeys(_missing_secrets(draft, tried))
    if draft.by_application:
        yield (
            'pg_aegis is not available on this server, so it proposes dual_write = "application": '
            "the application writes both columns. If you can install extensions, run "
            "`aegis-migrate extension install` on the database host and remove that line."
        )
    else:
        yield "Check `roles` in it: they will read plaintext with no passphrase."
    root_file = path.parent / write.ROOT_KEY_FILE
    if has_keys and not root_file.exists():
        yield f"Put the root key that this database already uses in {root_file}, or edit keys.root."
    elif not root_file.exists():
        yield f"aegis-migrate keys init{option}"
    yield f"aegis-migrate plan{option}"


def _missing_secrets(draft: Draft, tried: list[SecretSource]) -> Iterator[str]:
    for section in draft.sure:
        source = section.secrets[0]
        if section.form.form == "raw_iv":
            yield f"Fill in legacy.iv for {section}."
        if section.needs_password:
            yield f"Export the private key's password as {write.PASSWORD_VARIABLE}."
        if section.is_confirmed:
            continue
        if source in tried:
            yield f"Correct the passphrase in {source}: it opens no sampled value."
        elif section.form.is_public:
            yield f"Save the private key (gpg --export-secret-keys --armor) as {source.path}."
        elif source.kind == "env" and not os.environ.get(str(source.value)):
            whose = "" if source.value == DEFAULT_VARIABLE else f" of {section}"
            yield f"Give the passphrase{whose}: read -rs {source.value} && export {source.value}"
