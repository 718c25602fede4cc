"""The demo's database and files, as a user would have them on the day before a migration."""

import os
import secrets
import time
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import quote

import psycopg

from aegis_migrate.database.connection import Database
from aegis_migrate.database.quoting import literal
from aegis_migrate.keys import root
from aegis_migrate.playbook.model import DEFAULT_PLAYBOOK, Backfill
from aegis_migrate.sandbox.common import run_side_by_side
from aegis_migrate.sandbox.demo.application import NEW, Ledger, Version, made_up
from aegis_migrate.sandbox.install import SUPERUSER
from aegis_migrate.sandbox.server import Server

_DATABASE = "demo"
_LOAD_ROWS = 25_000  # in one statement
_TIMED_ROWS = 5_000
_INSERT = """INSERT INTO player (id, pii, email, phone)
    SELECT id, pgp_sym_encrypt(pii, $1), pgp_sym_encrypt(email, $1), phone
    FROM unnest($2::bigint[], $3::text[], $4::text[], $5::text[]) given (id, pii, email, phone)"""

_PLAYBOOK = """\
version = 2
name = "player-pii"

[keys]
root = {{ file = "root.key" }}

[[columns]]
table = "public.player"
column = "pii"
key = "pii"
roles = ["app"]
legacy.secret = {{ file = "passphrase" }}

[[columns]]
table = "public.player"
column = "email"
key = "email"
roles = ["app"]
legacy.secret = {{ file = "passphrase" }}
lookup = "caseless"
unique = true

[[columns]]
table = "public.player"
column = "phone"
key = "pii"
roles = ["app"]
legacy.form = "plain"

[cutover]
soak = "{milliseconds}ms"    # in production, a day or more
quiet = "{milliseconds}ms"   # in production, an hour or more
"""


@dataclass(frozen=True)
class Footprint:
    """The table's size and read speed, measured while nothing else runs."""

    rows: int
    value_bytes: float
    table_bytes: int
    rows_read_per_second: float


class Stage:
    def __init__(self, server: Server, wait_seconds: float) -> None:
        self.server = server
        self.folder = server.folder / "demo"
        self.passphrase = secrets.token_hex(16)
        self.ledger: Ledger = {}
        self.dsn = server.dsn(_DATABASE)
        self.application_dsn = server.dsn(_DATABASE, "app")
        self._write_files(wait_seconds)

    @property
    def playbook(self) -> Path:
        return self.folder / DEFAULT_PLAYBOOK

    @property
    def printable_dsn(self) -> str:
        """A connection string without the password, which stays in a file."""
        address = f"{SUPERUSER}@{self.server.host}:{self.server.port}/{_DATABASE}"
        return f"postgresql://{address}?passfile={quote(str(self.folder / 'pgpass'))}"

    def _write_files(self, wait_seconds: float) -> None:
        key = os.urandom(root.ROOT_KEY_LEN)
        self.server.install_root_keys([key])
        self.folder.mkdir(mode=0o700)
        private = {
            "root.key": key.hex(),
            "passphrase": self.passphrase,
            "pgpass": f"*:*:*:*:{self.server.password}",
        }
        for name, text in private.items():
            root.write_new_file(self.folder / name, f"{text}\n".encode())
        self.playbook.write_text(_PLAYBOOK.format(milliseconds=round(wait_seconds * 1000)))

    def load(self, rows: int) -> None:
        with Database(self.server.dsn()) as db:
            db.execute(f"CREATE DATABASE {_DATABASE}")
            db.execute(f"CREATE ROLE app LOGIN PASSWORD {literal(self.server.password)}")
        self.ledger.update((player, made_up(player)) for player in range(1, rows + 1))
        cores = min(4, Backfill().workers)
        with Database(self.dsn) as db:
            db.execute(
                """CREATE EXTENSION pgcrypto;
                CREATE EXTENSION pg_stat_statements;
                CREATE TABLE player (id bigint PRIMARY KEY, pii bytea, email bytea, phone text);
                GRANT SELECT, INSERT, UPDATE, DELETE ON player TO app"""
            )
            for first in range(1, rows + 1, _LOAD_ROWS * cores):
                ids = range(first, min(rows + 1, first + _LOAD_ROWS * cores))
                shares = [list(ids[core::cores]) for core in range(min(cores, len(ids)))]
                run_side_by_side(self.dsn, [self._insert(share) for share in shares])
            db.execute("VACUUM ANALYZE player")

    def _insert(self, ids: list[int]) -> tuple[str, *tuple[object, ...]]:
        pii, email, phone = map(list, zip(*(self.ledger[player] for player in ids), strict=True))
        return _INSERT, self.passphrase, ids, pii, email, phone

    def footprint(self, version: Version) -> Footprint:
        scan = f"""SELECT count(*), sum(length(pii)) FROM
            (SELECT {version.reads[0]} AS pii FROM player p LIMIT {_TIMED_ROWS}) AS sample"""
        sizes = f"""SELECT count(*), avg(length({version.columns[0]}))::float8,
            pg_table_size('player') FROM player"""
        with psycopg.connect(self.application_dsn, autocommit=True) as connection:
            connection.execute("SET max_parallel_workers_per_gather = 0")
            rows, value_bytes, table_bytes = connection.execute(sizes).fetchall()[0]
            began = time.perf_counter()
            read = connection.execute(scan, {"secret": self.passphrase}).fetchall()[0][0]
            return Footprint(rows, value_bytes, table_bytes, read / (time.perf_counter() - began))

    def rewritten_table_bytes(self) -> int:
        with Database(self.dsn) as db:
            db.execute("VACUUM FULL player")
            return int(db.value("SELECT pg_table_size('player')"))

    def wrong_rows(self, version: Version = NEW) -> int:
        """Rows that are lost, revived, or not what the application last wrote."""
        missing, wrong = set(self.ledger), 0
        with psycopg.connect(self.application_dsn) as connection:
            everything = f"SELECT id, {', '.join(version.reads)} FROM player p"
            rows = connection.cursor().stream(everything, {"secret": self.passphrase})
            for player, *values in rows:
                wrong += player not in missing or tuple(values) != self.ledger[player]
                missing.discard(player)
        return wrong + len(missing)
