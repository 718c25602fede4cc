"""The database that the recorded migrations move, and an application that uses it.

Everything here goes through the CLI, SQL and the public Python names, so any release can run it.
"""

import psycopg

from aegis_migrate.integrations import Client
from support.ledger import PASSPHRASE

MODES = ("trigger", "application")
ROOT_KEY = bytes(range(32))
ROLE = "app"
COMMENT = "The player's personal data"
# pgcrypto can't open this email address, so `rejects keep` seals it as it is stored.
KEPT_ID, KEPT_VALUE = 99, r"\xc30d04070302"
# Only the guard refuses this once the legacy column is gone.
NOT_TEXT = r"UPDATE player SET pii_aegis = aegis_encrypt_bytea('\xff', 'pii')"

_SCHEMA = f"""
    CREATE TABLE player (id bigint PRIMARY KEY, note text, pii bytea NOT NULL, email text)
        PARTITION BY RANGE (id);
    CREATE TABLE player_low PARTITION OF player FOR VALUES FROM (MINVALUE) TO (13);
    CREATE TABLE player_high PARTITION OF player DEFAULT;
    COMMENT ON COLUMN player.pii IS $${COMMENT}$$;
    GRANT SELECT, INSERT, UPDATE ON player TO {ROLE};
    GRANT REFERENCES (pii) ON player TO {ROLE}"""
_ENCRYPT = "pgp_sym_encrypt(%({})s::text, %(passphrase)s, 's2k-count=1024')"
_LEGACY = {"pii": _ENCRYPT.format("pii"), "email": _ENCRYPT.format("email") + "::text"}


def first_rows():
    return {n: (f"secret {n} é", f"{n}@example.com" if n % 5 else None) for n in range(1, 25)}


def prepare_server(server):
    server.install_root_keys([ROOT_KEY])
    with psycopg.connect(server.dsn(), autocommit=True) as conn:
        conn.execute(f"CREATE ROLE {ROLE} LOGIN PASSWORD '{server.password}'")


def write_playbook(project, mode, version=1, accept=(), **backfill):
    shared = {"roles": [ROLE], "legacy.options": "s2k-count=1024"}
    email = {"column": "email", "key": "email", "cipher": "aegis-256"}
    return project.write(
        shared, shared | email, version=version, accept=accept, dual_write=mode, backfill=backfill
    )


def create_table(db):
    db.conn.execute(_SCHEMA)
    for id, values in first_rows().items():
        upsert(db.conn, id, values, legacy=True)


def upsert(conn, id, values, legacy=False, new=None):
    """Writes a row. `new` is "server" to seal with pg_aegis, or a client to seal with."""
    plain = dict(zip(_LEGACY, values, strict=True))
    params, columns = plain | {"id": id, "passphrase": PASSPHRASE}, dict(_LEGACY) if legacy else {}
    for name, text in plain.items():
        if new == "server":
            columns[f"{name}_aegis"] = f"aegis_encrypt(%({name})s::text, '{name}')"
        elif new:
            columns[f"{name}_aegis"] = f"%(sealed_{name})s"
            params[f"sealed_{name}"] = text and new.encrypt(text, name)
    sets = ", ".join(f"{name} = {value}" for name, value in columns.items())
    if not conn.execute(f"UPDATE player SET {sets} WHERE id = %(id)s", params).rowcount:
        names, expressions = ", ".join(columns), ", ".join(columns.values())
        conn.execute(f"INSERT INTO player (id, {names}) VALUES (%(id)s, {expressions})", params)


class Application:
    """Writes in each way that the migration's position allows, and remembers what it wrote."""

    def __init__(self, project, mode):
        self.project, self.db, self.mode = project, project.db, mode
        self.conn = self.db.connect(ROLE)
        self.rows = first_rows()
        self._writes = 0

    def write(self):
        status = self.project.status()
        with Client.from_playbook(self.project.playbook, self.db.dsn_as(ROLE)) as client:
            if self.mode == "application":
                writes = client.flags().writes
                ways = [(writes != "aegis", client if writes != "legacy" else None)]
            else:
                has_legacy = status["phase"] < 5 and status["activity"] != "rehearsal"
                is_open = status["new_column"] == "open"
                ways = [(True, None)] * has_legacy + [(False, "server")] * is_open
            for legacy, new in ways:
                self._writes += 1
                n = self._writes
                # An update in one partition, an update and an erasure in the other, and an insert.
                changes = (n, f"{n}@example.org"), (25 - n, "old"), (25 - n, None), (100 + n, "new")
                for id, email in changes:
                    self.rows[id] = (f"write {n} to {id}", email)
                    upsert(self.conn, id, self.rows[id], legacy, new)
        if self.mode == "trigger" and status["phase"]:
            assert self._read("p.pii_plain, p.email_plain") == self.rows

    def check_finished(self):
        assert (self.project.status()["phase"], self.project.status()["activity"]) == (5, None)
        self._check_columns("pii_aegis", "email_aegis")
        with Client.from_playbook(self.project.playbook, self.db.dsn) as client:
            opened = {
                id: (client.decrypt(pii, "pii"), email and client.decrypt(email, "email"))
                for id, (pii, email) in self._read("pii_aegis, email_aegis").items()
            }
        assert opened == self.rows
        kept = "SELECT get_byte(email_aegis, 0) FROM player WHERE id = %s"
        assert self.db.conn.execute(kept, (KEPT_ID,)).fetchall() in ([], [(0,)])

    def check_undone(self):
        assert self.project.status()["phase"] == 0
        self._check_columns("pii", "email")
        opened = "pgp_sym_decrypt(pii, %(secret)s), pgp_sym_decrypt(email::bytea, %(secret)s)"
        assert self._read(opened, secret=PASSPHRASE) == self.rows
        kept = "SELECT email FROM player WHERE id = %s"
        assert self.db.conn.execute(kept, (KEPT_ID,)).fetchall() in ([], [(KEPT_VALUE,)])
        ours = """SELECT (SELECT count(*) FROM pg_trigger WHERE tgrelid = 'player'::regclass)
            + (SELECT count(*) FROM pg_constraint
               WHERE conrelid = 'player'::regclass AND contype = 'c')
            + (SELECT count(*) FROM pg_proc WHERE proname IN ('pii_plain', 'email_plain'))"""
        assert self.db.one(ours) == 0

    def _read(self, columns, **params):
        query = f"SELECT id, {columns} FROM player p WHERE id <> {KEPT_ID}"
        return {id: tuple(values) for id, *values in self.conn.execute(query, params)}

    def _check_columns(self, pii, email):
        """These two columns are left, and the first has the NOT NULL, the comment and the grant."""
        found = self.db.conn.execute(
            """SELECT attname, attnotnull, col_description(attrelid, attnum),
                has_column_privilege(%s, attrelid, attnum, 'REFERENCES')
            FROM pg_attribute
            WHERE attrelid = 'player'::regclass AND attnum > 2 AND NOT attisdropped""",
            (ROLE,),
        )
        assert set(found) == {(pii, True, COMMENT, True), (email, False, None, False)}
