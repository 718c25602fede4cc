"""Lists the public surface, one fact a line, by using it as a user would.

Run as a module, it records the surface of whichever aegis_migrate is first on the path.
docs/development.md has the command.
"""

import importlib
import inspect
import json
import re
import signal
import socket
import tempfile
from contextlib import suppress
from http.client import HTTPConnection
from pathlib import Path

import psycopg
from prometheus_client.parser import text_string_to_metric_families

from aegis_migrate import __version__
from releases import scenario
from support import wait_until
from support.project import Project, write_past_trigger
from support.servers import Database, running_server

# The keys of these objects are data, not field names.
_MAPS = ("causes", "details", "paths")
_SECRET = {"env": "PII_PASSPHRASE"}
_SOURCES = [_SECRET, {"file": "secret"}, {"command": "true"}, {"command": ["true"]}]
_PKCS11 = {"module": "hsm.so", "token": "token", "key": "master", "pin": _SECRET}
_YUBIHSM = {"connector": "http://localhost:1", "auth_key": 2, "wrap_key": 3, "password": _SECRET}
_RISKS = """publication replica-identity-full subscription user-triggers unreadable-sample wrong-iv
    binary-plaintext select-star unchecked-copy write-back-secret write-back-clear
    write-back-format"""
_COLUMN_FIELDS = {
    "roles": [["app"], "app"],
    "cipher": ["aegis-128l", "aegis-128l-compact", "aegis-256"],
    "new_column": ["sealed"],
    "reader": ["plain", False],
    "legacy.secret": [*_SOURCES, _SOURCES, *(_SECRET | {"encoding": e} for e in ("hex", "base64"))],
    "legacy.form": ["pgp_sym", "pgp_sym_bytea", "pgp_pub", "pgp_pub_bytea", "raw"],
    "legacy.storage": ["bytea", "text", "hex", "base64", "armor"],
    "legacy.options": ["cipher-algo=aes256"],
    "legacy.unencrypted": ["reject", "blank", "any"],
    "legacy.prefix": ["enc:v1:"],
    "legacy.secret_by": ["tenant_id"],
    "lookup": ["exact", "caseless"],
}
_COLUMNS = [
    *({name: value} for name, values in _COLUMN_FIELDS.items() for value in values),
    {"legacy.form": "raw_iv", "legacy.iv": "00" * 16},
    {"legacy.form": "raw_iv", "legacy.iv": "prefix"},
    {"legacy.form": "pgp_pub", "legacy.password": _SECRET},
    {"legacy.form": "plain", "legacy.secret": None},
    *({"lookup": "exact", "unique": key} for key in (True, ["tenant_id"])),
]
_SECTIONS = [
    *({"accept": [risk]} for risk in _RISKS.split()),
    *({"root": source} for source in _SOURCES),
    {"root": {"file": "root.key", "pkcs11": _PKCS11}},
    {"root": {"file": "root.key", "yubihsm": _YUBIHSM}},
    {"backfill": {"workers": 2, "batch_rows": 5}},
    {"backfill": {"max_rows_per_second": 0.5, "max_replica_lag": "0"}},
    {"backfill": {"max_wal_per_second": "20MB"}},
    {"backfill": {"bypass": "owner"}},
    {"version": 2},
    {"soak": "2 days", "quiet": "1h 30m", "lock_timeout": "200ms", "lock_wait": "2m"},
    {"replicas": ["service=standby"]},
    *({"dual_write": mode} for mode in scenario.MODES),
]


def commands(project, words=()):
    """Each command's arguments and flags, with their defaults and variables, from its --help."""
    project.env["COLUMNS"] = "400"
    text = re.sub(r"\x1b\[[\d;]*m", "", project.run(*words, "--help").out)
    command = " ".join(["command aegis-migrate", *words])
    yield command
    panel, position, flags = "", 0, []
    for line in text.splitlines():
        if title := re.match(r"[╭┌]─ (.*?) ─", line):
            panel, flags = title[1], []
        elif option := re.match(r"│ [* ]{0,5}((?:--?[\w-]+,? +)+)", line):
            flags = [f"{command} {flag}" for flag in option[1].replace(",", " ").split()]
            yield from flags
        elif entry := re.match(r"│ [* ]{0,5}(\w[\w-]*)", line):
            if panel == "Arguments":
                position += 1
                yield f"{command}: argument {position}"
            elif line[2] != " ":
                yield from commands(project, (*words, entry[1]))
        for note in re.findall(r"\[(?:default|env var): [^]]*]", line):
            yield from (f"{flag} {note}" for flag in flags)


def playbook(project):
    """The fields and values that a playbook may hold. `history` reads it, and no secret."""
    for columns, sections in [*(([c], {}) for c in _COLUMNS), *(([], s) for s in _SECTIONS)]:
        if project.write(*columns, **sections).run("history", expect=None).code == 0:
            yield f"playbook {json.dumps(columns[0] if columns else sections)}"
    project.write(no_such_field=1).run("history", expect=2)


def python(_project):
    for suffix in ("", ".django", ".sqlalchemy"):
        module = importlib.import_module(f"aegis_migrate.integrations{suffix}")
        for name in module.__all__:
            found, path = getattr(module, name), f"python {module.__name__}.{name}"
            yield from _signature(path, found)
            for base in inspect.getmro(found)[1:] if inspect.isclass(found) else ():
                if base.__name__ in ("AegisMigrateError", "Exception"):
                    yield f"{path} is an {base.__name__}"
    client = importlib.import_module("aegis_migrate.integrations").Client
    for name, method in inspect.getmembers(client, inspect.isroutine):
        if not name.startswith("_") or name in ("__enter__", "__exit__"):
            yield from _signature(f"python aegis_migrate.integrations.Client.{name}", method)


def _signature(path, function):
    parameters = list(inspect.signature(function).parameters.values())
    named = [p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
    yield f"{path} requires ({', '.join(p.name for p in named if p.default is p.empty)})"
    for position, each in enumerate(parameters):
        if each not in named:
            yield f"{path} takes {each.kind.description} arguments"
            continue
        yield f"{path} takes {each.name}" + f"={each.default!r}" * (each.default is not each.empty)
        if each.kind is not each.KEYWORD_ONLY:
            yield f"{path} takes {each.name} at position {position}"


def sql(project):
    db = project.db
    scenario.create_table(db)
    scenario.write_playbook(project, "trigger").to(1)
    yield from _fields("aegis_status()", db.one("SELECT aegis_status()"))
    found = db.conn.execute(
        """SELECT format('sql function %s(%s) returns %s, volatility %s, parallel %s',
            proname, pg_get_function_arguments(p.oid), pg_get_function_result(p.oid),
            provolatile, proparallel)
        FROM pg_proc p JOIN pg_depend d ON d.objid = p.oid AND d.classid = p.tableoid
        JOIN pg_extension e ON e.oid = d.refobjid AND extname = 'pg_aegis'
        UNION ALL
        SELECT format('sql setting %s: %s, %s, default %L', name, vartype, context, boot_val)
        FROM pg_settings WHERE name LIKE 'pg\\_aegis.%'
        UNION ALL
        SELECT format('sql column %s.%s.%s %s', table_schema, table_name, column_name, data_type)
        FROM information_schema.columns
        WHERE (table_schema, table_name) = ('aegis', 'keys')
          OR table_name = 'migrations' AND column_name IN ('name', 'reads', 'writes')"""
    )
    yield from (row[0] for row in found)
    calls = """SELECT format('%s(NULL::%s)', proname,
            replace(oidvectortypes(proargtypes), ', ', ', NULL::'))
        FROM pg_proc WHERE proname LIKE 'aegis\\_%' AND pronargs > 0"""
    for (call,) in db.conn.execute(calls).fetchall():
        with suppress(psycopg.Error):
            yield f"sql {call} gives {db.one(f'SELECT {call}')}"


def reports(project):
    """The exit codes, JSON fields and metrics of a migration that meets a reject and a mismatch."""
    db = project.db

    def run(case, *args, stdin=""):
        result = project.run(*args, expect=None, stdin=stdin)
        yield f"exit {result.code}: {' '.join(map(str, args))} ({case})"
        if "--json" in args:
            yield from _fields(args[0] + " list" * (args[0] == "keys"), result.json)
        if "--log-json" in args:
            for line in result.err.splitlines():
                yield from _fields("log", json.loads(line))

    scenario.create_table(db)
    spoil = "UPDATE player SET email = %s WHERE id = 2"
    db.conn.execute(spoil, (scenario.KEPT_VALUE,))
    scenario.write_playbook(project, "trigger", batch_rows=1)
    yield from run("unknown flag", "status", "--no-such-flag")
    yield from run("no playbook", "status", "-p", "missing.toml")
    yield from run("too early", "flip", "--log-json")
    for command in ("plan", "doctor", "status"):
        yield from run("phase 0", command, "--json")
    yield from run("phase 0", "leftovers", "--json")
    db.conn.execute(
        "CREATE VIEW opened AS SELECT pgp_sym_decrypt(pii, current_setting('app.key')) FROM player"
    )
    yield from run("a view", "rewrite", "--json")
    db.conn.execute("CREATE VIEW failing AS SELECT 1 / (id - id) FROM player")
    yield from run("a view", "trial", "--json")
    db.conn.execute("DROP VIEW opened, failing")
    project.to(2)
    yield from run("already done", "add-columns")
    yield from _while_filling(project)
    yield from run("one reject", "backfill", "--max-rows-per-second", 0)
    yield from run("one reject", "rejects", "--json")
    yield from run("one reject", "flip")
    yield from run("one reject", "rejects", "keep", "--yes")
    write_past_trigger(db, "pii_aegis = aegis_encrypt('wrong', 'pii') WHERE id = 1")
    yield from run("a mismatch", "verify", "--json")
    yield from run("a mismatch", "verify", "--repair", "--yes")
    yield from run("verified", "flip")
    for command in (["status"], ["history"], ["keys", "list"]):
        yield from run("phase 4", *command, "--json")
    yield from _metrics(project, "soak_seconds_left")
    for gate in ("soak", "quiet", "readers", "verify", "replicas", "new-writes", "drift", "other"):
        yield from run("phase 4", "flip", "--override", gate, "--reason", "test")
    yield from run("no answer", "drop")
    yield from run("answered no", "rollback", stdin="n\n")
    yield from run(
        "small", "bench", "ciphers", "--rows", 32, "--runs", 1, "--seconds", 0.001, "--json"
    )


def _while_filling(project):
    def status():
        found = project.status()
        return found["workers"] and found["rows_done"] and found

    with project.db.server.standby():
        backfill = project.start("backfill", "--max-rows-per-second", 1, "--log-json")
        yield from _fields("status", wait_until(status, "the first rows"))
        yield from _metrics(project, "eta_seconds", "replica_lag_seconds", "rows_per_second")
        line = wait_until(lambda: "rows_done" in (it := backfill.stderr.readline()) and it)
        yield from _fields("log", json.loads(line))
        backfill.send_signal(signal.SIGTERM)
        yield f"exit {backfill.finish(None).code}: backfill (SIGTERM)"


def _metrics(project, *awaited):
    with socket.create_server(("127.0.0.1", 0)) as unused:
        port = unused.getsockname()[1]
    watch = project.start("status", "--watch", "--json", "--metrics-port", port)

    def scrape():
        connection = HTTPConnection("127.0.0.1", port, timeout=30)
        with suppress(ConnectionError):
            connection.request("GET", "/metrics")
            families = text_string_to_metric_families(connection.getresponse().read().decode())
            samples = [sample for family in families for sample in family.samples]
            names = {sample.name.removeprefix("aegis_migrate_") for sample in samples}
            return names >= set(awaited) and samples
        return None

    for sample in wait_until(scrape, f"the metrics {awaited}"):
        yield from (f"metric {sample.name}, label {label}" for label in sample.labels)
    watch.send_signal(signal.SIGINT)
    yield f"exit {watch.finish(None).code}: status --watch (Ctrl-C)"


def _fields(report, value, path=""):
    if isinstance(value, list):
        for item in value:
            yield from _fields(report, item, f"{path}[]")
    elif isinstance(value, dict):
        for key, item in value.items():
            name = "*" if path == ".figures" else key  # a benchmark's figures depend on the CPU
            yield f"json {report}: {path}.{name}"
            if name not in _MAPS:
                yield from _fields(report, item, f"{path}.{name}")


PARTS = {part.__name__: part for part in (commands, playbook, python, sql, reports)}

if __name__ == "__main__":
    facts = {}
    with running_server() as server:
        scenario.prepare_server(server)
        for name, part in PARTS.items():
            with tempfile.TemporaryDirectory() as folder:
                facts[name] = sorted(set(part(Project(Path(folder), Database(server)))))
    with (Path(__file__).parent / __version__ / "surface.json").open("x") as file:
        print(json.dumps(facts, indent=1), file=file)
