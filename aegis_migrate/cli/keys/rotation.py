"""A data key's turn-over: rotate, reencrypt, retire. And the end of the legacy secrets."""

from dataclasses import replace
from typing import Annotated

import typer

from aegis_migrate.ciphers.envelope import FORMATS
from aegis_migrate.cli import output, progress
from aegis_migrate.cli.keys.shared import Cipher, KeyName, command, open_keys
from aegis_migrate.cli.options import DEFAULT_PLAYBOOK, Dsn, LogJson, PlaybookPath, Workers, Yes
from aegis_migrate.engine.convert import BAD_SEAL
from aegis_migrate.engine.rejects import Listing
from aegis_migrate.errors import GateError
from aegis_migrate.keyadmin import key_grants, key_locate, key_reencrypt, key_retire
from aegis_migrate.keyadmin.key_columns import Copy
from aegis_migrate.keyadmin.key_session import KeySession, versions_of

Leave = Annotated[
    list[str] | None,
    typer.Option(
        "--leave",
        metavar="SCHEMA.TABLE",
        help="Pass over this table, which is in no migration; may be repeated.",
    ),
]


def rotate(
    name: KeyName, playbook: PlaybookPath = DEFAULT_PLAYBOOK, dsn: Dsn = "", cipher: Cipher = None
) -> None:
    """Add a version for new writes, with the same roles. Old values go on reading."""
    with open_keys(playbook, dsn) as session:
        row = key_grants.rotate(session, name, cipher)
    output.say(
        f"New values of {name} are sealed under version {row.version}, which uses "
        f"{FORMATS[row.format].cipher} and is granted to {key_grants.listed(row.roles)}.\n"
        f"Next: {command(session, 'reencrypt', name)}"
    )


def reencrypt(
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
    """Move every migrated column's values to the key's newest version, online.

    Run it again to resume, or on more hosts to go faster.
    """
    with open_keys(playbook, dsn, workers) as session:
        if len(versions_of(session.keyring, name)) == 1:
            rotation = command(session, "rotate", name)
            output.say(f"Already done: {name} has one version.\nFor another: {rotation}")
            return
        session.retry(lambda: key_locate.follow_playbook(session))
        copies = key_reencrypt.copies_to_do(session, name, leave or ())
        doing = [each for each in copies if not each.is_view and (copies_too or each.has_our_check)]
        migrations = key_reencrypt.migrations(session, name, doing)
        reports = [_reencrypt_migration(session, each, name, doing) for each in migrations]
        newest = session.keyring.newest_row(name)
        older = [row for row in session.keyring.versions(name) if not row.retired_at][:-1]
        if migrations:
            rows = sum(report.rows_done for report in reports)
            output.say(f"Moved {rows:,} rows to version {newest.version} of {name}.")
        key_reencrypt.refuse_leftovers(session.db, name, [c for c in copies if c not in doing])
    if not migrations:
        output.say(f"No known column uses {name}. Values elsewhere are yours to seal anew.")
    _refuse_rejects([report.rejected for report in reports])
    leaving = [word for table in leave or () for word in ("--leave", table)]
    for row in older:
        output.say(f"Next: {command(session, 'retire', name, row.version, *leaving)}")


def _reencrypt_migration(
    session: KeySession, migration: str, key: str, copies: list[Copy]
) -> key_reencrypt.Report:
    playbook = replace(session.playbook, name=migration)
    with (
        KeySession(playbook, session.db.dsn, roots=session.keys.roots) as its_own,
        progress.showing(session.playbook),
    ):
        report = key_reencrypt.run(its_own, key, copies, migration == session.playbook.name)
    session.db.close()  # it lay idle, perhaps for hours or through a failover
    return report


def _refuse_rejects(listings: list[Listing]) -> None:
    if not (total := sum(listing.total for listing in listings)):
        return
    for row in (row for listing in listings for row in listing.rows):
        output.say(f"{row.column}  {row.row}  {row.cause}")
    remedy = "Write those rows anew, and run this again."
    if any(BAD_SEAL in listing.causes for listing in listings):
        remedy += (
            " A value does not open if it is damaged, if its version is retired, or if it was "
            "sealed with associated data, which only its writer knows."
        )
    raise GateError(f"{total:,} values stay under an old version.", remedy)


def retire(
    name: KeyName,
    version: Annotated[int, typer.Argument(metavar="VERSION", help="As `keys list` shows it.")],
    playbook: PlaybookPath = DEFAULT_PLAYBOOK,
    dsn: Dsn = "",
    undo: Annotated[bool, typer.Option("--undo", help="Let the version read again.")] = False,
    leave: Leave = None,
    yes: Yes = False,
    log_json: LogJson = False,
) -> None:
    """Stop an old version from reading, once no known column holds it. The key is kept."""
    with open_keys(playbook, dsn) as session:
        row, which = key_retire.find(session, name, version), f"version {version} of {name}"
        if undo:
            changed = key_retire.reinstate(session, row)
            output.say(f"{'Done' if changed else 'Already done'}: {which} is active.")
            output.say(f"Next: {command(session, 'reencrypt', name)}")
            return
        key_retire.refuse_newest(session, row)
        session.retry(lambda: key_locate.follow_playbook(session))
        if leave and not row.retired_at:
            output.confirm(
                yes, f"Any value in {', '.join(leave)} under {which} will stop reading. Retire it?"
            )
        changed = key_retire.retire(session, row, leave or ())
    output.say(
        f"{'Done' if changed else 'Already done'}: {which} is retired. No known column holds it.\n"
        f"If a copy elsewhere needs it: {command(session, 'retire', name, version, '--undo')}"
    )


def forget_legacy(
    playbook: PlaybookPath = DEFAULT_PLAYBOOK, dsn: Dsn = "", yes: Yes = False
) -> None:
    """Delete this migration's stored pgcrypto secrets. That ends the rollback of `drop`."""
    with open_keys(playbook, dsn) as session:
        name = session.state.name
        if not key_retire.legacy_records(session, session.state):
            output.say(f"Already done: the database holds no legacy secret of {name}.")
            return
        question = (
            f"Delete the legacy secrets of {name}? That ends the rollback of `drop` for good."
        )
        output.confirm(yes, question, typed=name)
        key_retire.forget_legacy(session)
    output.say(
        f"The legacy secrets of {name} are deleted, so `drop` can no longer be rolled back.\n"
        "Next: destroy your own copies, once no backup with the legacy columns is kept."
    )
