"""Steering the workers on every host while they run."""

from typing import Annotated

import typer

from aegis_migrate.cli import output
from aegis_migrate.cli.options import DEFAULT_PLAYBOOK, Dsn, PlaybookPath, open_session
from aegis_migrate.engine import throttle as controls
from aegis_migrate.errors import UsageError
from aegis_migrate.migration import prechecks
from aegis_migrate.migration.session import Session


def pause(playbook: PlaybookPath = DEFAULT_PLAYBOOK, dsn: Dsn = "") -> None:
    """Make every worker wait after its batch, until `resume`. Dual-write goes on."""
    with open_session(playbook, dsn) as session:
        _require_work(session, "pause")
        controls.set_paused(session.db, session.state.name, True)
        session.history.record("pause")
        output.say(f"Paused, on every host.\nNext: {output.command(session.playbook, 'resume')}")


def resume(playbook: PlaybookPath = DEFAULT_PLAYBOOK, dsn: Dsn = "") -> None:
    """Let paused workers go on."""
    with open_session(playbook, dsn) as session:
        _require_work(session, "resume")
        controls.set_paused(session.db, session.state.name, False)
        session.history.record("resume")
        in_playbook = session.playbook.backfill.max_rows_per_second
        if rate := controls.in_force(session.db, session.state.name, in_playbook)[1]:
            lift = output.command(session.playbook, "throttle 0")
            output.say(f"A rate limit of {rate:,.10g} rows a second stays. `{lift}` lifts it.")
        output.say(f"Resumed.\nNext: {output.command(session.playbook, 'status --watch')}")


def throttle(
    rows_per_second: Annotated[
        float, typer.Argument(help="Over all workers together; 0 lifts the limit.")
    ],
    playbook: PlaybookPath = DEFAULT_PLAYBOOK,
    dsn: Dsn = "",
) -> None:
    """Set the rate limit. It stands until it is set again, here or by an edit of the playbook."""
    with open_session(playbook, dsn) as session:
        _require_work(session, "throttle")
        set_rate_limit(session, rows_per_second)
        if controls.in_force(session.db, session.state.name, None)[0]:
            resume = output.command(session.playbook, "resume")
            output.say(f"The workers are still paused. `{resume}` goes on.")
        limit = f"{rows_per_second:,.10g} rows a second" if rows_per_second else "lifted"
        output.say(
            f"Rate limit: {limit}.\nNext: {output.command(session.playbook, 'status --watch')}"
        )


def _require_work(session: Session, command: str) -> None:
    if not session.state.born:
        prechecks.require_phase(session.state, 1, command)


def set_rate_limit(session: Session, rows_per_second: float) -> None:
    if rows_per_second != 0 and not 0.01 <= rows_per_second <= 1e9:
        raise UsageError(
            f"{rows_per_second:g} rows a second is no rate limit.",
            "Give a number from 0.01 to 1000000000, or 0 for none. `pause` stops the workers.",
        )
    in_playbook = session.playbook.backfill.max_rows_per_second
    controls.set_rate_limit(session.db, session.state.name, rows_per_second or None, in_playbook)
    session.history.record("throttle", rows_per_second=rows_per_second)
