"""Listing and making data keys, and saying who may use them."""

import logging
from dataclasses import asdict
from typing import Annotated

import typer

from aegis_migrate.ciphers.envelope import FORMATS
from aegis_migrate.cli import output
from aegis_migrate.cli.keys.shared import Cipher, KeyName, command, connect, done
from aegis_migrate.cli.options import DEFAULT_PLAYBOOK, AsJson, Dsn, PlaybookPath
from aegis_migrate.database.quoting import literal
from aegis_migrate.errors import UsageError
from aegis_migrate.keyadmin import grants, inventory
from aegis_migrate.keys.rows import KeyRow
from aegis_migrate.playbook.model import LOOKUPS, Playbook
from aegis_migrate.schema.history import History
from aegis_migrate.schema.modes import mode_of

log = logging.getLogger(__name__)

Roles = Annotated[list[str], typer.Argument(metavar="ROLE...", help="Database roles.")]


def list_keys(
    playbook: PlaybookPath = DEFAULT_PLAYBOOK, dsn: Dsn = "", as_json: AsJson = False
) -> None:
    """Show each key's versions, ages and roles. It needs no root key."""
    with connect(playbook, dsn) as (db, _, _):
        found = inventory.take(db)
    if as_json:
        output.say_json(asdict(found))
        return
    if not found.root_fingerprints:
        output.say("This database has no keys. `add-columns` or `keys create` makes the first.")
        return
    for key in found.keys:
        users = ", ".join(key.columns) or "no known column"
        output.say(f"{key.name}, {f'with {key.lookup} lookup, ' * bool(key.lookup)}for {users}")
        width = max(len(each.cipher) for each in key.versions)
        for each in key.versions:
            output.say(
                f"  version {each.version:<3} {each.status:<8} {each.cipher:<{width}} "
                f"{each.age_days:>4} days old  {grants.listed(each.roles)}"
            )
    if found.legacy_records:
        output.say(f"Legacy secrets: {', '.join(found.legacy_records)}")
    output.say(f"Root key: {', '.join(found.root_fingerprints)}")
    for warning in found.warnings:
        log.warning("%s", warning)


def _known_normaliser(lookup: str | None) -> str | None:
    if lookup is not None and lookup not in LOOKUPS:
        raise UsageError(f"There is no lookup {lookup}.", f"There are: {', '.join(LOOKUPS)}.")
    return lookup


def create(
    name: KeyName,
    playbook: PlaybookPath = DEFAULT_PLAYBOOK,
    dsn: Dsn = "",
    roles: Annotated[
        list[str] | None,
        typer.Option(
            "--role", metavar="ROLE", help="Who may use it; may be repeated. Default: this role."
        ),
    ] = None,
    cipher: Cipher = None,
    lookup: Annotated[
        str | None,
        typer.Option(
            "--lookup",
            metavar="LOOKUP",
            callback=_known_normaliser,
            help="Give each value a tag to search by: exact or caseless.",
        ),
    ] = None,
) -> None:
    """Make a data key, for values that no playbook covers."""
    with connect(playbook, dsn) as (db, loaded, keys):
        row, is_new = grants.create(
            db, keys.current(db), History(db, loaded), name, cipher, roles or (), lookup
        )
    use = f"in SQL: aegis_encrypt($1, {literal(name)})"
    if not mode_of(loaded).uses_extension:
        use = f"in the application: Client.encrypt(value, {name!r})"
    output.say(
        f"{done(is_new)}: the key {name} uses {FORMATS[row.format].cipher}"
        f"{f' with {row.lookup} lookup' * bool(row.lookup)}, "
        f"and is granted to {grants.listed(row.roles)}.\n"
        f"Next, {use}"
    )


def grant(
    name: KeyName, roles: Roles, playbook: PlaybookPath = DEFAULT_PLAYBOOK, dsn: Dsn = ""
) -> None:
    """Let roles seal and read with every version of a key, from their next statement."""
    with connect(playbook, dsn) as (db, loaded, keys):
        _say_roles(loaded, *grants.grant(db, keys.current(db), History(db, loaded), name, roles))


def revoke(
    name: KeyName, roles: Roles, playbook: PlaybookPath = DEFAULT_PLAYBOOK, dsn: Dsn = ""
) -> None:
    """Take a key from roles. Their open sessions lose it at the next statement."""
    with connect(playbook, dsn) as (db, loaded, keys):
        _say_roles(loaded, *grants.revoke(db, keys.current(db), History(db, loaded), name, roles))


def _say_roles(loaded: Playbook, row: KeyRow, changed: bool) -> None:
    output.say(
        f"{done(changed)}: the key {row.name} is granted to "
        f"{grants.listed(row.roles)}.\nNext: {command(loaded, 'list')}"
    )
