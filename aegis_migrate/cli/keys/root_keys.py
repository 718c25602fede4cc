"""Making the root key, handing it to a database host, and replacing it."""

import logging
from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from aegis_migrate.cli import output
from aegis_migrate.cli.keys.shared import command, connect, done
from aegis_migrate.cli.options import DEFAULT_PLAYBOOK, Dsn, PlaybookPath, Yes
from aegis_migrate.database.connection import Database
from aegis_migrate.database.quoting import literal
from aegis_migrate.errors import UsageError
from aegis_migrate.keyadmin import rewrap
from aegis_migrate.keys import root, root_files, wrapped
from aegis_migrate.playbook import parse
from aegis_migrate.playbook.model import Playbook
from aegis_migrate.schema.history import History
from aegis_migrate.schema.modes import mode_of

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
    with Database(dsn) as db:
        others = rewrap.roots_if_reachable(db) - set(made.fingerprints)
    if others:
        log.warning(
            "This database's keys are wrapped under another root key, %s, and this one can't "
            "open them. Point keys.root at that one; `keys rewrap` can then replace it.",
            ", ".join(sorted(others)),
        )
        return
    if out and made.file:
        output.say(f"Next: have {source} give the text of {out}, then delete that file.")
    output.say(
        "Back it up, apart from the database's backups: without it, no value can be read."
        + (f"\nA backup that outlives the HSM: {export}, kept offline." if hsm else "")
    )
    if mode_of(loaded).uses_extension:
        output.say(f"Next, make the file that each database host needs: {export}")
    else:
        output.say(f"Next: give it to the application, and run {output.command(loaded, 'plan')}")


def export(
    file: Annotated[Path, typer.Argument(metavar="FILE", help="Outside the data directory.")],
    playbook: PlaybookPath = DEFAULT_PLAYBOOK,
    dsn: Dsn = "",
    add: Annotated[
        bool, typer.Option("--add", help="If FILE exists, append the keys that it lacks.")
    ] = False,
) -> None:
    """Write the root key, unwrapped and with mode 0600, for a database host.

    Run it there as the server's user, or copy the file there. It needs no database.
    """
    copied = root_files.copy(root.load(parse.load(playbook).root), file, add=add)
    names = ", ".join(copied.fingerprints)
    output.say(f"{done(copied.is_written)}: {file} holds the root key {names}.")
    output.say(
        "Each database host needs that file, with mode 0600 and the server's user as its owner.\n"
        "Next, unless the server reads it already, as a superuser and with its path there:\n"
        "  LOAD 'pg_aegis';\n"  # before version 17, ALTER SYSTEM needs it to know the setting
        f"  ALTER SYSTEM SET pg_aegis.key_file = {literal(str(file.absolute()))};\n"
        "  SELECT pg_reload_conf();"
    )


def rewrap_keys(
    playbook: PlaybookPath = DEFAULT_PLAYBOOK,
    dsn: Dsn = "",
    new_root: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Write a new root key, and the present ones, to FILE."),
    ] = None,
    new_master: Annotated[
        Path | None,
        typer.Option(
            metavar="PLAYBOOK",
            help="Only wrap the same root key anew, for the HSM and file that PLAYBOOK names.",
        ),
    ] = None,
    yes: Yes = False,
) -> None:
    """Change the root key or the master key. No value is re-encrypted, and no query fails.

    With neither option, it wraps the database's keys under the first root key in keys.root.
    """
    if new_root and new_master:
        raise UsageError("Give --new-root or --new-master, not both.", "Do one after the other.")
    if new_master:
        _under_new_master(parse.load(playbook), dsn, parse.load(new_master))
        return
    with connect(playbook, dsn) as (db, loaded, keys):
        keyring, history = keys.current(db), History(db, loaded)
        chosen = rewrap.choose_root(keyring, history, new_root)
        new = chosen.fingerprints[0]
        if chosen.is_written:
            output.say(f"Wrote the new root key {new} to {new_root}.")
        old = ", ".join(sorted({row.root_fingerprint for row in keyring.rows} - {new}))
        if not old:
            output.say(
                f"Already done: every key is wrapped under the root key {new}, the first in "
                f"{new_root or loaded.root.source}.\n"
                f"For another: {command(loaded, 'rewrap', '--new-root', 'NEW_FILE')}"
            )
            return
        rewrap.require_everywhere(db, loaded, keyring, chosen, partial(command, loaded))
        output.confirm(
            yes,
            f"Move every key from the root key {old} to {new}? An application, playbook or host "
            f"that lacks {new} will no longer open them.",
        )
        count = rewrap.under_root(db, keyring, history, chosen.roots[0])
    output.say(
        f"Done: {count} keys are now wrapped under the root key {new}.\n"
        f"Next: once every standby has caught up, take {old} out of keys.root and off the hosts. "
        "Keep a copy for as long as the backups from before now."
    )


def _under_new_master(playbook: Playbook, dsn: str, other: Playbook) -> None:
    copied, master = rewrap.under_master(playbook, other)
    output.say(
        f"{done(copied.is_written)}: {copied.file} holds the root key "
        f"{', '.join(copied.fingerprints)}, wrapped by {master}. The database needs no change.\n"
        f"Next: back it up, and use keys.root from {other.path} in every playbook. "
        "Do the same for any root key that is kept for old backups. Only then destroy "
        f"{playbook.root.source} and any old master key."
    )
    if copied.is_written:
        with Database(dsn) as db:
            rewrap.record_master(db, History(db, playbook), copied.fingerprints, master)
