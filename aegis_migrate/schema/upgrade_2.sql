-- Takes the schema from version 1 to 2. A new database gets version 1 and then this.

-- The rows that stayed on their page, and so need no paced vacuum.
ALTER TABLE aegis_migrate.chunks ADD COLUMN rows_in_passes bigint NOT NULL DEFAULT 0;

-- The server's WAL while a run was worked on, and the limit that all its workers share.
CREATE TABLE aegis_migrate.wal (
    run uuid PRIMARY KEY REFERENCES aegis_migrate.runs ON DELETE CASCADE,
    bytes bigint NOT NULL DEFAULT 0,
    position pg_lsn NOT NULL,  -- `bytes` counts up to here
    seen_at timestamptz NOT NULL,
    bytes_per_second float8,
    next_write timestamptz NOT NULL  -- by then the limit allows what has been written
);
GRANT SELECT ON aegis_migrate.wal TO PUBLIC;

-- True once no snapshot can see the row versions that this transaction replaced, so that a read
-- prunes them. Any role may see these columns. PostgreSQL ignores the snapshot of a vacuum.
CREATE FUNCTION aegis_migrate.can_prune(after xid8) RETURNS boolean LANGUAGE sql
SET search_path = pg_catalog, pg_temp AS $$
    SELECT NOT EXISTS (
        SELECT FROM (
            SELECT unnest(ARRAY[backend_xmin, backend_xid]) FROM pg_stat_get_activity(NULL) a
            WHERE (datid IS NULL
                   OR datid = (SELECT oid FROM pg_database WHERE datname = current_database()))
              AND a.pid NOT IN (SELECT pid FROM pg_stat_progress_vacuum)
            UNION ALL SELECT xmin FROM pg_replication_slots) held (oldest)
        WHERE age(oldest) >= age(xid(after)))
$$;
GRANT EXECUTE ON FUNCTION aegis_migrate.can_prune TO PUBLIC;

-- A batch is one message, which the server writes in as many short transactions as it takes. So
-- neither the network nor the size of the batch decides how long a row stays locked.
--
-- `passes` is NULL, or has a byte for each row: the pass that writes it. Between two passes, a
-- read of the pages prunes the old row versions. If a snapshot keeps those for too long, the rest
-- is written at once, and `held_back` tells later calls not to try while that snapshot lasts.
-- `written` is NULL if the run was rolled back, and `seconds` leaves out the waits.
CREATE PROCEDURE aegis_migrate.write_in_parts(
    run_id uuid, chunk_round integer, chunk_id integer, worker_id uuid, last_tid tid,
    is_last boolean, rows_checked integer, rows_failed integer, as_replica boolean,
    statement text, tids tid[], digests bytea[], new_values bytea[], leaf text, passes bytea,
    INOUT held_back xid8, INOUT written bigint DEFAULT 0, INOUT seconds float8 DEFAULT 0
) LANGUAGE plpgsql AS $$
DECLARE
    pass integer := 0;
    first_row integer := 1;
    is_rest boolean := passes IS NULL;  -- this pass takes all the rows that are left
    part tid[] := tids;
    part_rows bigint;
    stopped_at text;
    last_write xid8;
    began timestamptz;
BEGIN
    IF NOT is_rest AND held_back IS NOT NULL THEN
        is_rest := NOT aegis_migrate.can_prune(held_back);
        held_back := CASE WHEN is_rest THEN held_back END;
    END IF;
    WHILE pg_catalog.cardinality(tids) > 0 LOOP
        began := pg_catalog.clock_timestamp();
        IF NOT is_rest OR pass > 0 OR first_row > 1 THEN
            part := ARRAY(
                SELECT CASE WHEN n < first_row THEN NULL
                    WHEN passes IS NULL OR pg_catalog.get_byte(passes, n::int - 1)
                        BETWEEN pass AND CASE WHEN is_rest THEN 255 ELSE pass END THEN tid END
                FROM pg_catalog.unnest(tids) WITH ORDINALITY all_rows (tid, n));
        END IF;
        -- When its time is up, the statement takes no more rows, and notes the next one here.
        SET LOCAL aegis_migrate.stopped_at = 'none';
        part_rows := aegis_migrate.write_batch(run_id, chunk_round, chunk_id, worker_id, NULL,
            false, rows_checked * 0, 0, as_replica, statement, part, digests, new_values);
        written := written + part_rows;
        IF written IS NULL THEN
            RETURN;
        ELSIF NOT is_rest THEN
            UPDATE aegis_migrate.chunks SET rows_in_passes = rows_in_passes + part_rows
            WHERE run = run_id AND round = chunk_round AND id = chunk_id AND worker = worker_id;
        END IF;
        stopped_at := pg_catalog.current_setting('aegis_migrate.stopped_at');
        last_write := pg_catalog.pg_current_xact_id();
        COMMIT;
        seconds := seconds + extract(epoch FROM pg_catalog.clock_timestamp() - began);
        first_row := coalesce(nullif(stopped_at, 'none')::int, 1);
        CONTINUE WHEN stopped_at <> 'none';
        pass := pass + 1;
        EXIT WHEN is_rest OR position(pg_catalog.set_byte('0', 0, pass) IN passes) = 0;

        began := pg_catalog.clock_timestamp();
        WHILE NOT aegis_migrate.can_prune(last_write) LOOP
            IF pg_catalog.clock_timestamp() > began + interval '500 ms' THEN
                is_rest := true;
                held_back := last_write;
                EXIT;
            END IF;
            PERFORM pg_catalog.pg_sleep(0.002);
            COMMIT;  -- so that our own snapshot holds back no other worker
        END LOOP;
        CONTINUE WHEN is_rest;
        -- A scan of a TID range prunes, and the write's lookups by TID do not.
        SET LOCAL lock_timeout = '1s';
        SET LOCAL enable_seqscan = off;
        SET LOCAL enable_tidscan = on;
        SET LOCAL max_parallel_workers_per_gather = 0;
        SET LOCAL jit = off;
        SET LOCAL row_security = on;
        SET LOCAL aegis_migrate.sees_all_rows = on;
        EXECUTE 'SELECT pg_catalog.count(*) FROM ONLY ' || leaf || ' WHERE ctid BETWEEN $1 AND $2'
        USING tids[1], tids[pg_catalog.cardinality(tids)];
        COMMIT;
    END LOOP;
    written := written + aegis_migrate.write_batch(run_id, chunk_round, chunk_id, worker_id,
        last_tid, is_last, rows_checked, rows_failed, as_replica, statement, '{}', '{}', '{}');
END $$;
GRANT EXECUTE ON PROCEDURE aegis_migrate.write_in_parts TO PUBLIC;

-- The condition of the policy that `bypass = "owner"` adds. It is IMMUTABLE so that the planner
-- decides it: the application's queries then keep their plans, with no OR beside their own policy,
-- and ours never evaluate that policy. We prepare no statement, so no plan of ours is kept.
CREATE FUNCTION aegis_migrate.sees_all_rows(login name) RETURNS boolean LANGUAGE sql
IMMUTABLE PARALLEL SAFE SET search_path = pg_catalog, pg_temp AS $$
    SELECT session_user = login
        AND current_setting('aegis_migrate.sees_all_rows', true) IS NOT DISTINCT FROM 'on'
$$;
GRANT EXECUTE ON FUNCTION aegis_migrate.sees_all_rows TO PUBLIC;

UPDATE aegis_migrate.version SET version = 2
