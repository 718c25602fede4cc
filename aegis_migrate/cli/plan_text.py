"""A plan as text. The SQL comes first, so that the findings and the verdict are read last."""

import textwrap
from collections import Counter
from collections.abc import Iterator
from typing import Any

from aegis_migrate.playbook import durations
from aegis_migrate.schema.position import PHASE_NAMES

Report = dict[str, Any]


def lines(report: Report) -> Iterator[str]:
    yield f"{report['name']} is in {report['position']}."
    for column in report["columns"]:
        legacy = column["legacy"]
        yield (
            f"  {column['column']} ({legacy['form']} in {legacy['storage']}) moves to "
            f"{column['new_column']} ({column['cipher']}, key {column['key']})"
        )
    for phase in report["phases"]:
        yield from _heading(f"Phase {phase['phase']}: {phase['command']}")
        for lock in phase["locks"]:
            yield from _wrapped(f"Lock: {lock}")
        yield ""
        yield from (textwrap.indent(statement, "    ") for statement in phase["sql"])
    yield from _estimates(report)
    yield from _access(report["access"])
    yield from _application(report["columns"])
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


def _rows(tables: list[Report], name: str) -> str:
    count = sum(table[name] for table in tables)
    if not count or all(table["is_counted"] for table in tables):
        return f"{count:,}"
    return f"about {round(count, 2 - len(str(count))):,}"


def _time(tables: list[Report], name: str) -> str:
    if any(table[name] is None for table in tables):
        return "unknown until the sample decrypts"
    seconds = sum(table[name] for table in tables)
    return f"about {durations.show(seconds)}" if seconds >= 2 else "a few seconds"


def _estimates(report: Report) -> Iterator[str]:
    estimates = report["estimates"]
    tables = estimates["tables"]
    if not tables:
        if report["phase"] < 3:
            yield from _heading("Rows, time and space")
            yield "  Unknown until the findings below are cleared."
        return

    def total(name: str) -> str:
        return _size(sum(table[name] for table in tables))

    yield from _heading("Rows, time and space")
    for table in tables:
        yield (
            f"  {table['table']}: {_rows([table], 'rows')} rows in {_size(table['table_bytes'])}; "
            f"{_rows([table], 'rows_to_convert')} to convert"
        )
    workers = f"{estimates['workers']} worker{'s' * (estimates['workers'] != 1)}"
    yield f"  Back-fill: {_time(tables, 'backfill_seconds')}, with {workers} on this host"
    yield f"  Verify:    {_time(tables, 'verify_seconds')}"
    yield f"  Soak:      {durations.show(estimates['soak_seconds'])}"
    yield (
        f"  Disk:      about {total('growth_bytes')} more; {total('growth_bytes_without_vacuum')} "
        "if a long transaction holds vacuum back"
    )
    yield f"  WAL:       about {total('wal_bytes')}, which replicas and archives receive too"
    yield from _wrapped(estimates["how_rough"])


def _access(access: Report) -> Iterator[str]:
    yield from _heading("Who can read plaintext")
    yield from _wrapped(access["statement"])
    for key in access["keys"]:
        members = f"; through membership, {', '.join(key['members'])}" if key["members"] else ""
        granted = ", ".join(key["granted"]) or "no role"
        yield from _wrapped(f"{', '.join(key['columns'])}: {granted}{members}")
    if access["superusers"]:
        yield from _wrapped(f"Superusers: {', '.join(access['superusers'])}")


def _application(columns: list[Report]) -> Iterator[str]:
    if columns := [column for column in columns if column["application"]]:
        yield from _heading("The application's SQL from phase 2 on, with the table's alias p")
    for column in columns:
        yield f"  {column['column']}"
        yield f"    SELECT {column['application']['read']}"
        yield f"    SET {column['application']['write']}"


def _findings(report: Report) -> Iterator[str]:
    if report["findings"]:
        yield from _heading("Findings, the gravest last")
    for finding in reversed(report["findings"]):
        phase = finding["blocks"]
        blocks = f", blocks phase {phase} ({PHASE_NAMES[phase]})" if phase else ""
        yield f"  {finding['severity'].upper()} {finding['name']}{blocks}"
        # Not wrapped: these hold SQL and settings that get pasted.
        yield f"    {finding['message']}"
        if finding["remedy"]:
            yield f"    Remedy: {finding['remedy']}"
    if report["grants"]:
        yield from _heading("Missing privileges")
        yield from (f"    {grant}" for grant in report["grants"])


def _verdict(report: Report) -> Iterator[str]:
    yield from _heading("Summary")
    counts = Counter(str(finding["severity"]) for finding in report["findings"])
    names = {"blocker": "blocker", "risk": "unaccepted risk", "accepted": "accepted risk"}
    parts = [f"{n} {names.get(name, name)}{'s' * (n != 1)}" for name, n in counts.items()]
    yield f"  {', '.join(parts) or 'No findings'}. Nothing was changed."
    if tables := report["estimates"]["tables"]:
        rows = _rows(tables, "rows_to_convert")
        yield f"  Rows to convert: {rows}. Time: {_time(tables, 'backfill_seconds')}."
    if report["ready"]:
        yield f"  Ready. Next: {report['next']}" if report["next"] else "  Every phase is done."
        return
    first = min(finding["blocks"] for finding in report["findings"] if finding["blocks"])
    earlier = " The phases before it can go ahead." if first > report["phase"] + 1 else ""
    yield f"  Blocked at phase {first} ({PHASE_NAMES[first]}).{earlier}"
    yield f"  Next: apply the remedies above, then run {report['next']}"
