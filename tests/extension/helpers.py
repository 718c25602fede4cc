"""Small steps that the extension's tests share."""

import psycopg
import pytest

from extension.keystore import PASSPHRASE, QUICK

MARKED = "the marker"


def one(conn, query, params=None):
    return conn.execute(query, params).fetchone()[0]


def refusal(conn, query, params=None):
    """The SQLSTATE, and all the text, of the error that a statement must raise."""
    with pytest.raises(psycopg.Error) as raised:
        conn.execute(query, params)
    found = raised.value.diag
    parts = (found.message_primary, found.message_detail, found.message_hint)
    return f"{found.sqlstate}: " + " / ".join(filter(None, parts))


def notices(conn):
    """A list that collects the connection's warnings."""
    seen = []
    conn.add_notice_handler(lambda notice: seen.append(notice.message_primary))
    return seen


def pgp(text):
    return f"pgp_sym_encrypt('{text}', '{PASSPHRASE}', '{QUICK}')"


def aegis(text):
    return f"aegis_encrypt('{text}', 'pii')"


def add_trigger(conn, mode="forward", table="t", record="record"):
    conn.execute(
        f"""CREATE TRIGGER "~aegis_pii" BEFORE INSERT OR UPDATE ON {table} FOR EACH ROW
            WHEN (pg_catalog.num_nulls(NEW.legacy, NEW.sealed) >= 0)
            EXECUTE FUNCTION aegis_dual_write('{record}', '{mode}', 'legacy_writes', 'new_writes');
            ALTER TABLE {table} ENABLE ALWAYS TRIGGER "~aegis_pii" """
    )


def close(conn):
    """Close the new column, as `dual-write` does."""
    conn.execute(
        """CREATE SCHEMA aegis_migrate; CREATE SEQUENCE aegis_migrate.new_writes_closed;
        CREATE SEQUENCE aegis_migrate.new_writes_unfilled"""
    )


def as_worker(conn, statement):
    with conn.transaction():
        conn.execute("SET LOCAL aegis_migrate.worker = on")
        conn.execute(statement)


class Pair:
    """Table t, with its two columns known by their roles: `source`, and `copy`, which follows it.

    Row 1 has both columns, and row 2 has no copy yet. Both hold 'old'. The mode is "open",
    "closed" or "rebuild".
    """

    def __init__(self, keys, mode="open", partitioned=False):
        self.db, self.conn = keys.db, keys.db.conn
        self.key = keys.add()
        sides = [("legacy", pgp), ("sealed", aegis)]
        (self.source, in_source), (self.copy, in_copy) = sides[:: -1 if mode == "rebuild" else 1]
        self.words = {"source": self.source, "copy": self.copy}
        for text in ("old", "x", "y"):
            self.words |= {f"source_{text}": in_source(text), f"copy_{text}": in_copy(text)}

        table = "CREATE TABLE t (id int PRIMARY KEY, note text, legacy bytea, sealed bytea)"
        self.conn.execute(table + (_PARTITIONS if partitioned else ""))
        self.run(
            """INSERT INTO t (id, {source}, {copy})
               VALUES (1, {source_old}, {copy_old}), (2, {source_old}, NULL)"""
        )
        keys.add_record()
        add_trigger(self.conn, "rebuild" if mode == "rebuild" else "forward")
        if mode == "closed":
            close(self.conn)

    def sql(self, template):
        return template.format(**self.words)

    def run(self, template):
        self.conn.execute(self.sql(template))

    def read(self, id, table="t"):
        """The plaintexts of the source and of the copy, by pgcrypto and pyaegis."""
        legacy, sealed = self.conn.execute(
            f"SELECT pgp_sym_decrypt(legacy, %s), sealed FROM {table} WHERE id = %s",
            [PASSPHRASE, id],
        ).fetchone()
        opened = sealed and (MARKED if len(sealed) == 21 else self.key.open(sealed).decode())
        plain = {"legacy": legacy, "sealed": opened}
        return plain[self.source], plain[self.copy]

    def outcome(self, template, id):
        """What a statement leaves in that row, or its SQLSTATE. It is rolled back."""
        try:
            with self.conn.transaction(force_rollback=True):
                self.run(template)
                return self.read(id)
        except psycopg.Error as error:
            return error.sqlstate


_PARTITIONS = """ PARTITION BY RANGE (id);
CREATE TABLE low (sealed bytea, note text, legacy bytea, id int NOT NULL);
ALTER TABLE t ATTACH PARTITION low FOR VALUES FROM (0) TO (100);
CREATE TABLE high PARTITION OF t DEFAULT
"""
