"""A statement's plan is traced once, however many partitions it writes."""

from extension.helpers import add_trigger, one, pgp, use_version

PARTITIONS = 60
_VALUE = "coalesce(aegis_encrypt(v.x, 'pii'), sealed)"
_ROWS = "(SELECT id, 'x' || id AS x FROM generate_series(1, 200) id) v"
UPDATE = f"UPDATE t SET sealed = {_VALUE} FROM {_ROWS} WHERE v.id = t.id"
MERGE = f"MERGE INTO t USING {_ROWS} ON v.id = t.id WHEN MATCHED THEN UPDATE SET sealed = {_VALUE}"
# Tracing looks up the root of each partition whose column it meets.
LOOKUPS = "SELECT pg_stat_get_xact_numscans('pg_inherits_relid_seqno_index'::regclass)"
MEMORY = "SELECT sum(total_bytes) FROM pg_backend_memory_contexts WHERE name = 'ExprContext'"


def test_tracing_grows_no_faster_than_the_plan(keys):
    conn = keys.db.conn
    keys.add()
    conn.execute(
        "CREATE TABLE t (id int PRIMARY KEY, legacy bytea, sealed bytea) PARTITION BY HASH (id)"
    )
    for n in range(PARTITIONS):
        bounds = f"MODULUS {PARTITIONS}, REMAINDER {n}"
        conn.execute(f"CREATE TABLE t{n} PARTITION OF t FOR VALUES WITH ({bounds})")
    conn.execute(f"INSERT INTO t SELECT generate_series(1, 200), (SELECT {pgp('old')})")
    keys.add_record()
    add_trigger(conn)
    use_version(conn, 2)
    for setting in ("jit", "enable_hashjoin", "enable_mergejoin", "enable_seqscan"):
        conn.execute(f"SET {setting} = off")

    def lookups(statement):
        before = one(conn, LOOKUPS)
        conn.execute(statement)
        return one(conn, LOOKUPS) - before

    # The first run of each pair fills the rows, so the second has nothing to trace.
    for statement in (UPDATE, MERGE):
        with conn.transaction(force_rollback=True):
            unfilled, filled = lookups(statement), lookups(statement)
        assert unfilled - filled < 10 * PARTITIONS
    with conn.transaction(force_rollback=True):
        unfilled, filled = (one(conn, f"{UPDATE} RETURNING ({MEMORY})") for _ in range(2))
    assert unfilled - filled < 4096 * PARTITIONS
