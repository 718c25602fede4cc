"""An application that keeps writing to a table, and remembers what every row must hold.

ledger = Ledger(db.dsn).create(500, cheap=True)
with ledger:
    ...                       # add the column and the triggers
    ledger.deploy("both")
    ledger.wait_for_traffic()
    ledger.check()            # at any time: the writers pause for it
"""

import itertools
from collections import Counter
from contextlib import ExitStack, contextmanager

import psycopg

from support import wait_until
from support.ledger_styles import NewStyle, OldStyle
from support.ledger_traffic import Row, difference
from support.ledger_writer import Writer

PASSPHRASE = "correct-horse-battery-staple-032"
# Only the writers are the application. The `readers` gate should not see the comparison.
_UNTRACKED = """SELECT set_config('pg_stat_statements.track', 'none', true)
    WHERE current_setting('is_superuser')::bool"""


class Ledger:
    """`table` is written as in SQL. `dsn` may be replaced at any time, as in a failover.

    `styles` replaces or adds versions of the application, by the names that `deploy` takes.
    `pace` is each writer's pause between operations, in seconds.
    `among` is SQL for the rows that `check` compares, where the table has others too.
    With `lock_timeout`, a statement that waits longer for a lock is a problem. No pooler takes it.
    """

    def __init__(
        self,
        dsn,
        table="player",
        passphrase=PASSPHRASE,
        key="pii",
        writers=3,
        seed=1,
        tolerate_disconnects=False,
        styles=None,
        pace=0.01,
        among="true",
        lock_timeout=None,
    ):
        self.dsn = dsn
        self.table = table
        self.passphrase = passphrase
        self.key = key
        self.tolerate_disconnects = tolerate_disconnects
        self.pace = pace
        self.among = among
        self.options = lock_timeout and f"-c lock_timeout={lock_timeout}"
        self.styles = {"old": OldStyle(passphrase), "new": NewStyle(key)} | (styles or {})
        self.deployed = [self.styles["old"]]
        self.problems = []
        self._knows_new_column = False
        self._writers = [Writer(self, index, seed) for index in range(writers)]

    def create(self, rows, cheap=False):
        """Create and fill the table. `cheap` values derive their keys about 100 times faster."""
        initial = {
            id: Row(f"note {id}", f"secret é {id}" if id % 17 else None)
            for id in range(1, rows + 1)
        }
        table = self.table.replace("%", "%%")
        with self.connect() as conn:
            conn.execute(f"CREATE TABLE {self.table} (id bigint PRIMARY KEY, note text, pii bytea)")
            conn.execute(
                f"""INSERT INTO {table} SELECT id, note, pgp_sym_encrypt(pii, %s, %s)
                    FROM unnest(%s::bigint[], %s::text[], %s::text[]) AS given (id, note, pii)""",
                (
                    self.passphrase,
                    "s2k-count=1024" if cheap else "",
                    list(initial),
                    [row.note for row in initial.values()],
                    [row.pii for row in initial.values()],
                ),
            )
        count = len(self._writers)
        for index, writer in enumerate(self._writers):
            own = {id: row for id, row in initial.items() if id % count == index}
            writer.traffic.adopt(own, itertools.count(rows + 1 + index, count))
        return self

    def __enter__(self):
        with ExitStack() as stack:
            for writer in self._writers:
                writer.start()
                stack.callback(writer.join)
                stack.callback(writer.ask_to_stop)
            self._running = stack.pop_all()
        return self

    def __exit__(self, *_):
        for writer in self._writers:
            writer.ask_to_stop()
        self._running.close()

    def connect(self, dsn=None):
        # Nothing is prepared: that would not survive a pooler.
        return psycopg.connect(
            dsn or self.dsn,
            autocommit=True,
            prepare_threshold=None,
            client_encoding="UTF8",
            connect_timeout=10,
            options=self.options,
        )

    @contextmanager
    def paused(self):
        """Hold every writer between two operations."""
        with ExitStack() as stack:
            for writer in self._writers:
                stack.enter_context(writer.busy)
            yield

    def deploy(self, version):
        """Switch to "old", "new" or "both". On return, no writer uses any other SQL."""
        names = ("old", "new") if version == "both" else (version,)
        with self.paused():
            self.deployed = [self.styles[name] for name in names]
            self._forget_loaded(lambda loaded: loaded.style not in self.deployed)

    @property
    def knows_new_column(self):
        """Whether the old version's ORM loads and saves `pii_aegis` too. Set like a deploy."""
        return self._knows_new_column

    @knows_new_column.setter
    def knows_new_column(self, knows):
        with self.paused():
            self._knows_new_column = knows
            self._forget_loaded(lambda loaded: "pii_aegis" in loaded.stored and not knows)

    def _forget_loaded(self, obsolete):
        for writer in self._writers:
            writer.traffic.loaded = list(itertools.filterfalse(obsolete, writer.traffic.loaded))

    @property
    def rows(self):
        """What the table must hold, by id. Exact while the writers are paused or stopped."""
        return {id: row for w in self._writers for id, row in w.traffic.rows.copy().items()}

    @property
    def done(self):
        """How many operations of each kind have succeeded."""
        return sum((Counter(dict(writer.done)) for writer in self._writers), Counter())

    @property
    def disconnects(self):
        return sum(writer.disconnects for writer in self._writers)

    @property
    def longest_wait(self):
        """The seconds that the slowest statement took."""
        return max(writer.traffic.longest_wait for writer in self._writers)

    def wait_for_traffic(self, n=60):
        """Return after n more operations, or fail as soon as anything has gone wrong."""
        goal = self.done.total() + n
        wait_until(lambda: self.problems or self.done.total() >= goal, "the ledger's traffic")
        _assert_none(self.problems)

    def check(self, may_lack="pii_aegis"):
        """Assert that nothing failed, and that every way to read the table gives the ledger.

        `may_lack` is the column that may still be NULL beside the other's value: "pii" during a
        rebuild, and None to demand both. A column that stands alone must always be complete.
        """
        with self.paused(), self.connect() as conn, conn.transaction():
            conn.execute(_UNTRACKED)
            columns = self._columns(conn)
            assert columns, f"{self.table} has neither column"
            problems = list(self.problems)
            for column in columns:
                reading = self.styles["old" if column == "pii" else "new"].column_reading
                optional = column == may_lack and len(columns) == 2
                problems += self._compare(conn, column, reading, skip_nulls=optional)
            if self._has_reader(conn):
                problems += self._compare(conn, "pii_plain", NewStyle(self.key).reading)
        _assert_none(problems)

    def _columns(self, conn):
        query = """SELECT attname FROM pg_attribute
                   WHERE attrelid = %s::regclass AND attname IN ('pii', 'pii_aegis')"""
        return [name for (name,) in conn.execute(query, (self.table,))]

    def _has_reader(self, conn):
        query = """SELECT 1 FROM pg_proc JOIN pg_class ON reltype = proargtypes[0]
                   WHERE proname = 'pii_plain' AND pg_class.oid = %s::regclass"""
        return conn.execute(query, (self.table,)).fetchone()

    def _compare(self, conn, source, reading, skip_nulls=False):
        expected, where = self.rows, f"p.{source} IS NOT NULL" if skip_nulls else "true"
        rows = f"FROM {self.table.replace('%', '%%')} p WHERE {self.among} AND {where}"
        found = {}
        # An empty column is not opened: the function that would open it may not exist yet.
        if conn.execute(f"SELECT EXISTS (SELECT {rows})", ()).fetchone()[0]:
            query = f"SELECT p.id, p.note, {reading.select.sql} {rows}"
            for id, note, *values in conn.execute(query, reading.select.params):
                found[id] = Row(note, reading.open(*values))
        return [
            f"{source}: {difference(id, expected.get(id), found.get(id))}"
            for id in sorted(found if skip_nulls else found | expected)
            if found.get(id) != expected.get(id)
        ]


def _assert_none(problems):
    if problems:
        raise AssertionError("\n".join([f"{len(problems)} against the ledger:", *problems[:10]]))
