"""The demo's application. It remembers every write, and so knows what each read must return."""

import hashlib
import json
import random
import threading
import time
from collections import Counter
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import psycopg

from aegis_migrate.errors import AegisMigrateError

CLIENTS = 2
PROFILE_BYTES = 240
_THINKING_SECONDS = 0.002
_ACTIONS = {"read": 60, "update": 25, "insert": 8, "delete": 4, "erase": 3}
_SEARCHES = 20  # their weight among the actions, once they begin
SEARCH = "SELECT id FROM player p WHERE email_is(p, %(search)s)"


class Player(NamedTuple):
    pii: str | None = None  # a profile, under pgcrypto
    email: str | None = None  # under pgcrypto too, and gains a lookup
    phone: str | None = None  # plaintext, until it is migrated


ERASED = Player()
Ledger = dict[int, Player]


@dataclass(frozen=True)
class Version:
    """All that differs between the application before its one deploy and after.

    Each field has SQL for the three values of a Player.
    """

    columns: tuple[str, str, str]
    reads: tuple[str, str, str]
    writes: tuple[str, str, str]

    def sql(self, action: str) -> str:
        columns, writes = ", ".join(self.columns), ", ".join(self.writes)
        update = f"UPDATE player SET ({columns}) = ({writes}) WHERE id = %(id)s"
        return {
            "read": f"SELECT {', '.join(self.reads)} FROM player p WHERE id = %(id)s",
            "update": update,
            "erase": update,
            "insert": f"INSERT INTO player (id, {columns}) VALUES (%(id)s, {writes})",
            "delete": "DELETE FROM player WHERE id = %(id)s",
            "search": SEARCH,
        }[action]


OLD = Version(
    columns=("pii", "email", "phone"),
    reads=("pgp_sym_decrypt(pii, %(secret)s)", "pgp_sym_decrypt(email, %(secret)s)", "phone"),
    writes=(
        "pgp_sym_encrypt(%(pii)s, %(secret)s)",
        "pgp_sym_encrypt(%(email)s, %(secret)s)",
        "%(phone)s",
    ),
)
NEW = Version(
    columns=("pii_aegis", "email_aegis", "phone_aegis"),
    reads=("p.pii_plain", "p.email_plain", "p.phone_plain"),
    writes=(
        "aegis_encrypt(%(pii)s, 'pii')",
        "aegis_encrypt(%(email)s, 'email')",
        "aegis_encrypt(%(phone)s, 'pii')",
    ),
)


def made_up(player: int, revision: int = 0) -> Player:
    """Personal data that is different for each player and revision. No country has code 999."""
    fields = {"name": f"Player {player}", "notes": ""}
    room = PROFILE_BYTES - len(json.dumps(fields))
    fields["notes"] = hashlib.shake_128(f"{player} {revision}".encode()).hexdigest(room)[:room]
    email = f"player{player}{f'.{revision}' if revision else ''}@example.com"
    return Player(json.dumps(fields), email, f"+999 {revision:04} {player:07}")


@dataclass(frozen=True)
class Query:
    stage: str
    action: str
    seconds: float
    problem: str | None


class Application:
    """Runs inside `with` blocks. Each client has players of its own, so the ledger is exact."""

    def __init__(self, dsn: str, passphrase: str, ledger: Ledger, stage: str) -> None:
        self.stage = stage  # a label for the queries that begin from now on
        self.queries: list[Query] = []
        self._dsn = dsn
        self._passphrase = passphrase
        self._ledger = ledger
        self._players = [list(range(1 + n, len(ledger) + 1, CLIENTS)) for n in range(CLIENTS)]
        self._version = OLD
        self._actions = _ACTIONS
        self._stop = threading.Event()
        self._done = Counter[int]()
        self._clients: list[threading.Thread] = []

    def __enter__(self) -> Self:
        self._stop.clear()
        self._clients = [threading.Thread(target=self._serve, args=(n,)) for n in range(CLIENTS)]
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
        self._version, self._actions = version, _ACTIONS
        self.let_run(0, queries=2)

    def begin_searching(self) -> None:
        """Call it after the flip. Before that, each search would decrypt the whole table."""
        self._actions = _ACTIONS | {"search": _SEARCHES}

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
        chance, players = random.Random(number + self._done[number]), self._players[number]
        try:
            connection = psycopg.connect(self._dsn, autocommit=True)
        except psycopg.OperationalError:
            return  # `let_run` reports it
        with connection:
            while not self._stop.wait(_THINKING_SECONDS) and not connection.broken:
                actions = self._actions
                (action,) = chance.choices(list(actions), list(actions.values()))
                if action == "insert":
                    players.append(players[-1] + CLIENTS)
                # The newest players are the busiest, so many reads follow a write.
                player = chance.choice(players[-20:] if chance.random() < 0.3 else players)
                player = players[-1] if action == "insert" else player
                values = ERASED if action == "erase" else made_up(player, self._done[number] + 1)
                self._query(connection, action, player, values)
                self._done[number] += 1

    def _query(
        self, connection: psycopg.Connection[Any], action: str, player: int, values: Player
    ) -> None:
        # An erased player is searched for by the first address, which must no longer be found.
        email = self._ledger.get(player, ERASED).email or made_up(player).email
        params = {"id": player, "secret": self._passphrase, "search": str(email).upper()}
        stage, began = self.stage, time.perf_counter()
        try:
            cursor = connection.execute(self._version.sql(action), params | values._asdict())
        except psycopg.Error as error:
            problem: str | None = f"failed with {type(error).__name__}"
        else:
            right = self._settle(cursor, action, player, values)
            problem = None if right else "gave a wrong answer"
        self.queries.append(Query(stage, action, time.perf_counter() - began, problem))

    def _settle(
        self, cursor: psycopg.Cursor[Any], action: str, player: int, values: Player
    ) -> bool:
        """Enters a write in the ledger. False if the server's answer disagrees with the ledger."""
        exists = action == "insert" or player in self._ledger
        if action == "read":
            return cursor.fetchall() == ([self._ledger[player]] if exists else [])
        if action == "search":
            has_email = exists and self._ledger[player] != ERASED
            return cursor.fetchall() == ([(player,)] if has_email else [])
        if action == "delete":
            self._ledger.pop(player, None)
        elif exists:
            self._ledger[player] = values
        return cursor.rowcount == exists
