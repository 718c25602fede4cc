"""Where the migration stands: once, or for as long as someone watches."""

import json
import logging
import time
from collections.abc import Iterator
from contextlib import suppress
from datetime import UTC, datetime
from typing import Annotated

import typer
from rich.console import Console
from rich.live import Live

from aegis_migrate.cli import options, output
from aegis_migrate.errors import UsageError
from aegis_migrate.playbook import durations, parse
from aegis_migrate.reports import dashboard
from aegis_migrate.reports.observer import Observer
from aegis_migrate.reports.snapshot import Snapshot

log = logging.getLogger(__name__)

_LOOK_SECONDS = 1


def status(
    playbook: options.PlaybookPath = options.DEFAULT_PLAYBOOK,
    dsn: options.Dsn = "",
    watch: Annotated[
        bool, typer.Option("--watch", "-w", help="Look again every second, until Ctrl-C.")
    ] = False,
    as_json: options.AsJson = False,
    metrics_port: options.MetricsPort = None,
    metrics_host: options.MetricsHost = options.LOOPBACK,
) -> None:
    """Show the phase, the progress, the workers and the gates. Any role may, with no key."""
    if metrics_port and not watch:
        raise UsageError("Metrics are served only while `status` keeps running.", "Add --watch.")
    console = Console(highlight=False, soft_wrap=True)
    with Observer(parse.load(playbook), dsn) as observer:
        first = observer.look()
        if not watch and as_json:
            output.say_json(first.report())
        elif not watch:
            console.print(dashboard.draw(first, console.width, encoding=console.encoding))
        else:
            with suppress(KeyboardInterrupt), observer.serving_metrics(metrics_host, metrics_port):
                if console.is_terminal and not console.is_dumb_terminal and not as_json:
                    _show_dashboard(observer, first, console)
                else:
                    _print_lines(observer, first, as_json)


def _looks(observer: Observer, first: Snapshot) -> Iterator[Snapshot | None]:
    yield first
    while True:
        time.sleep(_LOOK_SECONDS)
        yield observer.look_if_possible()


def _show_dashboard(observer: Observer, last: Snapshot, console: Console) -> None:
    with Live(console=console, screen=True, auto_refresh=False) as live:
        for seen in _looks(observer, last):
            last, notice = seen or last, ""
            if seen is None:
                age = durations.show((datetime.now(UTC) - last.at).total_seconds())
                notice = f"This is {age} old. Trying again. {observer.problem}"
            live.update(dashboard.draw(last, *console.size, notice, console.encoding), refresh=True)


def _print_lines(observer: Observer, first: Snapshot, as_json: bool) -> None:
    """Prints JSON every second, but text only when it has changed."""
    last_line: str | None = ""
    for seen in _looks(observer, first):
        line = dashboard.one_line(seen) if seen else None
        if seen is None:
            if last_line is not None:
                log.warning("%s Trying again.", observer.problem)
        elif as_json:
            output.say(json.dumps(seen.report()))
        elif line != last_line:
            output.say(f"{seen.at:%Y-%m-%d %H:%M:%S} UTC  {line}")
        last_line = line
