"""Results go to stdout. Progress, questions and errors go to stderr, as text or as JSON lines."""

import json
import logging
import re
import sys
from collections.abc import Iterable
from datetime import UTC, datetime

from rich.console import Console
from rich.text import Text

from aegis_migrate.errors import AegisMigrateError, UsageError
from aegis_migrate.migration import steps
from aegis_migrate.migration.session import Session
from aegis_migrate.migration.steps import Step
from aegis_migrate.playbook.model import Playbook
from aegis_migrate.reports import next_step

log = logging.getLogger("aegis_migrate")
stderr = Console(stderr=True, soft_wrap=True, highlight=False, markup=False, emoji=False)
_LABELS = {logging.WARNING: ("Warning: ", "yellow"), logging.ERROR: ("Error: ", "bold red")}
_QUOTED_NAME = re.compile(r'"(?:[^"]|""){1,63}"')
_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]")


class _Handler(logging.Handler):
    as_json = False

    def emit(self, record: logging.LogRecord) -> None:
        if self.as_json:
            at = datetime.fromtimestamp(record.created, UTC)
            line = {
                "time": at.isoformat(timespec="milliseconds"),
                "level": record.levelname.lower(),
                "message": record.getMessage(),
                **getattr(record, "fields", {}),
            }
            print(json.dumps(line), file=sys.stderr, flush=True)
        else:
            stderr.print(
                Text.assemble(_LABELS.get(record.levelno, ""), printable(record.getMessage()))
            )


_handler = _Handler()


def start_logging() -> None:
    log.addHandler(_handler)
    log.setLevel(logging.INFO)
    # psycopg warns of clean-ups that failed on a connection that we already know to be lost.
    logging.getLogger("psycopg").setLevel(logging.ERROR)


def log_as_json(wanted: bool) -> bool:
    _handler.as_json = wanted
    return wanted


def is_interactive() -> bool:
    return stderr.is_terminal and not _handler.as_json


def fail(error: AegisMigrateError) -> None:
    text = "\n".join(part for part in (error.cause, error.remedy) if part)
    log.error("%s", text, extra={"fields": {"exit_code": error.exit_code}})


def say(text: str = "") -> None:
    print(printable(text), flush=True)


def printable(text: str) -> str:
    """A name from the database must not move the cursor, or pass for a line of ours."""
    text = _QUOTED_NAME.sub(lambda name: name[0].replace("\n", "\\n"), text)
    return _CONTROL.sub(lambda found: ascii(found[0])[1:-1], text)


def say_json(report: object) -> None:
    print(json.dumps(report, indent=2, default=_plain), flush=True)


def _plain(value: object) -> str:
    return value.isoformat() if isinstance(value, datetime) else str(value)


def command(playbook: Playbook, words: str) -> str:
    return next_step.command(playbook.path, words)


def conclude(session: Session, happened: str, then: str | None = None) -> None:
    """Says what happened, where the migration stands, and what to run next."""
    say(f"{happened} {session.state.name} is in {session.state}.")
    if advice := next_step.deploying(session.state):
        say(advice)
    if words := then or next_step.words(session.db, session.state):
        why = ", to get the old column's space back." if words == "reclaim" else ""
        say(f"Next: {command(session.playbook, words)}{why}")


def print_steps(session: Session, *phases: Iterable[Step]) -> None:
    lines = list(steps.script(session, [step for planned in phases for step in planned]))
    say("\n".join(lines) if lines else "-- Nothing to do.")


def confirm(yes: bool, question: str, typed: str | None = None) -> None:
    """Asks for a yes. The gravest steps pass `typed`, which the operator must type instead."""
    if yes:
        return
    prompt = f"Type {typed} to go on: " if typed else "[y/N] "
    stderr.print(printable(f"{question} {prompt}"), end="")
    answer = sys.stdin.readline() if sys.stdin else ""
    if not answer:
        stderr.print()
        raise UsageError(
            "No answer was given, and nothing was changed.", "In a script, pass --yes."
        )
    if answer.strip() != typed and (typed or answer.strip().lower() not in ("y", "yes")):
        raise AegisMigrateError("Not confirmed. Nothing was changed.")
