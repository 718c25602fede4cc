"""A plan as text: the verdict, then what is in the way, then the phases, and details last."""

import textwrap
from collections import Counter
from collections.abc import Iterator

from aegis_migrate.checks.access import Access
from aegis_migrate.finding_kinds import Severity
from aegis_migrate.playbook import durations
from aegis_migrate.reports.estimates import TableEstimate
from aegis_migrate.reports.plan import Phase, Plan, ShownFinding
from aegis_migrate.schema import sources
from aegis_migrate.schema.position import PHASE_NAMES
from aegis_migrate.wording import counted

_MOST_TABLES = 5
_MOST_COLUMNS = 5


def lines(report: Plan, with_sql: bool) -> Iterator[str]:
    kinds = report.kinds
    yield from _verdict(report)
    if report.changes:
        yield from _heading("What `apply` would do (`apply --dry-run` has the SQL)")
        yield from (f"  {line}" for line in report.changes)
    yield from _findings("Findings", [k for k in kinds if k.severity is not Severity.NOTE])
    if report.grants:
        yield from _heading("Missing privileges")
        yield from (f"    {grant}" for grant in report.grants)
    yield from _phases(report)
    yield from _size_of_the_work(report)
    yield from _columns(report, len(report.columns) if with_sql else _MOST_COLUMNS)
    yield from _access(report.access)
    yield from _findings("Notes", [k for k in kinds if k.severity is Severity.NOTE])
    for phase in report.phases if with_sql else ():
        yield from _heading(f"Phase {phase.phase}: {phase.command}")
        for lock in phase.locks:
            yield from _wrapped(f"Lock: {lock}")
        yield ""
        yield from (textwrap.indent(statement, "    ") for statement in phase.sql)


def _verdict(report: Plan) -> Iterator[str]:
    if report.ready:
        yield f"Ready. Next: {report.next}" if report.next else "Every phase is done."
    elif report.changes and not report.phases:
        yield f"`apply` is blocked.\nNext: follow the remedies below, then run {report.next}"
    else:
        first = min(finding.blocks for finding in report.findings if finding.blocks)
        earlier = " The phases before it can go ahead." if first > report.phase + 1 else ""
        yield f"Blocked at phase {first} ({PHASE_NAMES[first]}).{earlier}"
        yield f"Next: apply the remedies below, then run {report.next}"
    if report.trial:
        yield f"These checks only read. To see on a private copy what breaks: {report.trial}"
    names = {"risk": "unaccepted risk", "accepted": "accepted risk"}
    counts = Counter(names.get(kind.severity, kind.severity) for kind in report.kinds)
    found = ", ".join(counted(n, name) for name, n in counts.items()) or "No findings"
    yield f"{report.name} is in {report.position}. {found}. Nothing was changed."


def _findings(title: str, kinds: list[ShownFinding]) -> Iterator[str]:
    """They are not wrapped, since they hold SQL and settings that get pasted."""
    if kinds:
        yield from _heading(title)
    for kind in kinds:
        if kind.severity is Severity.NOTE:
            yield textwrap.indent(f"{kind.message} {kind.remedy}".rstrip(), "  ")
            continue
        phase = kind.blocks
        blocks = f", blocks phase {phase} ({PHASE_NAMES[phase]})" if phase else ""
        message = textwrap.indent(kind.message, "    ").lstrip()
        yield f"  {kind.severity.upper()} {kind.name}{blocks}: {message}"
        if kind.remedy:
            yield f"    Remedy: {kind.remedy}"


def _phases(report: Plan) -> Iterator[str]:
    if not report.phases:
        return
    tables = report.estimates.tables
    times = {
        3: _time([table.backfill_seconds for table in tables]),
        4: f"verify: {_time([table.verify_seconds for table in tables])}",
        5: f"{durations.show(report.estimates.soak_seconds)} soak, then a scan",
    }
    wal = {3: f"about {_size(sum(table.wal_bytes for table in tables))}" if tables else "unknown"}
    rows = [["", "Locks that queries wait for", "Time", "WAL"]]
    rows += [
        [
            f"{p.phase} {p.command}",
            _locks(p),
            times.get(p.phase, "seconds"),
            wal.get(p.phase, "little"),
        ]
        for p in report.phases
    ]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    yield from _heading("Phases (`plan --sql` has their SQL)")
    for row in rows:
        yield "  " + "  ".join(map(str.ljust, row, widths)).rstrip()


def _locks(phase: Phase) -> str:
    exclusive = phase.exclusive_locks
    if not exclusive.times:
        return "a batch of rows" if phase.phase == 3 else "none"
    held = durations.show(max(0.01, exclusive.longest_seconds))
    rows = "a batch of rows; " * (phase.phase == 3)
    return (
        f"{rows}ACCESS EXCLUSIVE, {exclusive.times} x {held}, {exclusive.lock_slots:,} lock slots"
    )


def _size_of_the_work(report: Plan) -> Iterator[str]:
    estimates = report.estimates
    tables = sorted(estimates.tables, key=lambda table: -table.table_bytes)
    if not tables:
        return
    yield from _heading("Rows, time and space")
    for table in tables[:_MOST_TABLES]:
        rows, left = (_rows(n, table.is_counted) for n in (table.rows, table.rows_to_convert))
        yield f"  {table.table}: {rows} rows in {_size(table.table_bytes)}; {left} to convert"
    rows = _rows(sum(t.rows_to_convert for t in tables), all(t.is_counted for t in tables))
    workers = counted(estimates.workers, "worker")
    yield f"  Rows to convert, in all tables: {rows}, with {workers} on this host."
    growth = _size(sum(table.growth_bytes for table in tables))
    at_worst = _size(sum(table.growth_bytes_without_vacuum for table in tables))
    yield f"  Disk: about {growth} more, or {at_worst} if a long transaction holds vacuum back."
    yield from _wrapped(_wal(tables))
    yield from _wrapped(estimates.how_rough)


def _wal(tables: list[TableEstimate]) -> str:
    """With what would change it, where that is by more than a tenth."""
    wal = sum(table.wal_bytes for table in tables)
    larger = f"with a max_wal_size of {_size(tables[0].larger_max_wal_size)}"
    others = {
        "if an old snapshot keeps rows from staying on their page": sum(
            t.wal_bytes_in_batches for t in tables
        ),
        larger: sum(table.wal_bytes_with_larger_max_wal_size for table in tables),
        "with wal_compression": sum(t.wal_bytes_with_compression or t.wal_bytes for t in tables),
    }
    differing = [
        f"{_size(size)} {how}" for how, size in others.items() if abs(size - wal) > wal / 10
    ]
    text = f"WAL: about {_size(wal)}, which replicas and archives receive too."
    if others[larger] >= 0.9 * wal:
        text += " A larger max_wal_size would save little."
    return text + (f" It would be {'; '.join(differing)}." if differing else "")


def _columns(report: Plan, most: int) -> Iterator[str]:
    yield from _heading("Columns, with the application's SQL after the back-fill (p is the table)")
    for column in report.columns[:most]:
        source = (
            f"{column.column} ({sources.kind_of(column.legacy)(column.legacy, column.column_type)})"
        )
        line = f"  {source} moves to {column.new_column}, under the key {column.key}"
        if usage := column.application:
            line = f"  {source}: SELECT {usage.read}; SET {usage.write}"
        yield line.replace("\n", "\\n")  # a default key holds the table's name, unquoted
    if rest := ", ".join(column.column for column in report.columns[most:]):
        yield f"  `plan --sql` has the others: {rest}."


def _access(access: Access) -> Iterator[str]:
    yield from _heading("Who can read plaintext")
    yield from _wrapped(access.statement)
    columns: dict[str, list[str]] = {}
    for key in access.keys:
        members = f"; through membership, {', '.join(key.members)}" if key.members else ""
        columns.setdefault(f"{', '.join(key.granted) or 'no role'}{members}", []).extend(
            key.columns
        )
    for roles, names in columns.items():
        is_all = len(columns) == 1 and len(names) > 3
        yield f"  {'Every column' if is_all else ', '.join(names)}: {roles}"
    if access.superusers:
        yield f"  Superusers: {', '.join(access.superusers)}"


def _heading(title: str) -> list[str]:
    return ["", f"== {title}"]


def _wrapped(text: str) -> list[str]:
    return [f"  {line}" for line in textwrap.wrap(text, 96, break_on_hyphens=False)]


def _size(count: float) -> str:
    for unit in ("bytes", "kB", "MB", "GB"):
        if count < 999.5:
            return f"{count:.3g} {unit}"
        count /= 1000
    return f"{count:,.1f} TB"


def _rows(count: int, is_exact: bool) -> str:
    return f"{count:,}" if is_exact or not count else f"about {round(count, 2 - len(str(count))):,}"


def _time(of_tables: list[float | None]) -> str:
    if None in of_tables or not of_tables:
        return "unknown until the sample decrypts"
    seconds = sum(filter(None, of_tables))
    return f"about {durations.show(seconds)}" if seconds >= 2 else "a few seconds"
