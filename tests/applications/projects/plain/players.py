"""An application that writes its own SQL."""

import os

DSN = os.environ["AEGIS_MIGRATE_DSN"]
PASSPHRASE = os.environ["PII_PASSPHRASE"]
LEGACY = "pgp_sym_decrypt(pii, %(passphrase)s)"


def read(conn, id):
    query = f"SELECT {LEGACY} FROM player WHERE id = %(id)s"
    return conn.execute(query, {"id": id, "passphrase": PASSPHRASE}).fetchone()[0]


def write(conn, id, pii):
    sets = ["pii = pgp_sym_encrypt(%(pii)s, %(passphrase)s)"]
    params = {"id": id, "pii": pii, "passphrase": PASSPHRASE}
    conn.execute(f"UPDATE player SET {', '.join(sets)} WHERE id = %(id)s", params)
