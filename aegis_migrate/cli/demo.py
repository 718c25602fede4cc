"""A whole migration to watch, on a throwaway server."""

import shlex
import shutil
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from aegis_migrate.cli import output, progress
from aegis_migrate.errors import AegisMigrateError
from aegis_migrate.wording import counted

if TYPE_CHECKING:
    from aegis_migrate.sandbox.demo.stage import Stage
    from aegis_migrate.sandbox.demo.story import Outcome


def demo(
    rows: Annotated[
        int, typer.Option(min=100, max=5_000_000, metavar="N", help="Players in the table.")
    ] = 100_000,
    keep: Annotated[
        bool, typer.Option("--keep", help="Stop in phase 5, and leave the database running.")
    ] = False,
) -> None:
    """Watch a live table go through all five phases and back, on a throwaway PostgreSQL."""
    from aegis_migrate.sandbox.common import without_step_logs
    from aegis_migrate.sandbox.demo import story
    from aegis_migrate.sandbox.demo.stage import Stage
    from aegis_migrate.sandbox.server import Server

    output.log.info("Starting a throwaway PostgreSQL.")
    try:
        settings = {"shared_preload_libraries": "pg_stat_statements"}  # for the `readers` gate
        with without_step_logs(), Server(settings=settings) as server:
            stage = Stage(server, story.pause_for(rows))
            outcome = story.play(stage, rows, progress.showing, and_back=not keep)
            _report(outcome)
            if keep:
                _say_how_to_play(stage)
                server.keep = True  # only now, so that an interrupted demo leaves nothing
    except KeyboardInterrupt:
        raise AegisMigrateError("Stopped. The demo's server and files are removed.") from None
    if outcome.wrong_rows or outcome.problems:
        listed = "".join(f"\n  {count:,} x {what}" for what, count in outcome.problems.items())
        raise AegisMigrateError(
            f"The demo failed: {outcome.wrong_rows:,} wrong rows, and "
            f"{outcome.problems.total():,} failed or wrong queries.{listed}",
            "That is a bug in aegis-migrate. Please report it, with this output.",
        )
    if not keep:
        output.say("\nThe server is removed; --keep would leave it to play with.")
        output.say("Next: `aegis-migrate init` writes a playbook for a table of your own.")
        output.say("Deploy your application's new version once `aegis-migrate run` has ended.")


def _report(outcome: "Outcome") -> None:
    output.say(f"\n{'Step':<14}{'Took':>9}{'Queries':>10}{'Errors':>8}{'Longest query':>15}")
    for stage in dict.fromkeys(query.stage for query in outcome.queries):
        queries = [query for query in outcome.queries if query.stage == stage]
        took = f"{outcome.seconds[stage]:.2f} s" if stage in outcome.seconds else ""
        errors = sum(query.problem is not None for query in queries)
        longest = max(query.seconds for query in queries) * 1000
        output.say(f"{stage:<14}{took:>9}{len(queries):>10,}{errors:>8,}{longest:>12.1f} ms")
    output.say(f"\n{'':<34}{'pgcrypto':>11}{'AEGIS':>11}")
    for label, before, after in _comparison(outcome):
        output.say(f"{label:<34}{before:>11}{after:>11}")
    output.say("* Worked out from the scan's speed, since such a search decrypts every row.")
    for title, query, answer in outcome.exhibits:
        output.say(f"\n{title}:\n=> {query};\n{answer}")
    rate = outcome.rows_filled / outcome.seconds["backfill"]
    longest = max(query.seconds for query in outcome.queries) * 1000
    output.say(
        f"\nBack-fill:   {outcome.rows_filled:,} rows at {rate:,.0f} rows/s, "
        f"three columns each, {counted(outcome.workers, 'worker')}, beside the application\n"
        f"Application: {len(outcome.queries):,} queries, {outcome.problems.total():,} errors, "
        f"longest wait {longest:.1f} ms\n"
        f"Check:       {outcome.after.rows:,} rows read back, {outcome.wrong_rows:,} wrong"
    )


def _comparison(outcome: "Outcome") -> list[tuple[str, str, str]]:
    from aegis_migrate.sandbox.demo.story import AFTER, BEFORE

    def latency(label: str, *actions: str) -> tuple[str, str, str]:
        old, new = (outcome.median_seconds(stage, *actions) * 1000 for stage in (BEFORE, AFTER))
        return label, f"{old:.2f} ms", f"{new:.2f} ms"

    def megabytes(size: int) -> str:
        return f"{size / 1e6:,.1f} MB"

    old, new = outcome.before, outcome.after
    return [
        (
            "Profiles decrypted in a second",
            f"{old.rows_read_per_second:,.0f}",
            f"{new.rows_read_per_second:,.0f}",
        ),
        latency("The application's median read", "read"),
        latency("Its median write, with the commit", "update", "insert"),
        (
            "Its median search by e-mail",
            f"{old.rows / old.rows_read_per_second * 1000:,.0f} ms*",
            f"{outcome.median_seconds(AFTER, 'search') * 1000:.2f} ms",
        ),
        ("A stored profile", f"{old.value_bytes:.0f} bytes", f"{new.value_bytes:.0f} bytes"),
        ("Rows", f"{old.rows:,}", f"{new.rows:,}"),
        ("The table", megabytes(old.table_bytes), megabytes(new.table_bytes)),
        ("The table, after VACUUM FULL", "", megabytes(outcome.rewritten_table_bytes)),
    ]


def _say_how_to_play(stage: "Stage") -> None:
    program, psql = _this_program(), shlex.quote(str(stage.server.bin("psql")))
    commands = [
        f"cd {shlex.quote(str(stage.folder))}",
        f"export AEGIS_MIGRATE_DSN={shlex.quote(stage.printable_dsn)}",
        f"{program} status",
        f'{psql} "$AEGIS_MIGRATE_DSN" -c "SELECT id, p.email_plain FROM player p LIMIT 3"',
        f"{program} rollback --to 0 --yes",
        f"{program} run --yes",
    ]
    output.say("\nThe database is still running. Its playbook, root key and passphrase are here:")
    output.say("".join(f"\n  {command}" for command in commands))
    output.say(f"\nTo stop it and remove its files:\n\n  {stage.server.stop_command}")


def _this_program() -> str:
    """How to call aegis-migrate, which is not on the PATH after `make demo`."""
    script = Path(sys.executable).with_name("aegis-migrate")
    if shutil.which(script.name) == str(script):
        return script.name
    return shlex.join([str(script)] if script.exists() else [sys.executable, "-m", "aegis_migrate"])
