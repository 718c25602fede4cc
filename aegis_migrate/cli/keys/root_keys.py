"""Making the root key, and handing it to a database host."""

import logging
from pathlib import Path
from typing import Annotated

import typer

from aegis_migrate.cli import output
from aegis_migrate.cli.options import DEFAULT_PLAYBOOK, Dsn, PlaybookPath
from aegis_migrate.database.quoting import literal
from aegis_migrate.keyadmin.key_session import if_reachable
from aegis_migrate.keys import root, root_files, rows, wrapped
from aegis_migrate.playbook import parse
from aegis_migrate.playbook.model import Playbook

log = logging.getLogger(__name__)


def init(
    playbook: PlaybookPath = DEFAULT_PLAYBOOK,
    dsn: Dsn = "",
    out: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="A new file for the key of an env or command source."),
    ] = None,
) -> None:
    """Make the playbook's root key, and its HSM's master key. It needs no database."""
    loaded = parse.load(playbook)
    source, hsm = loaded.root.source, loaded.root.hsm
    made = root_files.init(loaded.root, out)
    names, export = ", ".join(made.fingerprints), output.command(loaded, "keys export FILE")
    if made.is_written:
        how = f"wrapped by {wrapped.describe(hsm)}" if hsm else "mode 0600"
        output.say(f"Wrote the root key {names} to {made.file}, {how}.")
    else:
        output.say(f"Already done: {made.file or source} has the root key {names}.")
    if _warn_of_other_roots(loaded, dsn, made.fingerprints):
        return
    if out and made.file:
        output.say(f"Next: have {source} give the text of {out}, then delete that file.")
    output.say(
        "Back it up, apart from the database's backups: without it, no value can be read."
        + (f"\nA backup that outlives the HSM: {export}, kept offline." if hsm else "")
    )
    if loaded.cutover.dual_write == "trigger":
        output.say(f"Next, on each database host, as the server's user: {export}")
    else:
        output.say(f"Next: give it to the application, and run {output.command(loaded, 'plan')}")


def _warn_of_other_roots(playbook: Playbook, dsn: str, ours: list[str]) -> bool:
    with if_reachable(playbook, dsn) as session:
        in_use = {row.root_fingerprint for row in rows.fetch(session.db)} if session else set()
    if others := sorted(in_use - set(ours)):
        log.warning(
            "This database's keys are wrapped under another root key, %s, and this one can't "
            "open them. Point keys.root at that one; `keys rewrap` can then replace it.",
            ", ".join(others),
        )
    return bool(others)


def export(
    file: Annotated[Path, typer.Argument(metavar="FILE", help="Outside the data directory.")],
    playbook: PlaybookPath = DEFAULT_PLAYBOOK,
    dsn: Dsn = "",
    add: Annotated[
        bool, typer.Option("--add", help="If FILE exists, append the keys that it lacks.")
    ] = False,
) -> None:
    """Write the root key, unwrapped and with mode 0600, for a database host.

    Run it as the server's user. It needs no database.
    """
    done = root_files.copy(root.load(parse.load(playbook).root), file, add=add)
    names = ", ".join(done.fingerprints)
    output.say(
        f"{'Done' if done.is_written else 'Already done'}: {file} holds the root key {names}."
    )
    output.say(
        "Next, unless the server reads that file already, as a superuser:\n"
        "  LOAD 'pg_aegis';\n"  # or before version 17, ALTER SYSTEM refuses the setting
        f"  ALTER SYSTEM SET pg_aegis.key_file = {literal(str(file.absolute()))};\n"
        "  SELECT pg_reload_conf();"
    )
