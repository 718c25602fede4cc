"""The demo's application. It remembers every write, and so knows what each read must return."""

import hashlib
import json
import random
import threading
import time
from collections import Counter
from dataclasses import dataclass
from typing import Any, Self

import psycopg

from aegis_migrate.errors import AegisMigrateError

CLIENTS = 2
PROFILE_BYTES = 240
_THINKING_SECONDS = 0.002
_ACTIONS = {"read": 60, "update": 25, "insert": 8, "delete": 4, "erase": 3}

Ledger = dict[int, str | None]  # each player's plaintext; None once it is erased


@dataclass(frozen=True)
class Version:
    """All that differs between the application before its one deploy and after."""

    column: str
    read: str
    write: str

    def sql(self, action: str) -> str:
        return {
            "read": f"SELECT {self.read} FROM player p WHERE id = %(id)s",
            "update": f"UPDATE player SET {self.column} = {self.write} WHERE id = %(id)s",
            "insert": f"INSERT INTO player (id, {self.column}) VALUES (%(id)s, {self.write})",
            "delete": "DELETE FROM player WHERE id = %(id)s",
            "erase": f"UPDATE player SET {self.column} = NULL WHERE id = %(id)s",
        }[action]


OLD = Version(
    "pii", "pgp_sym_decrypt(pii, %(passphrase)s)", "pgp_sym_encrypt(%(pii)s, %(passphrase)s)"
)
NEW = Version("pii_aegis", "p.pii_plain", "aegis_encrypt(%(pii)s, 'pii')")


def profile(player: int, revision: int = 0) -> str:
    """Made-up personal data, different for each player and revision."""
    fields = {"name": f"Player {player}", "email": f"player{player}@example.com", "notes": ""}
    room = PROFILE_BYTES - len(json.dumps(fields))
    fields["notes"] = hashlib.shake_128(f"{player} {revision}".encode()).hexdigest(room)[:room]
    return json.dumps(fields)


@dataclass(frozen=True)
class Query:
    stage: str
    action: str
    seconds: float
    problem: str | None


class Application:
    """Runs inside a `with` block. Each client has players of its own, so the ledger is exact."""

    def __init__(self, dsn: str, passphrase: str, ledger: Ledger, stage: str) -> None:
        self.stage = stage  # a label for the queries that begin from now on
        self.queries: list[Query] = []
        self._dsn = dsn
        self._passphrase = passphrase
        self._ledger = ledger
        self._first_rows = len(ledger)
        self._version = OLD
        self._stop = threading.Event()
        self._done = Counter[int]()
        self._clients = [threading.Thread(target=self._serve, args=(n,)) for n in range(CLIENTS)]

    def __enter__(self) -> Self:
        for client in self._clients:
            client.daemon = True
            client.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._stop.set()
        for client in self._clients:
            client.join(10)

    def deploy(self, version: Version) -> None:
        """Returns once no query of the earlier version is running."""
        self._version = version
        self.let_run(0, queries=2)

    def let_run(self, seconds: float, queries: int = 25) -> None:
        """Waits this long, and until each client has made this many more queries."""
        wanted = [self._done[number] + queries for number in range(CLIENTS)]
        time.sleep(seconds)
        for number, client in enumerate(self._clients):
            while self._done[number] < wanted[number]:
                if not client.is_alive():
                    raise AegisMigrateError("The demo's application lost its connection.")
                time.sleep(0.01)

    def _serve(self, number: int) -> None:
        chance = random.Random(number)
        players = list(range(1 + number, self._first_rows + 1, CLIENTS))
        try:
            connection = psycopg.connect(self._dsn, autocommit=True)
        except psycopg.OperationalError:
            return  # `let_run` reports it
        with connection:
            while not self._stop.wait(_THINKING_SECONDS) and not connection.broken:
                (action,) = chance.choices(list(_ACTIONS), list(_ACTIONS.values()))
                if action == "insert":
                    players.append(players[-1] + CLIENTS)
                # The newest players are the busiest, so many reads follow a write.
                player = chance.choice(players[-20:] if chance.random() < 0.3 else players)
                player = players[-1] if action == "insert" else player
                self._query(connection, action, player, profile(player, self._done[number] + 1))
                self._done[number] += 1

    def _query(
        self, connection: psycopg.Connection[Any], action: str, player: int, pii: str
    ) -> None:
        stage, began = self.stage, time.perf_counter()
        params = {"id": player, "pii": pii, "passphrase": self._passphrase}
        try:
            cursor = connection.execute(self._version.sql(action), params)
        except psycopg.Error as error:
            problem: str | None = f"failed with {type(error).__name__}"
        else:
            problem = None if self._settle(cursor, action, player, pii) else "gave a wrong answer"
        self.queries.append(Query(stage, action, time.perf_counter() - began, problem))

    def _settle(self, cursor: psycopg.Cursor[Any], action: str, player: int, pii: str) -> bool:
        """Enters a write in the ledger. False if the server's answer disagrees with the ledger."""
        exists = action == "insert" or player in self._ledger
        if action == "read":
            return cursor.fetchall() == ([(self._ledger[player],)] if exists else [])
        if action == "delete":
            self._ledger.pop(player, None)
        elif exists:
            self._ledger[player] = None if action == "erase" else pii
        return cursor.rowcount == exists
