"""A snapshot as lines of text, cut to fit a screen if there is one."""

from collections import Counter
from collections.abc import Sequence
from textwrap import wrap

from rich.text import Text

from aegis_migrate.playbook import durations, sizes
from aegis_migrate.reports import next_step
from aegis_migrate.reports.progress import Counts, Progress
from aegis_migrate.reports.snapshot import Snapshot
from aegis_migrate.schema import bypass
from aegis_migrate.schema.position import PHASE_NAMES
from aegis_migrate.schema.state import State
from aegis_migrate.wording import counted

JOB_NAMES = {
    "fill": "back-fill",
    "mark": "marking rejects",
    "resend": "sending again",
    "keep": "keeping rejects",
    "reencrypt": "re-encryption",
}
_LEVELS = "▁▂▃▄▅▆▇█"
_ASCII = str.maketrans(_LEVELS + "━─✓▶·…✗", "_..--==#" + "#-+>.~x")
_LABEL = 10
_BAR = 12
_TREND = 8
_MOST_CHANGES = 5


def draw(
    seen: Snapshot,
    width: int = 80,
    height: int | None = None,
    notice: str = "",
    encoding: str = "utf-8",
) -> Text:
    """Given a height, it cuts long lists and lines to fit the screen."""
    now = seen.current
    top = [_title(seen), _phases(seen.state), Text(notice, "bold red")]
    if now.job:
        top.append(Text.assemble((f"{job_name(now).capitalize()}: ", "bold"), _overall(now)))
    # What needs a person's attention may take a second line.
    bottom = [Text()] if now.job else []
    for label, text, style in _facts(seen):
        parts = [text]
        if height and style:
            parts = wrap(text, max(20, width - _LABEL), max_lines=2, placeholder="…")
        for number, part in enumerate(parts):
            bottom.append(
                Text.assemble((("" if number else label).ljust(_LABEL), "dim"), (part, style))
            )
    bottom += [*_gates(seen), Text(), _next(seen)]

    table_rows, worker_rows = len(now.tables), len(now.workers)
    if height:
        room = height - len(top) - len(bottom) - bool(table_rows) - 2 * bool(worker_rows)
        worker_rows = min(worker_rows, max(1, room // 2, room - table_rows))
        table_rows = max(1, room - worker_rows)
    lines = [*top, *_tables(now, width, table_rows), *_workers(now, worker_rows), *bottom]
    if height and len(lines) > height:
        lines = [line for line in lines if line.plain]
        lines = [*lines[: height - 1], lines[-1]] if len(lines) > height else lines
    for line in lines:
        line.plain = "".join(each if each.isprintable() else "?" for each in line.plain)
        if height:
            line.truncate(width, overflow="ellipsis")
        if not encoding.startswith("utf"):
            line.plain = line.plain.translate(_ASCII).encode("ascii", "replace").decode()
        line.rstrip()
    return Text("\n").join(lines)


def one_line(seen: Snapshot) -> str:
    """The snapshot as one line, for a log."""
    now = seen.current
    parts = [f"{seen.state.name} is in {seen.state}"]
    if now.job:
        parts.append(f"{job_name(now)}: {_overall(now)}")
    if now.workers:
        parts.append(counted(len(now.workers), "worker"))
    parts += [f"{label.lower()}: {text}" for label, text, style in _facts(seen) if style]
    if shut := [gate.name for gate in seen.gates or () if not gate.is_open]:
        parts.append(f"shut gates: {', '.join(shut)}")
    return "; ".join(parts)


def job_name(progress: Progress) -> str:
    return JOB_NAMES.get(progress.job or "", progress.job or "")


def _title(seen: Snapshot) -> Text:
    state = seen.state
    return Text.assemble((state.name, "bold"), f" is in {state}. Reads: {state.reads}.")


def _phases(state: State) -> Text:
    marks = []
    for number, name in enumerate(PHASE_NAMES[1:], start=1):
        if state.position.has_completed(number):
            marks.append(Text(f"✓ {number} {name}", "green"))
        elif state.position.is_beyond(number - 1):
            marks.append(Text(f"▶ {number} {name}", "bold cyan"))
        else:
            marks.append(Text(f"· {number} {name}", "dim"))
    return Text("   ").join(marks)


def _overall(now: Progress) -> str:
    if now.finished:
        return f"{now}, finished"
    return str(now) if now.workers else f"{now}, and no worker is running"


def _tables(now: Progress, width: int, rows: int) -> list[Text]:
    if not now.tables:
        return []
    shown = now.tables
    if len(shown) > rows:
        busiest_first = sorted(shown, key=lambda each: (-each.rows_per_second, not each.rows_left))
        shown = busiest_first[: rows - 1]
    longest = max(len(each.table) for each in now.tables)
    name_width = max(8, min(longest, width - 54))
    heading = f"{'':{_BAR + 5}} {'rows/s':>8} {'trend':{_TREND}} {'ETA':>7} {'rejected':>8}"
    lines = [Text(f"{'table':{name_width}} {heading}", "dim")]
    for table in shown:
        name = Text(table.table)
        name.truncate(name_width, overflow="ellipsis", pad=True)
        share = _share(table)
        filled = int(share * _BAR)
        eta = durations.show(max(1, table.eta_seconds)) if table.eta_seconds else "-"
        lines.append(
            Text.assemble(
                name,
                " ",
                ("━" * filled, "green"),
                ("─" * (_BAR - filled), "dim"),
                f" {int(share * 100):3}% {table.rows_per_second:8,.0f} ",
                (_sparkline(table.trend), "cyan"),
                f" {eta:>7} ",
                (f"{table.rows_rejected:8,}", "yellow" if table.rows_rejected else ""),
            )
        )
    if hidden := len(now.tables) - len(shown):
        lines.append(Text(f"and {counted(hidden, 'more table')}", "dim"))
    return lines


def _share(counts: Counts) -> float:
    return 1 - counts.rows_left / counts.rows_total if counts.rows_total else 1.0


def _sparkline(rates: Sequence[float]) -> str:
    """Up to the last 40 seconds, scaled from zero to their peak."""
    step = max(1, min(5, len(rates) // _TREND))
    ends = range(len(rates), step - 1, -step)[:_TREND]
    sums = [sum(rates[end - step : end]) for end in reversed(ends)]
    peak = max(sums, default=0)
    levels = (_LEVELS[round(each / peak * 7)] for each in sums) if peak else ()
    return "".join(levels).rjust(_TREND)


def _workers(now: Progress, rows: int) -> list[Text]:
    """A line for each worker; if they are too many, for each host."""
    if not now.workers:
        return []
    hosts = Counter(worker.host for worker in now.workers)
    if len(now.workers) <= rows:
        cells = [(w.host, f"pid {w.pid}", w.rows_done, w.doing) for w in now.workers]
    else:
        cells = []
        for host, count in hosts.items():
            here = [worker for worker in now.workers if worker.host == host]
            states = Counter(worker.doing for worker in here).most_common()
            doing = ", ".join(f"{number} {what}" for what, number in states)
            cells.append((host, counted(count, "worker"), sum(w.rows_done for w in here), doing))
    shown = cells if len(cells) <= rows else cells[: rows - 1]
    host_width = min(24, max(map(len, hosts)))
    title = f"{counted(len(now.workers), 'worker')} on {counted(len(hosts), 'host')}"
    lines = [Text(), Text(title, "bold")]
    for host, who, done, doing in shown:
        # Pods of one job differ at the end of their names.
        name = host if len(host) <= host_width else f"…{host[1 - host_width :]}"
        lines.append(Text(f"{name:{host_width}}  {who:11} {done:11,} rows  {doing}"))
    if hidden := len(cells) - len(shown):
        lines.append(Text(f"and {counted(hidden, 'more host')}", "dim"))
    return lines


def _facts(seen: Snapshot) -> list[tuple[str, str, str]]:
    """Each is a label, a text, and a style if it needs attention."""
    now = seen.current
    limit = f"at most {now.rate_limit:,.10g} rows/s" if now.rate_limit else ""
    wal_limit = f"at most {sizes.show(now.wal_limit)}/s of WAL" if now.wal_limit else ""
    throttle = "; ".join(filter(None, (now.hold, limit, wal_limit))) or "none"
    facts = [("Throttle", throttle, "yellow" if now.hold else "")]
    if now.wal_bytes is not None:
        facts.append(("WAL", f"{sizes.show(now.wal_bytes)}, with the application's own", ""))
    if seen.replica_lags:
        worst_first = sorted(seen.replica_lags.items(), key=lambda each: -each[1])
        lags = (f"{name} is {durations.show(lag)} behind" for name, lag in worst_first)
        facts.append(("Replicas", ", ".join(lags), ""))
    facts += [("Unknown", str(each), "yellow") for each in seen.unmeasured]
    facts += [("Index", str(build), "cyan") for build in seen.index_builds]
    if seen.bypass:
        facts.append(("Bypass", f"open in {bypass.listed(seen.bypass)}", "yellow"))
    if seen.blocked:
        facts.append(("Blocked", f"waiting for {seen.blocked}", "bold red"))
    if advice := next_step.deploying(seen.state):
        facts.append(("Deploy", advice, ""))
    facts += [("To apply", line, "yellow") for line in seen.changes[:_MOST_CHANGES]]
    if more := seen.changes[_MOST_CHANGES:]:
        facts.append(("To apply", f"and {len(more):,} more, which `plan` lists", "yellow"))
    return facts + [("Missing", str(why), "bold red") for why in seen.missing_tables.values()]


def _gates(seen: Snapshot) -> list[Text]:
    if seen.gates is None:
        why = "unknown: a table is locked or missing, or this role may not use its schema"
        return [Text.assemble(("Gates".ljust(_LABEL), "dim"), why)]
    return [
        Text.assemble(
            (("" if number else "Gates").ljust(_LABEL), "dim"),
            (f"✓ {gate.name}", "green") if gate.is_open else (f"✗ {gate.name}", "yellow"),
            f": {gate.detail}",
        )
        for number, gate in enumerate(seen.gates)
    ]


def _next(seen: Snapshot) -> Text:
    now = seen.current
    if now.workers and not now.paused:
        return Text("Next: let it run. `aegis-migrate pause` and `throttle N` steer it.")
    last = "`aegis-migrate leftovers` lists what is left of pgcrypto."
    return Text.assemble("Next: ", (seen.next_command or last, "bold"))
