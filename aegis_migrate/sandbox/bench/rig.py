"""Where a benchmark runs: a server, tables of known values, and fresh copies to work on."""

import logging
import os
import secrets
import shutil
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TypeVar

from aegis_migrate.ciphers.envelope import CIPHERS
from aegis_migrate.database import catalog
from aegis_migrate.database.connection import Database
from aegis_migrate.database.quoting import ident, literal
from aegis_migrate.errors import AegisMigrateError
from aegis_migrate.keys import editing, root
from aegis_migrate.keys.keyring import Keyring
from aegis_migrate.migration import runner
from aegis_migrate.migration.session import Session
from aegis_migrate.playbook import parse
from aegis_migrate.playbook.model import Backfill, Playbook
from aegis_migrate.sandbox import account
from aegis_migrate.sandbox.bench import figures, host, scratch
from aegis_migrate.sandbox.bench.figures import Report
from aegis_migrate.sandbox.bench.scratch import SCHEMA
from aegis_migrate.sandbox.common import run_side_by_side
from aegis_migrate.sandbox.server import Server, Settings

log = logging.getLogger(__name__)
T = TypeVar("T")

VALUE_BYTES = 240
# No name that a user's table would have: `drop` looks for those in pg_stat_statements.
COPY = f"{SCHEMA}.bench_copy"
LEGACY, NEW, READER = "bench_value", "bench_value_aegis", "bench_value_plain"
_CHECKED_ROWS = 1000

_PLAYBOOK = f"""\
version = 2
name = "{SCHEMA}"
keys.root = {{ file = "root.key" }}
cutover = {{ soak = "0s", quiet = "0s" }}

[[columns]]
table = "{COPY}"
column = "{LEGACY}"
key = "{SCHEMA}.aegis-128l"
legacy.secret = {{ file = "passphrase" }}
"""


@dataclass(frozen=True)
class Source:
    """A loaded table of pgcrypto values."""

    table: str
    rows: int
    size: int
    options: str


def plaintext(size: int = VALUE_BYTES, id: str = "id") -> str:
    """SQL for a row's JSON of exactly this size."""
    fields = '"name":"Player #","email":"player#@example.com",' if size >= 100 else ""
    start = f"""replace('{{"id":#,{fields}"note":"', '#', ({id})::text)"""
    filler = f"encode(sha512(int8send(({id})::bigint)), 'base64')"
    return f"""rpad({start}, {size - 2}, translate({filler}, chr(10), '')) || '"}}'"""


def timed(action: Callable[[], object]) -> float:
    began = time.perf_counter()
    action()
    return time.perf_counter() - began


class Rig:
    def __init__(
        self, db: Database, server: Server | None, playbook: Playbook, roots: list[bytes]
    ) -> None:
        self.db = db
        self.server = server
        self.folder = playbook.path.parent
        self.playbook = playbook
        self._roots = roots
        # Made for this benchmark and guarding nothing, so it may stand in SQL.
        self.passphrase = (self.folder / "passphrase").read_text()
        self._pgcrypto = ident(catalog.extension_schema(db, "pgcrypto") or "")
        self._aegis = ident(catalog.extension_schema(db, "pg_aegis") or "")
        self._sources: dict[tuple[int, int, str], Source] = {}
        keyring, owner = Keyring(roots), db.value("SELECT current_user")
        with editing.editing(db, keyring):
            for name, cipher in CIPHERS.items():
                editing.add_version(db, keyring, f"{SCHEMA}.{name}", cipher, [owner])

    def report(self, benchmark: str, rows: int, runs: int) -> Report:
        status = catalog.extension_status(self.db) or {}
        postgres = {
            "version": self.db.value("SHOW server_version"),
            "embedded": self.server is not None,
            "fsync": self.db.value("SHOW fsync"),
            "paths": {"aes": status.get("aes")},
        }
        setting = {**host.describe(), "postgres": postgres, "rows": rows, "runs": runs}
        return Report(benchmark, setting)

    def take_turns(self, sides: Mapping[str, Callable[[], T]], runs: int) -> dict[str, list[T]]:
        return figures.take_turns(
            sides, runs, lambda run, name: log.info("Run %d of %d: %s.", run, runs, name)
        )

    def pgp_encrypt(self, text: str, options: str = "") -> str:
        arguments = [text, literal(self.passphrase), *([literal(options)] if options else [])]
        return f"{self._pgcrypto}.pgp_sym_encrypt({', '.join(arguments)})"

    def pgp_decrypt(self, value: str) -> str:
        return f"{self._pgcrypto}.pgp_sym_decrypt({value}, {literal(self.passphrase)})"

    def aegis_encrypt(self, text: str, cipher: str = "aegis-128l") -> str:
        return f"{self._aegis}.aegis_encrypt({text}, '{SCHEMA}.{cipher}')"

    def aegis_decrypt(self, value: str) -> str:
        return f"{self._aegis}.aegis_decrypt({value}, '{SCHEMA}.aegis-128l')"

    def source(self, rows: int, size: int = VALUE_BYTES, options: str = "") -> Source:
        """Loads a table, unless it is loaded already."""
        if (rows, size, options) in self._sources:
            return self._sources[rows, size, options]
        log.info(
            "Loading %s values of %s bytes (%s).",
            f"{rows:,}",
            f"{size:,}",
            options or "default options",
        )
        table = f"{SCHEMA}.bench_source_{len(self._sources)}"
        self.db.execute(f"CREATE UNLOGGED TABLE {table} (id bigint, {LEGACY} bytea)")
        cores = min(4, Backfill().workers) if self.server else 2
        insert = f"""INSERT INTO {table} SELECT id, {self.pgp_encrypt(plaintext(size), options)}
            FROM generate_series($1::bigint, {rows}, {cores}) id"""
        run_side_by_side(self.db.dsn, [(insert, 1 + core) for core in range(cores)])
        self.db.execute(f"VACUUM ANALYZE {table}")
        self._sources[rows, size, options] = Source(table, rows, size, options)
        return self._sources[rows, size, options]

    def empty_copy(self) -> None:
        scratch.forget_migration(self.db)
        self.db.execute(f"DROP TABLE IF EXISTS {COPY} CASCADE")
        self.db.execute(f"CREATE TABLE {COPY} (id bigint, {LEGACY} bytea)")

    def fresh_copy(self, source: Source, times: int = 1) -> None:
        """With `times`, the same values come again under further ids."""
        self.empty_copy()
        for turn in range(times):
            self.db.execute(
                f"INSERT INTO {COPY} SELECT id + {turn * source.rows}, {LEGACY}"
                f" FROM {source.table} ORDER BY id"
            )
        self.db.execute(f"ALTER TABLE {COPY} ADD PRIMARY KEY (id)")
        self.db.execute(f"VACUUM ANALYZE {COPY}")

    def settle(self) -> None:
        """So that no side pays for another's writes. A user's server is not ours to checkpoint."""
        if self.server:
            self.db.execute("CHECKPOINT")

    @contextmanager
    def migrating(self, to: int, workers: int = 1, options: str = "") -> Iterator[Session]:
        """A real migration of the copy, brought to this phase."""
        (column,) = self.playbook.columns
        playbook = replace(
            self.playbook,
            columns=(replace(column, legacy=replace(column.legacy, options=options)),),
            backfill=Backfill(workers=workers),
        )
        with self.session(playbook) as session:
            runner.advance(session, to)
            yield session

    def session(self, playbook: Playbook) -> Session:
        overrides = {"readers": "only the benchmark reads its table"}
        is_ours = self.server is not None
        return Session(playbook, self.db.dsn, overrides, roots=self._roots, keeps_history=is_ours)

    def check_copy(self, source: Source, rows: int) -> None:
        """Every row has a new value, and a sample opens, on the server, to what was loaded."""
        expected = plaintext(source.size, f"(id - 1) % {source.rows} + 1")
        filled, wrong = self.db.rows(
            f"""SELECT count({NEW}), count(*) FILTER (WHERE CASE
                WHEN id % {max(1, rows // _CHECKED_ROWS)} = 0
                THEN {self.aegis_decrypt(NEW)} IS DISTINCT FROM {expected} END) FROM {COPY}"""
        )[0]
        require(filled == rows and not wrong, f"{filled:,} of {rows:,} rows filled, {wrong} wrong")

    def table_bytes(self, db: Database | None = None) -> int:
        return int((db or self.db).value(f"SELECT pg_table_size('{COPY}')"))

    @property
    def why_no_cpu(self) -> str | None:
        if self.server is None:
            return "the server is not the embedded one"
        return None if host.can_list_children() else "this host has no /proc that lists children"

    def cpu_seconds(self) -> float:
        """What the server has used so far; 0 where `why_no_cpu` has a reason."""
        if self.server is None or self.why_no_cpu:
            return 0
        postmaster = (self.server.data_directory / "postmaster.pid").read_text().split()[0]
        return host.tree_cpu_seconds(int(postmaster))

    def program(self, name: str) -> str | None:
        return str(self.server.bin(name)) if self.server else shutil.which(name)


def require(is_right: bool, found: str) -> None:
    if not is_right:
        raise AegisMigrateError(
            f"The benchmark's result is wrong: {found}.",
            "No figure is reported. Please report this as a bug.",
        )


@contextmanager
def embedded(
    version: int, settings: Settings | None = None, wal_segment_mb: int | None = None
) -> Iterator[Rig]:
    """Without settings it has PostgreSQL's own defaults, so fsync is on."""
    log.info("Starting a throwaway PostgreSQL %d.", version)
    with Server(version) as server:
        if settings or wal_segment_mb:
            server.stop()
            if wal_segment_mb:
                size = f"--wal-segsize={wal_segment_mb}"
                account.run([server.bin("pg_resetwal"), size, server.data_directory])
            server.settings.update(settings or {})
            server.start()
        server.install_root_keys([os.urandom(root.ROOT_KEY_LEN)])
        with Database(server.dsn()) as db:
            db.execute("CREATE EXTENSION pgcrypto")
        with _rig(server.dsn(), server.root_keys, server) as rig:
            yield rig


@contextmanager
def borrowed(dsn: str, playbook: Playbook) -> Iterator[Rig]:
    """A user's database. Of their playbook, only the root key is used."""
    with _rig(dsn, root.load(playbook.root), None) as rig:
        yield rig


@contextmanager
def _rig(dsn: str, roots: Sequence[bytes], server: Server | None) -> Iterator[Rig]:
    with ExitStack() as stack:
        parent = server.folder if server else None
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory("", "aegis-bench-", parent)))
        (folder / "passphrase").write_text(secrets.token_hex(16))
        (folder / "bench.toml").write_text(_PLAYBOOK)
        playbook = parse.load(folder / "bench.toml")
        db = stack.enter_context(Database(dsn))
        stack.enter_context(scratch.scratch_schema(db, playbook, roots))
        yield Rig(db, server, playbook, list(roots))
