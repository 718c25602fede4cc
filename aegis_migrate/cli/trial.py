"""Trying the migration on a private copy."""

from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import typer

from aegis_migrate.checks import trial as trace
from aegis_migrate.cli import options, output
from aegis_migrate.errors import GateError
from aegis_migrate.playbook import durations
from aegis_migrate.trial import experiment
from aegis_migrate.trial.report import Report
from aegis_migrate.wording import counted

_MOST_LISTED = 15


def trial(
    playbook: options.PlaybookPath = options.DEFAULT_PLAYBOOK,
    dsn: options.Dsn = "",
    scratch_dsn: Annotated[
        str,
        typer.Option(
            envvar="AEGIS_MIGRATE_SCRATCH_DSN",
            metavar="DSN",
            show_default=False,
            help="A superuser on a server to make the copy on, instead of a throwaway one.",
        ),
    ] = "",
    sql: Annotated[
        list[Path] | None,
        typer.Option(metavar="FILE", help="The deploy's DDL or queries. May be repeated."),
    ] = None,
    as_json: options.AsJson = False,
    log_json: options.LogJson = False,
) -> None:
    """Run all five phases and their rollback on a small private copy, and report what breaks."""
    with options.open_session(playbook, dsn) as session:
        report = experiment.run(session, scratch_dsn, sql or ())
        try:
            trace.record(session.playbook, session.targets, len(report.failures))
        except OSError as error:
            path = trace.path(session.playbook)
            output.log.warning("Can't note this trial in %s: %s.", path, error.strerror)
    if as_json:
        output.say_json(_as_json(report))
    else:
        output.say(
            "\n".join(output.printable(line.replace("\n", "\\n")) for line in _lines(report))
        )
    if report.failures:
        raise GateError("The trial was not clean.", "Production was only read.")


def _as_json(report: Report) -> dict[str, object]:
    def reasons(found: dict[str, str]) -> list[dict[str, str]]:
        return [{"object": what, "reason": why} for what, why in found.items()]

    return {
        "clean": not report.failures,
        "failures": [
            {
                "phase": each.stage.phase,
                "rollback": each.stage.is_rollback,
                "object": each.object,
                "error": each.error,
                "remedy": each.remedy,
                "tried": each.tried,
            }
            for each in report.failures
        ],
        "to_retire": report.to_retire,
        "not_loaded": reasons(report.not_loaded),
        "not_exercised": reasons(report.not_exercised),
        "exercised": report.exercised,
        "phases": [stage.phase for stage in report.stages],
        "rows": report.rows,
        "seconds": round(report.seconds, 1),
    }


def _lines(report: Report) -> Iterator[str]:
    count = len(report.failures)
    if count:
        yield f"{count} thing{'s' * (count > 1)} would break."
    else:
        yield "Nothing that was tried breaks."
    for each in report.failures:
        yield from ("", f"In {each.stage}: {each.object}", f"  Error:  {each.error}")
        if each.tried:
            more = f"; and {len(each.tried) - 2} more" if len(each.tried) > 2 else ""
            yield f"  Tried:  {'; '.join(each.tried[:2])}{more}"
        yield f"  Remedy: {each.remedy}"
    yield from _section("The application must stop sending these before `drop`:", report.to_retire)
    for title, found in (
        ("Not loaded:", report.not_loaded),
        ("Not exercised:", report.not_exercised),
    ):
        yield from _section(title, [f"{what}: {why}" for what, why in found.items()])
    phases = " ".join(str(stage.phase) for stage in report.stages)
    yield ""
    yield (
        f"Tried {counted(len(report.exercised), 'statement')} on "
        f"{counted(report.rows, 'sampled row')}, through phases "
        f"{phases}, in {durations.show(report.seconds)}."
    )
    yield "A branch that none of them took, in a function or a trigger, is untried."


def _section(title: str, items: list[str]) -> Iterator[str]:
    if items:
        yield from ("", title, *(f"  - {each}" for each in items[:_MOST_LISTED]))
    if len(items) > _MOST_LISTED:
        yield f"  and {len(items) - _MOST_LISTED} more, which --json lists"
