"""What `init` finds in a database, the playbook that it writes, and what to do next."""

import logging
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from aegis_migrate.checks import server
from aegis_migrate.database import catalog
from aegis_migrate.database.connection import Database
from aegis_migrate.discovery import copies, drafting, search
from aegis_migrate.discovery.drafting import DEFAULT_VARIABLE
from aegis_migrate.errors import AegisMigrateError, GateError, UsageError
from aegis_migrate.keys import providers, rows
from aegis_migrate.playbook import write
from aegis_migrate.playbook.model import SecretSource
from aegis_migrate.playbook.write import Draft
from aegis_migrate.reports import next_step
from aegis_migrate.wording import counted

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Discovery:
    path: Path  # of the playbook
    database: str
    survey: search.Survey
    draft: Draft
    tried: list[SecretSource]
    has_keys: bool
    copies: copies.Copies  # pgcrypto values that no playbook can move
    how_to_get_extension: str  # empty if the server has it

    @property
    def missed(self) -> int:
        """The number of tables that could not be searched."""
        return len({each.table for each in self.survey.unsearched})

    def write_playbook(self) -> None:
        if not self.draft.sure:
            raise AegisMigrateError("Found no pgcrypto column, and wrote nothing.", self._remedy())
        text = write.render(self.draft)
        try:
            with self.path.open("x", encoding="utf-8") as file:
                file.write(text)
        except FileExistsError:
            raise _exists(self.path) from None

    def _remedy(self) -> str:
        if self.missed:
            return f"{self._gap()} Apply the remedies above, and run this again."
        if self.draft.doubtful:
            return "To confirm one of those above, give its secret: --secret-env or --secret-file."
        return (
            "Check the database and the role. An empty column can't be recognised. Name a column "
            "that is not encrypted yet with --plain."
        )

    def _gap(self) -> str:
        return f"{counted(self.missed, 'table')} could not be searched."

    def require_complete(self) -> None:
        if self.missed:
            raise GateError(
                f"{self.path} may be incomplete: {self._gap()}",
                "Apply the remedies above, remove the playbook, and run this again. If those "
                "tables hold no pgcrypto column, the playbook can be used as it is.",
            )

    def next_steps(self) -> Iterator[str]:
        yield from dict.fromkeys(_missing_secrets(self.draft, self.tried))
        if not self.draft.has_roles:
            yield f'Note dual_write = "application" in it. {self.draft.mode.reason}'
        else:
            if self.how_to_get_extension:
                yield f"pg_aegis is not on the database host yet. {self.how_to_get_extension}"
            yield "Check `roles` in it: they will read plaintext with no passphrase."
            if unnamed := [str(each) for each in self.draft.sure if not each.roles]:
                more = f" and {len(unnamed) - 3} more" * (len(unnamed) > 3)
                yield (
                    f"Name the application's roles for {', '.join(unnamed[:3])}{more}: none was "
                    "seen to read the plaintext."
                )
        if self.draft.bypass:
            yield f'Note bypass = "owner" in it. {self.draft.bypass.reason}'
        root_file = self.path.parent / write.ROOT_KEY_FILE
        if self.has_keys and not root_file.exists():
            yield (
                f"Put the root key that this database already uses in {root_file}, "
                "or edit keys.root."
            )
        elif not root_file.exists():
            yield next_step.command(self.path, "keys init")
        yield next_step.command(self.path, "plan")


def discover(
    path: Path,
    dsn: str,
    tables: list[str],
    variables: list[str],
    files: list[Path],
    plain: list[str],
    dual_write: str | None,
) -> Discovery:
    folder = path.absolute().parent
    if os.path.lexists(path):
        raise _exists(path)
    if not folder.is_dir():
        raise UsageError(f"There is no folder {path.parent}.", "Create it first.")
    sources = _sources(variables, files, folder)
    with Database(dsn) as db:
        tried = sources if drafting.can_try_secrets(db) else []
        if sources and not tried:
            log.warning(
                "No secret is tried: that needs pgcrypto, a primary and the TEMP privilege."
            )
        survey = search.survey(db, tables)
        draft = drafting.draft(db, survey, sources, folder, plain, dual_write)
        name = db.connection.info.dbname
        copied = copies.beside(db, survey, tables)
        install = "" if catalog.is_extension_available(db) else server.how_to_get_extension(db)
        return Discovery(path, name, survey, draft, tried, bool(rows.fetch(db)), copied, install)


def _exists(path: Path) -> UsageError:
    return UsageError(
        f"{path} exists, and `init` never overwrites.", "Name another file with -p, or remove it."
    )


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


def _missing_secrets(draft: Draft, tried: list[SecretSource]) -> Iterator[str]:
    for section in (each for each in draft.sure if each.secrets):
        source = section.secrets[0]
        if section.form.form == "raw_iv" and not section.form.iv:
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
