-- A worker's whole write is one call: no lock of ours waits on the network or on a frozen client.
-- It runs with the caller's rights. NULL means that the run was rolled back.
CREATE FUNCTION aegis_migrate.write_batch(
    run_id uuid, chunk_round integer, chunk_id integer, worker_id uuid, last_tid tid,
    is_last boolean, rows_checked integer, rows_failed integer, as_replica boolean,
    statement text, tids tid[], digests bytea[], new_values bytea[]
) RETURNS bigint LANGUAGE plpgsql AS $$
DECLARE
    written bigint := 0;
BEGIN
    SET LOCAL lock_timeout = '1s';
    PERFORM pg_catalog.pg_advisory_xact_lock_shared({fence}, pg_catalog.hashtext(migration))
    FROM aegis_migrate.runs WHERE id = run_id;
    -- A new statement, and so a new snapshot: it sees a rollback that we waited for.
    PERFORM FROM aegis_migrate.runs WHERE id = run_id;
    IF NOT FOUND THEN
        RETURN NULL;
    END IF;

    -- A batch lost in a crash is lost together with its progress, and simply done again.
    SET LOCAL synchronous_commit = off;
    IF pg_catalog.cardinality(tids) > 0 THEN
        SET LOCAL aegis_migrate.worker = 'on';
        SET LOCAL row_security = off;
        SET LOCAL jit = off;
        SET LOCAL enable_seqscan = off;
        SET LOCAL enable_hashjoin = off;
        SET LOCAL enable_mergejoin = off;
        SET LOCAL enable_memoize = off;
        SET LOCAL enable_tidscan = on;
        IF as_replica THEN
            SET LOCAL session_replication_role = replica;
        END IF;
        BEGIN
            EXECUTE statement USING tids, digests, new_values;
            GET DIAGNOSTICS written = ROW_COUNT;
        EXCEPTION WHEN integrity_constraint_violation OR string_data_right_truncation THEN
            -- Raised anew, because the original's DETAIL would put the whole row in the log.
            RAISE check_violation USING MESSAGE = SQLERRM;
        END;
    END IF;

    UPDATE aegis_migrate.chunks
    SET rows_done = rows_done + coalesce(rows_checked, written),
        rows_rejected = rows_rejected + rows_failed,
        after_tid = coalesce(last_tid, after_tid),
        done = is_last
    WHERE run = run_id AND round = chunk_round AND id = chunk_id AND worker = worker_id
      AND NOT done;
    RETURN written;
END $$;
GRANT EXECUTE ON FUNCTION aegis_migrate.write_batch TO PUBLIC
