"""Getting the dropped columns' bytes out of the tables."""

from typing import Annotated

import typer
from rich.filesize import decimal as size

from aegis_migrate.cli import output
from aegis_migrate.cli.options import DEFAULT_PLAYBOOK, DryRun, Dsn, LogJson, PlaybookPath, Yes
from aegis_migrate.database.connection import Database
from aegis_migrate.errors import GateError
from aegis_migrate.keys import rows
from aegis_migrate.playbook import durations, parse
from aegis_migrate.playbook.model import Playbook
from aegis_migrate.reclaim import rewriting, statistics
from aegis_migrate.reclaim.rewriting import Plan, Rewrite
from aegis_migrate.schema.state import State

# The sample's copy writes no WAL and waits for no disk. The real one does both.
_SLOWER = 4
_REMAIN = "Any old values that ANALYZE sampled remain in pg_statistic and pg_statistic_ext_data."
_NOT_PERMITTED = "Rewriting those takes the database's owner."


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
    loaded = parse.load(playbook)
    if all(column.type for column in loaded.columns):
        output.say("-- Nothing to do: these columns were born sealed, and left nothing behind.")
        return
    with Database(dsn) as db:
        plan = rewriting.plan(db, loaded)
        if dry_run:
            _show(loaded, plan)
            return
        for each in plan.rewrites:
            output.say(_describe(each))
        if plan.clears_statistics:
            output.say(_describe_statistics(loaded))
        if not vacuum_full:
            plan.refuse_offline(output.command(loaded, "reclaim --vacuum-full"))
        if plan.rewrites:
            blocking = ", blocking all their queries meanwhile" if plan.offline else ""
            output.confirm(yes, f"Rewrite these tables, one at a time{blocking}?")
        elif plan.clears_statistics:
            output.confirm(yes, "Rewrite the statistics catalogs?")
        freed, state = rewriting.run(db, loaded, plan)
        happened = f"Reclaimed {size(freed)}:" if plan.rewrites else "Already done:"
        output.say(f"{happened} the tables' files no longer hold the old ciphertext.")
        _clear_statistics(db, loaded, state)
        output.say("Next: WAL archives and backups hold it until they expire.")
        records = {target.record for target in state.targets if target.source.has_secrets}
        if any(row.name in records and row.is_legacy_record for row in rows.fetch(db)):
            forget = output.command(loaded, "keys forget-legacy")
            output.say(f"Once no rollback is wanted, run `{forget}`.")


def _show(playbook: Playbook, plan: Plan) -> None:
    for each in plan.rewrites:
        output.say(f"-- {_describe(each)}")
        if each.offline_because:
            output.say(f"-- That needs --vacuum-full, since {each.offline_because}.")
        output.say(f"{each.statement};" if each.offline_because else f"-- {each.statement}")
    if plan.clears_statistics:
        output.say(f"-- {_describe_statistics(playbook)}")
        output.say(statistics.SCRIPT)
    elif plan.has_statistics:
        output.say(f"-- {_REMAIN} {_NOT_PERMITTED}")
    elif not plan.rewrites:
        output.say("-- Nothing to do.")


def _clear_statistics(db: Database, playbook: Playbook, state: State) -> None:
    again = f"run `{output.command(playbook, 'reclaim')}` again"
    try:
        is_clear = rewriting.clear_statistics(db, playbook, state)
    except statistics.NotCleared as why:
        raise GateError(f"{_REMAIN} {why}", f"Then {again}.") from None
    if not is_clear:
        budget = max(1, round(playbook.cutover.lock_timeout * 1000))
        raise GateError(
            f"{_REMAIN} {_NOT_PERMITTED}",
            "Have that role run this in this database. It holds up the planning of queries.\n"
            f"    SET lock_timeout = '{budget}ms';\n    {statistics.SCRIPT}\nThen {again}.",
        )
    output.say("The statistics catalogs hold none of it either.")


def _describe_statistics(playbook: Playbook) -> str:
    budget = durations.show(playbook.cutover.lock_timeout)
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
