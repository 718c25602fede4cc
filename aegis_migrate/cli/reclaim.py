"""Getting the dropped columns' bytes out of the tables."""

from typing import Annotated

import typer
from rich.filesize import decimal as size

from aegis_migrate.cli import output
from aegis_migrate.cli.options import (
    DEFAULT_PLAYBOOK,
    DryRun,
    Dsn,
    LogJson,
    PlaybookPath,
    Yes,
    open_session,
)
from aegis_migrate.errors import GateError
from aegis_migrate.migration import prechecks
from aegis_migrate.migration.session import Session
from aegis_migrate.playbook import durations
from aegis_migrate.reclaim import rewriting as rewrites
from aegis_migrate.reclaim import statistics
from aegis_migrate.reclaim.rewriting import Rewrite

# The sample's copy writes no WAL and waits for no disk. The real one does both.
_SLOWER = 4
_REMAIN = "Any old values that ANALYZE sampled remain in pg_statistic and pg_statistic_ext_data."
_NOT_PERMITTED = "Only a superuser or the database's owner can rewrite those."


def reclaim(
    playbook: PlaybookPath = DEFAULT_PLAYBOOK,
    dsn: Dsn = "",
    vacuum_full: Annotated[
        bool,
        typer.Option(
            "--vacuum-full",
            help="Where pg_repack can't be used, use VACUUM FULL, which blocks reads and writes.",
        ),
    ] = False,
    dry_run: DryRun = False,
    yes: Yes = False,
    log_json: LogJson = False,
) -> None:
    """After the drop, rewrite the tables: free the space, and remove the old ciphertext."""
    with open_session(playbook, dsn) as session:
        prechecks.require_phase(session.state, 5, "reclaim")
        planned = rewrites.plan(session)
        has_statistics = not rewrites.statistics_are_clear(session)
        will_clear = has_statistics and statistics.may_rewrite(session.db)
        if dry_run:
            _show(session, planned, has_statistics, will_clear)
            return
        for each in planned:
            output.say(_describe(each))
        if will_clear:
            output.say(_describe_statistics(session))
        offline = [each for each in planned if each.offline_because]
        if offline and not vacuum_full:
            raise GateError(
                f"{offline[0].relation} can't be rewritten online: {offline[0].offline_because}.",
                "Nothing was changed. Mend that, or accept the lock with "
                f"`{output.command(session.playbook, 'reclaim --vacuum-full')}`.",
            )
        if planned:
            blocking = ", blocking all their queries meanwhile" if offline else ""
            output.confirm(yes, f"Rewrite these tables, one at a time{blocking}?")
        elif will_clear:
            output.confirm(yes, "Rewrite the statistics catalogs?")
        freed = rewrites.run(session, planned)
        happened = f"Reclaimed {size(freed)}:" if planned else "Already done:"
        output.say(f"{happened} the tables' files no longer hold the old ciphertext.")
        _clear_statistics(session)
        output.say(
            "Next: WAL archives and backups hold it until they expire. Once no rollback is wanted, "
            f"run `{output.command(session.playbook, 'keys forget-legacy')}`."
        )


def _show(session: Session, planned: list[Rewrite], has_statistics: bool, will_clear: bool) -> None:
    for each in planned:
        output.say(f"-- {_describe(each)}")
        if each.offline_because:
            output.say(f"-- That needs --vacuum-full, since {each.offline_because}.")
        output.say(f"{each.statement};" if each.offline_because else f"-- {each.statement}")
    if will_clear:
        output.say(f"-- {_describe_statistics(session)}")
        output.say(statistics.SCRIPT)
    elif has_statistics:
        output.say(f"-- {_REMAIN} {_NOT_PERMITTED}")
    elif not planned:
        output.say("-- Nothing to do.")


def _clear_statistics(session: Session) -> None:
    again = f"run `{output.command(session.playbook, 'reclaim')}` again"
    try:
        is_clear = rewrites.clear_statistics(session)
    except statistics.NotCleared as why:
        output.say(f"{_REMAIN} {why} Then {again}.")
        return
    if is_clear:
        output.say("The statistics catalogs hold none of it either.")
        return
    budget = max(1, round(session.playbook.cutover.lock_timeout * 1000))
    output.say(f"{_REMAIN} {_NOT_PERMITTED} Have one run this, in this database:")
    output.say(f"    SET lock_timeout = '{budget}ms';")
    output.say(f"    {statistics.SCRIPT}")
    output.say(f"It holds up the planning of queries while it runs. To check the result, {again}.")


def _describe_statistics(session: Session) -> str:
    budget = durations.show(session.playbook.cutover.lock_timeout)
    return (
        "pg_statistic and pg_statistic_ext_data, where ANALYZE put samples of the old values: "
        f"VACUUM FULL locks each for at most {budget}, while queries in this database wait to be "
        "planned."
    )


def _describe(rewrite: Rewrite) -> str:
    time = "a time that this role could not measure (that takes a temporary table of its rows)"
    if rewrite.seconds is not None:
        least, most = (durations.show(rewrite.seconds * factor) for factor in (1, _SLOWER))
        time = f"{least} to {most}, going by a sample"
    how = (
        "VACUUM FULL locks out reads and writes"
        if rewrite.offline_because
        else "pg_repack works online"
    )
    return (
        f"{rewrite.relation} ({size(rewrite.bytes_now)}): {how} for {time}. "
        f"It needs about {size(rewrite.bytes_after)} of free disk, and as much for WAL."
    )
