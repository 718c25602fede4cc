"""A plan as text. The SQL comes first, so that the findings and the verdict are read last."""

import textwrap
from collections import Counter
from collections.abc import Iterator

from aegis_migrate.checks.access import Access
from aegis_migrate.playbook import durations
from aegis_migrate.reports.dashboard import counted
from aegis_migrate.reports.plan import Plan, PlannedColumn
from aegis_migrate.schema.position import PHASE_NAMES


def lines(report: Plan) -> Iterator[str]:
    yield f"{report.name} is in {report.position}."
    for column in report.columns:
        legacy = column.legacy
        yield (
            f"  {column.column} ({legacy.form} in {legacy.storage}) moves to "
            f"{column.new_column} ({column.cipher}, key {column.key})"
        )
    for phase in report.phases:
        yield from _heading(f"Phase {phase.phase}: {phase.command}")
        for lock in phase.locks:
            yield from _wrapped(f"Lock: {lock}")
        yield ""
        yield from (textwrap.indent(statement, "    ") for statement in phase.sql)
    yield from _estimates(report)
    yield from _access(report.access)
    yield from _application(report.columns)
    yield from _findings(report)
    yield from _verdict(report)


def _heading(title: str) -> list[str]:
    return ["", f"== {title}"]


def _wrapped(text: str, indent: str = "  ") -> list[str]:
    return [indent + line for line in textwrap.wrap(text, 96, break_on_hyphens=False)]


def _size(count: float) -> str:
    for unit in ("bytes", "kB", "MB", "GB"):
        if count < 999.5:
            return f"{count:.3g} {unit}"
        count /= 1000
    return f"{count:,.1f} TB"


def _rows(count: int, is_exact: bool) -> str:
    return f"{count:,}" if is_exact or not count else f"about {round(count, 2 - len(str(count))):,}"


def _time(of_tables: list[float | None]) -> str:
    if None in of_tables:
        return "unknown until the sample decrypts"
    seconds = sum(filter(None, of_tables))
    return f"about {durations.show(seconds)}" if seconds >= 2 else "a few seconds"


def _estimates(report: Plan) -> Iterator[str]:
    estimates = report.estimates
    tables = estimates.tables
    if not tables:
        if report.phase < 3:
            yield from _heading("Rows, time and space")
            yield "  Unknown until the findings below are cleared."
        return
    yield from _heading("Rows, time and space")
    for table in tables:
        left = _rows(table.rows_to_convert, table.is_counted)
        yield (
            f"  {table.table}: {_rows(table.rows, table.is_counted)} rows in "
            f"{_size(table.table_bytes)}; {left} to convert"
        )
    workers = counted(estimates.workers, "worker")
    growth = _size(sum(table.growth_bytes for table in tables))
    at_worst = _size(sum(table.growth_bytes_without_vacuum for table in tables))
    wal = _size(sum(table.wal_bytes for table in tables))
    yield f"  Back-fill: {_time([t.backfill_seconds for t in tables])}, with {workers} on this host"
    yield f"  Verify:    {_time([t.verify_seconds for t in tables])}"
    yield f"  Soak:      {durations.show(estimates.soak_seconds)}"
    yield f"  Disk:      about {growth} more; {at_worst} if a long transaction holds vacuum back"
    yield f"  WAL:       about {wal}, which replicas and archives receive too"
    yield from _wrapped(estimates.how_rough)


def _access(access: Access) -> Iterator[str]:
    yield from _heading("Who can read plaintext")
    yield from _wrapped(access.statement)
    for key in access.keys:
        members = f"; through membership, {', '.join(key.members)}" if key.members else ""
        granted = ", ".join(key.granted) or "no role"
        yield from _wrapped(f"{', '.join(key.columns)}: {granted}{members}")
    if access.superusers:
        yield from _wrapped(f"Superusers: {', '.join(access.superusers)}")


def _application(columns: list[PlannedColumn]) -> Iterator[str]:
    if usages := {column.column: column.application for column in columns if column.application}:
        yield from _heading("The application's SQL from phase 2 on, with the table's alias p")
    for column, usage in usages.items():
        yield from (f"  {column}", f"    SELECT {usage.read}", f"    SET {usage.write}")


def _findings(report: Plan) -> Iterator[str]:
    if report.findings:
        yield from _heading("Findings, the gravest last")
    for finding in reversed(report.findings):
        phase = finding.blocks
        blocks = f", blocks phase {phase} ({PHASE_NAMES[phase]})" if phase else ""
        yield f"  {finding.severity.upper()} {finding.name}{blocks}"
        # Not wrapped: these hold SQL and settings that get pasted.
        yield f"    {finding.message}"
        if finding.remedy:
            yield f"    Remedy: {finding.remedy}"
    if report.grants:
        yield from _heading("Missing privileges")
        yield from (f"    {grant}" for grant in report.grants)


def _verdict(report: Plan) -> Iterator[str]:
    yield from _heading("Summary")
    counts = Counter(str(finding.severity) for finding in report.findings)
    names = {"blocker": "blocker", "risk": "unaccepted risk", "accepted": "accepted risk"}
    parts = [counted(n, names.get(name, name)) for name, n in counts.items()]
    yield f"  {', '.join(parts) or 'No findings'}. Nothing was changed."
    if tables := report.estimates.tables:
        rows = _rows(sum(t.rows_to_convert for t in tables), all(t.is_counted for t in tables))
        yield f"  Rows to convert: {rows}. Time: {_time([t.backfill_seconds for t in tables])}."
    if report.ready:
        yield f"  Ready. Next: {report.next}" if report.next else "  Every phase is done."
        return
    first = min(finding.blocks for finding in report.findings if finding.blocks)
    earlier = " The phases before it can go ahead." if first > report.phase + 1 else ""
    yield f"  Blocked at phase {first} ({PHASE_NAMES[first]}).{earlier}"
    yield f"  Next: apply the remedies above, then run {report.next}"
