"""Many rows beside the ledger's, which no one writes. Their ids are negative."""

from support.ledger import PASSPHRASE

PLAINTEXT = "rpad((-id %% 1000)::text, 240, 'x')"


def add(db, rows, options=""):
    """Copies of a thousand values load fast, and cost a worker what distinct ones would."""
    db.conn.execute(
        f"""WITH made AS MATERIALIZED (
            SELECT id, pgp_sym_encrypt({PLAINTEXT}, %s, %s) AS pii
            FROM generate_series(-1, -1000, -1) id)
        INSERT INTO player SELECT id - copy * 1000, 'note', pii
        FROM generate_series(0, %s::int / 1000 - 1) copy, made""",
        (PASSPHRASE, options, rows),
    )
    db.conn.execute("VACUUM ANALYZE player")  # as a table in service has been
    db.conn.execute("CHECKPOINT")


def count_right(db):
    """How many of the rows have their own plaintext in the new column."""
    query = f"""SELECT count(*) FROM player
        WHERE id < 0 AND aegis_decrypt(pii_aegis, 'pii') = {PLAINTEXT}"""
    return db.one(query, ())
