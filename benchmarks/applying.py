"""`apply`: a new lookup against `keys reencrypt`, and many tenants' schemas against a few."""

from functools import partial

from aegis_migrate.sandbox.bench.figures import Report, Target
from aegis_migrate.sandbox.bench.rig import COPY, LEGACY, Rig, require, timed
from aegis_migrate.sandbox.bench.scratch import SCHEMA
from benchmarks import other
from benchmarks.locks import longest_query

_QUICK = "s2k-mode=1"  # the legacy values are not what is measured
_FIELDS = f'key = "pii"\nlegacy.secret = {{ file = "passphrase" }}\nlegacy.options = "{_QUICK}"'
_TO_THE_END = ("run", "--to", "5", "--yes", "--override=readers", "--reason=a benchmark")
_COMMANDS = ("plan", "status", "apply")


def lookup(rig: Rig, report: Report, rows: int, runs: int) -> None:
    sides = {name: partial(_seal_again, rig, rows, name) for name in ("reencrypt", "apply")}
    measured = rig.take_turns(sides, runs)
    reencrypt, apply = (
        report.add(name, f"`{name}`", "rows/s", [rows / seconds for seconds, _ in samples])
        for name, samples in measured.items()
    )
    label = "Adding a lookup / `keys reencrypt`"
    report.add_ratio("lookup_share", label, "%", apply, reencrypt, Target(80))
    waits = [1000 * wait for _, wait in measured["apply"]]
    report.add("lookup_wait", "Longest query while it is added", "ms", waits, Target(at_most=200))
    report.notes.append(
        "Both times run from the key's new version to the command's end, so both have the five "
        "seconds in which clients learn of it. The lookup is unique. One client reads and writes."
    )


def _seal_again(rig: Rig, rows: int, way: str) -> tuple[float, float]:
    rig.fresh_copy(rig.source(rows, options=_QUICK))
    rig.db.execute(f"ALTER TABLE {COPY} ADD hits int")
    with other.installed(rig, other.THIS_INSTALLATION, _FIELDS) as tool:
        tool.run(*_TO_THE_END)
        tool.db.execute(f"VACUUM {COPY}")
        rig.settle()
        commands = [["keys", "rotate", "pii"], ["keys", "reencrypt", "pii"]]
        if way == "apply":
            tool.playbook.write_text(tool.playbook.read_text() + 'lookup = "exact"\nunique = true')
            commands = [["apply", "--yes"]]
        wait = longest_query(tool.db.dsn, lambda: [tool.run(*words) for words in commands], id=1)
        age = "extract(epoch FROM clock_timestamp() - created_at)::float8"
        return tool.db.value(f"SELECT {age} FROM aegis.keys WHERE version = 2"), wait


def schemas(rig: Rig, report: Report, count: int, runs: int) -> None:
    rig.fresh_copy(rig.source(20, options=_QUICK))
    seconds = {size: _with_tenants(rig, size, runs) for size in (count // 10, count)}
    for when in seconds[count]:
        few, many = (
            report.add(f"{when} {size}", f"{when}, {size} schemas", "s", each[when])
            for size, each in seconds.items()
        )
        report.add_ratio(when, f"{when}: ten times the schemas", "x", many, few, Target(at_most=12))


def _with_tenants(rig: Rig, count: int, runs: int) -> dict[str, list[float]]:
    fields = f'{_FIELDS}\nschemas = "tenant_*"\nlookup = "exact"'
    with other.installed(rig, other.THIS_INSTALLATION, fields) as tool:
        tool.playbook.write_text(tool.playbook.read_text().replace(f'"{SCHEMA}.', '"'))
        for n in range(count):
            table = COPY.replace(SCHEMA, f"tenant_{n}")
            tool.db.execute(f"CREATE SCHEMA tenant_{n}; CREATE TABLE {table} AS TABLE {COPY}")
        tool.db.execute(f"ALTER TABLE {COPY} DROP {LEGACY}")

        def measure(command: str) -> list[float]:
            return [timed(partial(tool.output, command)) for _ in range(runs)]

        seconds = {f"`{name}` in phase 0": measure(name) for name in _COMMANDS}
        seconds["`run --to 5`"] = [tool.run(*_TO_THE_END)]
        require("Already done" in tool.output("apply"), "`apply` found something to do")
        return seconds | {f"`{name}` in phase 5": measure(name) for name in _COMMANDS}
