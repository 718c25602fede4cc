"""The statements that one of the ledger's writers sends, and what each should do to the table.

A writer is alone in writing its rows, so it always knows what they must hold.
"""

import itertools
import random
import time
from typing import NamedTuple

from support.ledger_shapes import SHAPES
from support.ledger_styles import Expr, Style, bound, joined

OPERATIONS = (
    "insert",
    "update",
    "erase",
    "delete",
    "upsert",
    "copy",
    "transaction",
    "rolled_back",
    "update_note",
    "shaped_update",
    "carry_over",
    "orm_load",
    "orm_save",
    "read",
)


class Row(NamedTuple):
    note: str
    pii: str | None


class Loaded(NamedTuple):
    """A row as an ORM holds it between loading and saving."""

    id: int
    style: Style
    pii: str | None
    stored: dict


class Traffic:
    """Each of OPERATIONS is a method. It notes in `pending` what it is about to change."""

    def __init__(self, ledger, index, seed):
        self.ledger = ledger
        self.index = index
        self.random = random.Random(f"{seed}/{index}")
        self.table = ledger.table.replace("%", "%%")
        self.conn = None
        self.rows = {}
        self.pending = {}  # None stands for a deleted row.
        self.loaded = []
        self.longest_wait = 0.0
        self._ids = []
        self._serial = itertools.count()

    def adopt(self, rows, fresh_ids):
        self.rows, self._ids, self._fresh_ids = rows, list(rows), fresh_ids

    def commit_pending(self):
        for id, row in self.pending.items():
            if row is None:
                self.rows.pop(id, None)
            else:
                if id not in self.rows:
                    self._ids.append(id)
                self.rows[id] = row
        self.pending = {}

    def insert(self, style):
        self._insert(style, next(self._fresh_ids), Row(self._note(), self._secret_or_none()))

    def upsert(self, style):
        id = self._pick(style) if self.random.random() < 0.7 else next(self._fresh_ids)
        self._insert(style, id, Row(self._note(), self._secret_or_none()), upsert=True)

    def update(self, style):
        id, secret = self._pick(style), self._secret()
        self._update(id, self._current(id)._replace(pii=secret), style.write(secret))

    def erase(self, style):
        id = self._pick(style)
        self._update(id, self._current(id)._replace(pii=None), style.write(None))

    def update_note(self, style):
        id, note = self._pick(style), self._note()
        self._update(id, self._current(id)._replace(note=note), {"note": bound(note)})

    def shaped_update(self, style):
        """Write or erase through a join, a CTE, MERGE or the like."""
        if style.column is None:
            return self.update(style)
        id, secret = self._pick(style), self._secret() if self.random.random() < 0.6 else None
        shape = self.random.choice(list(SHAPES.values()))
        value = style.write(secret)[style.column]
        query = shape.sql.format(table=self.table, id=id, column=style.column, value=value.sql)
        return self._change(id, self._current(id)._replace(pii=secret), query, value.params)

    def carry_over(self, style):
        """Give the column the value that it has."""
        if style.column is None:
            return self.update_note(style)
        id, shape = self._pick(style), self.random.choice(list(SHAPES.values()))
        value = f"coalesce(NULL, {shape.other or 'p'}.{style.column})"
        query = shape.sql.format(table=self.table, id=id, column=style.column, value=value)
        self._change(id, self._current(id), query, ())
        return self._expect(style, id)

    def delete(self, style):
        id = self._pick(style)
        self._change(id, None, f"DELETE FROM {self.table} WHERE id = %s", (id,))

    def copy(self, style):
        records = []
        for id in itertools.islice(self._fresh_ids, 2):
            row = self.pending[id] = Row(self._note(), self._secret_or_none())
            columns = style.write(row.pii)
            values = joined(columns.values())
            stored = self.execute(f"SELECT {values.sql}", values.params).fetchone()
            records.append((id, row.note, *stored))
        statement = f"COPY {self.ledger.table} (id, note, {', '.join(columns)}) FROM STDIN"
        started = time.monotonic()
        with self.conn.cursor().copy(statement) as copy:
            for record in records:
                copy.write_row(record)
        self._waited_since(started)

    def transaction(self, _style, roll_back=False):
        steps = (self.insert, self.update, self.erase, self.delete, self.upsert, self.update_note)
        with self.conn.transaction(force_rollback=roll_back):
            for step in self.random.choices(steps, k=3):
                step(self.random.choice(self.ledger.deployed))
            if roll_back:
                touched, self.pending = list(self.pending), {}
        if roll_back:
            self._expect(self.ledger.deployed[0], touched[0])

    def rolled_back(self, style):
        self.transaction(style, roll_back=True)

    def orm_load(self, style):
        id = self._pick(style)
        stored = {}
        if columns := style.carried(self.ledger.knows_new_column):
            query = f"SELECT {', '.join(columns)} FROM {self.table} WHERE id = %s"
            stored = dict(zip(columns, self.execute(query, (id,)).fetchone(), strict=True))
        self.loaded.append(Loaded(id, style, self._current(id).pii, stored))

    def orm_save(self, style):
        """Write back a row loaded a while ago. As in any ORM, that undoes the writes since."""
        self.loaded = [loaded for loaded in self.loaded if self._current(loaded.id)]
        while len(self.loaded) < 4:
            self.orm_load(style)
        id, style, pii, stored = self.loaded.pop(self.random.randrange(len(self.loaded)))
        self._expect(style, id)
        columns = {name: bound(value) for name, value in stored.items()} or style.write(pii)
        if self.random.random() < 0.3:
            # Erasing a row that is erased already, beside a stale new value, would be a write of
            # the new column alone. No trigger could tell the two apart.
            pii = self._secret_or_none() if self._current(id).pii else self._secret()
            columns |= style.write(pii)
        note = self._note()
        self._update(id, Row(note, pii), columns | {"note": bound(note)})

    def read(self, style):
        # Deleted rows are still listed, and must stay away.
        self._expect(style, self.random.choice(self._ids) if self._ids else -1)

    def fetch(self, style, id):
        select = style.reading.select
        query = f"SELECT p.note, {select.sql} FROM {self.table} p WHERE p.id = %s"
        found = self.execute(query, (*select.params, id)).fetchone()
        return found and Row(found[0], style.reading.open(*found[1:]))

    def execute(self, query, params):
        started = time.monotonic()
        try:
            return self.conn.execute(query, params)
        finally:
            self._waited_since(started)

    def _waited_since(self, started):
        self.longest_wait = max(self.longest_wait, time.monotonic() - started)

    def _current(self, id):
        return self.pending.get(id, self.rows.get(id))

    def _expect(self, style, id):
        found, expected = self.fetch(style, id), self._current(id)
        if found != expected:
            self.ledger.problems.append(f"a read: {difference(id, expected, found)}")

    def _pick(self, style):
        """Choose a live row, and read it first, so that no write hides an earlier loss."""
        for _ in range(10 if self._ids else 0):
            # Favour rows in an ORM's hands and recent rows, so that writes meet each other.
            pools = ([it.id for it in self.loaded], self._ids[-5:], self._ids, self._ids)
            id = self.random.choice(self.random.choice(pools) or self._ids)
            if self._current(id):
                self._expect(style, id)
                return id
        raise NoRowLeft

    def _insert(self, style, id, row, upsert=False):
        columns = {"note": bound(row.note)} | style.write(row.pii)
        values = joined([bound(id), *columns.values()])
        query = f"INSERT INTO {self.table} (id, {', '.join(columns)}) VALUES ({values.sql})"
        if upsert:
            query += " ON CONFLICT (id) DO UPDATE SET "
            query += ", ".join(f"{name} = EXCLUDED.{name}" for name in columns)
        self._change(id, row, query, values.params)

    def _update(self, id, row, columns):
        sets = joined(Expr(f"{name} = {e.sql}", e.params) for name, e in columns.items())
        query = f"UPDATE {self.table} SET {sets.sql} WHERE id = %s"
        self._change(id, row, query, (*sets.params, id))

    def _change(self, id, row, query, params):
        self.pending[id] = row
        if self.execute(query, params).rowcount != 1:
            self.ledger.problems.append(f"row {id} was lost: no row for {query}")

    def _note(self):
        return f"note {self.index}/{next(self._serial)}"

    def _secret(self):
        return f"secret é {self.index}/{next(self._serial)} " + "x" * self.random.randrange(200)

    def _secret_or_none(self):
        return self._secret() if self.random.random() < 0.8 else None


class NoRowLeft(Exception):
    """The operation needs a row, and found only deleted ones."""


def difference(id, expected, found):
    """Say how a row differs from the ledger."""
    gone = expected is None or (expected.pii is None and found and found.pii is not None)
    return f"row {id} {'was revived' if gone else 'lost a write'}: {found}, not {expected}"
