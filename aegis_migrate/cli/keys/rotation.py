"""Replacing a data key's version, finding its columns, and deleting the legacy secrets."""

from dataclasses import replace
from functools import partial
from typing import Annotated

import typer

from aegis_migrate.ciphers.envelope import FORMATS
from aegis_migrate.cli import output, progress
from aegis_migrate.cli.keys.shared import Cipher, KeyName, command, connect, done
from aegis_migrate.cli.options import DEFAULT_PLAYBOOK, Dsn, LogJson, PlaybookPath, Workers, Yes
from aegis_migrate.keyadmin import columns, grants, locate, lookup_rotation, reencrypt, retire
from aegis_migrate.schema import state_store
from aegis_migrate.schema.history import History
from aegis_migrate.wording import counted

Leave = Annotated[
    list[str] | None,
    typer.Option(
        "--leave",
        metavar="SCHEMA.TABLE",
        help="Pass over this table, which is in no migration; may be repeated.",
    ),
]


def rotate(
    name: KeyName,
    playbook: PlaybookPath = DEFAULT_PLAYBOOK,
    dsn: Dsn = "",
    cipher: Cipher = None,
    lookup: Annotated[
        bool,
        typer.Option(
            "--lookup",
            help="Also draw a new lookup key.",
        ),
    ] = False,
    yes: Yes = False,
) -> None:
    """Add a version for new writes, with the same roles. Old values go on reading."""
    with connect(playbook, dsn) as (db, loaded, keys):
        keyring, history = keys.current(db), History(db, loaded)
        if lookup:
            ask = partial(output.confirm, yes)
            row = lookup_rotation.rotate(db, keyring, history, name, cipher, ask)
            output.say(f"{name} has a new lookup key.")
        else:
            row = grants.rotate(db, keyring, history, name, cipher)
    output.say(
        f"New values of {name} are sealed under version {row.version}, which uses "
        f"{FORMATS[row.format].cipher} and is granted to {grants.listed(row.roles)}.\n"
        f"Next: {command(loaded, 'reencrypt', name)}"
    )


def reencrypt_values(
    name: KeyName,
    playbook: PlaybookPath = DEFAULT_PLAYBOOK,
    dsn: Dsn = "",
    workers: Workers = None,
    copies_too: Annotated[
        bool, typer.Option("--copies", help="Also update other tables that hold such values.")
    ] = False,
    leave: Leave = None,
    log_json: LogJson = False,
) -> None:
    """Move the database's values to the key's newest version, online.

    Run it again to resume, or on more hosts to go faster.
    """
    with connect(playbook, dsn) as (db, loaded, keys):
        if len(keys.current(db).verified_versions(name)) == 1:
            rotation = command(loaded, "rotate", name)
            output.say(f"Already done: {name} has one version.\nFor another: {rotation}")
            return
        if workers:
            loaded = replace(loaded, backfill=replace(loaded.backfill, workers=workers))
        with progress.showing(loaded):
            report = reencrypt.run(db, loaded, keys, name, leave or (), copies_too)
        keyring = keys.current(db)
        newest = keyring.newest_row(name)
        if report.migrations:
            moved = counted(report.rows_done, "row")
            output.say(f"Moved {moved} to version {newest.version} of {name}.")
        reencrypt.refuse_leftovers(db, name, report)
    if not report.migrations:
        output.say(f"No known column holds a value under an old version of {name}.")
    for rejected in (row for listing in report.rejected.values() for row in listing.rows):
        output.say(f"{rejected.column}  {rejected.row}  {rejected.cause}")
    reencrypt.refuse_rejects(report)
    leaving = [word for table in leave or () for word in ("--leave", table)]
    for row in keyring.active_versions(name)[:-1]:
        output.say(f"Next: {command(loaded, 'retire', name, row.version, *leaving)}")


def retire_version(
    name: KeyName,
    version: Annotated[int, typer.Argument(metavar="VERSION", help="As `keys list` shows it.")],
    playbook: PlaybookPath = DEFAULT_PLAYBOOK,
    dsn: Dsn = "",
    undo: Annotated[bool, typer.Option("--undo", help="Let the version read again.")] = False,
    leave: Leave = None,
    yes: Yes = False,
    log_json: LogJson = False,
) -> None:
    """Stop an old version from reading, once no column holds it. The key is kept."""
    with connect(playbook, dsn) as (db, loaded, keys):
        keyring = keys.current(db)
        row, which = retire.find(keyring, name, version), f"version {version} of {name}"
        if undo:
            changed = retire.set_retired(db, keyring, History(db, loaded), row, False)
            output.say(f"{done(changed)}: {which} is active.")
            output.say(f"Next: {command(loaded, 'reencrypt', name)}")
            return
        left = ", ".join(leave or ())
        question = f"Any value in {left} under {which} will stop reading. Retire it?"
        ask = partial(output.confirm, yes, question)
        changed = retire.retire(db, loaded, keyring, row, leave or (), ask)
    output.say(
        f"{done(changed)}: {which} is retired. No column that was searched holds it.\n"
        f"If a copy elsewhere needs it: {command(loaded, 'retire', name, version, '--undo')}"
    )


def locate_columns(
    playbook: PlaybookPath = DEFAULT_PLAYBOOK,
    dsn: Dsn = "",
    dropped: Annotated[
        str | None,
        typer.Option(metavar="TABLE", help="Record that this table or its new column was dropped."),
    ] = None,
    yes: Yes = False,
) -> None:
    """Record where a finished migration's columns are, as the catalog or the playbook shows."""
    with connect(playbook, dsn) as (db, loaded, _):
        if dropped is None:
            state = state_store.retry(db, loaded.name, partial(locate.locate, db, loaded))
            for target in state.targets:
                if not target.lost:
                    output.say(f"Done: {target.stable_name} is in {columns.name_of(target)}.")
            columns.refuse_missing([columns.use_of(db, state, state.targets)])
        else:
            missing = locate.missing_columns(db, dropped)
            names = columns.names_of([target for _, target in missing])
            output.confirm(
                yes,
                f"Record that {names} was dropped? If it was only renamed, `keys retire` can make "
                "its values unreadable.",
            )
            locate.declare_dropped(db, History(db, loaded), missing)
            output.say(f"Done: {names} is recorded as dropped.")
    output.say(f"Next: {command(loaded, 'list')}")


def forget_legacy(
    playbook: PlaybookPath = DEFAULT_PLAYBOOK, dsn: Dsn = "", yes: Yes = False
) -> None:
    """Delete this migration's stored pgcrypto secrets. That ends the rollback of `drop`."""
    with connect(playbook, dsn) as (db, loaded, _):
        name = loaded.name
        if not retire.legacy_records(db, state_store.load(db, name)):
            output.say(f"Already done: the database holds no legacy secret of {name}.")
            return
        question = (
            f"Delete the legacy secrets of {name}? That ends the rollback of `drop` for good."
        )
        output.confirm(yes, question, typed=name)
        retire.forget_legacy(db, History(db, loaded), name)
    output.say(
        f"The legacy secrets of {name} are deleted, so `drop` can no longer be rolled back.\n"
        f"Next: {output.command(loaded, 'leftovers')}\n"
        "If it finds nothing, withdraw the passphrase from the application and the database, and "
        "see that nothing fails without it. Destroy your own copies only after that, and once no "
        "backup with the legacy columns is kept."
    )
