"""Replacing the root key, or the master key that wraps it."""

import logging
from pathlib import Path
from typing import Annotated

import typer

from aegis_migrate.cli import output
from aegis_migrate.cli.keys.shared import command, open_keys
from aegis_migrate.cli.options import DEFAULT_PLAYBOOK, Dsn, PlaybookPath, Yes
from aegis_migrate.errors import GateError, UsageError
from aegis_migrate.keyadmin import key_rewrap
from aegis_migrate.keyadmin.key_session import KeySession, if_reachable
from aegis_migrate.keys import root, root_files, rows, wrapped
from aegis_migrate.playbook import parse

log = logging.getLogger(__name__)


def rewrap(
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
        _under_new_master(playbook, dsn, new_master)
        return
    with open_keys(playbook, dsn) as session:
        roots = key_rewrap.current_roots(session)
        if not session.keyring.rows:
            raise GateError("This database has no keys to rewrap.", "Check the connection.")
        if new_root:
            made = root_files.extend(new_root, session.playbook.root.hsm, roots)
            roots = made.roots
            if made.is_written:
                session.history.record("keys rewrap begun", new_root=made.fingerprints[0])
                output.say(f"Wrote the new root key {made.fingerprints[0]} to {new_root}.")
        _under_new_root(session, roots[0], new_root, yes)


def _under_new_root(session: KeySession, key: bytes, file: Path | None, yes: bool) -> None:
    new, old = root.fingerprint(key), ", ".join(key_rewrap.others_in_use(session, key))
    if not old:
        output.say(
            f"Already done: every key is wrapped under the root key {new}, the first in "
            f"{file or session.playbook.root.source}.\n"
            f"For another: {command(session, 'rewrap', '--new-root', 'NEW_FILE')}"
        )
        return
    _require_everywhere(session, key, file)
    if unlisted := key_rewrap.unlisted_replicas(session):
        log.warning("%d connected replicas are not in cutover.replicas: not checked.", unlisted)
    output.confirm(
        yes,
        f"Move every key from the root key {old} to {new}? An application, playbook or host "
        f"that lacks {new} will no longer open them.",
    )
    count = key_rewrap.rewrap(session, key)
    output.say(
        f"Done: {count} keys are now wrapped under the root key {new}.\n"
        f"Next: once every standby has caught up, take {old} out of keys.root and off the hosts. "
        "Keep a copy for as long as the backups from before now."
    )


def _require_everywhere(session: KeySession, key: bytes, file: Path | None) -> None:
    """The playbook comes first, so that the rows are never under a key that it can't give."""
    problems, steps = key_rewrap.unready_hosts(session, key), []
    if file and key not in session.keys.roots:
        problems.insert(0, "The playbook: keys.root does not give it.")
        steps += [
            f"Back up {file}.",
            f"Have keys.root give the new key and then the old, as {file} does: in every playbook "
            "of this database, and for every application that seals values itself.",
        ]
    if not problems:
        return
    if key_rewrap.has_extension(session):
        steps.append(
            "On the primary and every standby, add it to the server's root keys. For a "
            f"pg_aegis.key_file: {command(session, 'export', '--add', 'KEY_FILE')}"
        )
    steps.append(f"Run: {command(session, 'rewrap')}")
    raise GateError(
        f"Nothing is rewrapped yet, since the root key {root.fingerprint(key)} is not everywhere."
        + "".join(f"\n- {problem}" for problem in problems),
        "\n".join(f"{number}. {step}" for number, step in enumerate(steps, start=1)),
    )


def _under_new_master(playbook: Path, dsn: str, other: Path) -> None:
    loaded, target = parse.load(playbook), parse.load(other).root
    source, file = loaded.root.source, target.source
    is_new_file = file.kind == "file" and (
        source.kind != "file" or source.path.resolve() != file.path.resolve()
    )
    if target.hsm is None or not is_new_file:
        raise UsageError(
            f"keys.root in {other} must name an HSM, and a new file for the wrapped root key.",
            "Copy the playbook, and change both. `keys export` writes the root key in the clear.",
        )
    done = root_files.copy(root.load(loaded.root), file.path, target.hsm)
    master = wrapped.describe(target.hsm)
    output.say(
        f"{'Done' if done.is_written else 'Already done'}: {file.path} holds the root key "
        f"{', '.join(done.fingerprints)}, wrapped by {master}. The database needs no change.\n"
        f"Next: back it up, and use keys.root from {other} in every playbook. "
        f"Do the same for any root key that is kept for old backups. Only then destroy {source} "
        "and any old master key."
    )
    with if_reachable(loaded, dsn) as session:
        if done.is_written and session and rows.fetch(session.db):
            session.history.record(
                "keys rewrap --new-master", roots=done.fingerprints, master=master
            )
        elif done.is_written:
            log.warning("No database with keys was reached, so no history records this.")
