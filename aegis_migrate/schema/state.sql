CREATE SCHEMA IF NOT EXISTS aegis_migrate;

CREATE TABLE aegis_migrate.version (version integer PRIMARY KEY);
INSERT INTO aegis_migrate.version VALUES (1);

CREATE TABLE aegis_migrate.migrations (
    name text PRIMARY KEY,
    revision bigint NOT NULL,  -- raised by every change
    epoch bigint NOT NULL,     -- raised by every rollback
    phase smallint NOT NULL,   -- the last one completed
    activity text,             -- what has begun and not ended
    reads text NOT NULL,
    writes text NOT NULL,
    renamed boolean NOT NULL,
    dual_write text NOT NULL,
    targets jsonb NOT NULL,
    notes jsonb NOT NULL DEFAULT '{}',
    since timestamptz NOT NULL DEFAULT pg_catalog.now()  -- when this phase was reached
);

-- What the operator steers. Apart from the row above, because workers write here often.
CREATE TABLE aegis_migrate.controls (
    migration text PRIMARY KEY,
    paused boolean NOT NULL DEFAULT false,
    rate_limit float8,
    playbook_rate_limit float8,
    next_slot timestamptz NOT NULL DEFAULT '-infinity',
    waiting_for text,
    waiting_at timestamptz
);

-- A rollback deletes the runs, and a worker's write checks that its run is still here.
CREATE TABLE aegis_migrate.runs (
    id uuid PRIMARY KEY DEFAULT pg_catalog.gen_random_uuid(),
    migration text NOT NULL,
    job text NOT NULL,
    round integer NOT NULL DEFAULT 0,
    purpose text NOT NULL,  -- a run for another purpose is not resumed
    marks jsonb NOT NULL DEFAULT '{}',  -- the partitions that a verify has queued
    start_xid xid8 NOT NULL DEFAULT pg_catalog.pg_snapshot_xmin(pg_catalog.pg_current_snapshot()),
    started_at timestamptz NOT NULL DEFAULT pg_catalog.now(),
    finished_at timestamptz,
    closing_seconds float8 NOT NULL DEFAULT 0,  -- what the last sweeps should take
    progress_rows bigint NOT NULL DEFAULT 0,
    progress_at timestamptz NOT NULL DEFAULT pg_catalog.now(),  -- when that count last moved
    hold text,  -- why the workers must wait, until the time below
    hold_until timestamptz NOT NULL DEFAULT '-infinity',
    UNIQUE (migration, job)
);

-- Counts as of the last sweep. The chunks hold what came after.
CREATE TABLE aegis_migrate.tallies (
    run uuid REFERENCES aegis_migrate.runs ON DELETE CASCADE,
    table_name text,
    rows_total bigint NOT NULL,
    rows_done bigint NOT NULL DEFAULT 0,
    rows_rejected bigint NOT NULL DEFAULT 0,
    vacuumed_at_rows bigint NOT NULL DEFAULT 0,
    PRIMARY KEY (run, table_name)
);

CREATE TABLE aegis_migrate.chunks (
    run uuid REFERENCES aegis_migrate.runs ON DELETE CASCADE,
    round integer,
    id integer,
    table_name text NOT NULL,
    leaf_schema text NOT NULL,
    leaf_name text NOT NULL,
    after_tid tid NOT NULL,
    end_page bigint NOT NULL,
    done boolean NOT NULL DEFAULT false,
    worker uuid,
    lease_until timestamptz NOT NULL DEFAULT '-infinity',
    rows_done bigint NOT NULL DEFAULT 0,
    rows_rejected bigint NOT NULL DEFAULT 0,
    PRIMARY KEY (run, round, id)
);
CREATE INDEX chunks_waiting ON aegis_migrate.chunks (run, id) WHERE NOT done;

CREATE TABLE aegis_migrate.workers (
    id uuid PRIMARY KEY,
    run uuid NOT NULL,
    host text NOT NULL,
    pid integer NOT NULL,
    doing text NOT NULL,
    rows_done bigint NOT NULL,
    seen_at timestamptz NOT NULL
);

CREATE TABLE aegis_migrate.samples (
    run uuid REFERENCES aegis_migrate.runs ON DELETE CASCADE,
    second bigint,
    table_name text,
    at timestamptz NOT NULL,
    rows_seen bigint NOT NULL,
    PRIMARY KEY (run, second, table_name)
);

-- Values that a job could not convert, by their SHA-256: a row that is fixed drops out by itself.
CREATE TABLE aegis_migrate.rejects (
    run uuid REFERENCES aegis_migrate.runs ON DELETE CASCADE,
    target text,
    digest bytea,
    row_key text,  -- verify alone names rows here
    cause text NOT NULL,
    PRIMARY KEY (run, target, digest, row_key)
);

-- What `rejects keep` sealed. A rebuild restores no other bytes to the legacy column.
CREATE TABLE aegis_migrate.kept (
    target text,
    digest bytea,
    PRIMARY KEY (target, digest)
);

CREATE TABLE aegis_migrate.history (
    id bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    migration text NOT NULL,
    at timestamptz NOT NULL DEFAULT pg_catalog.clock_timestamp(),
    role text NOT NULL DEFAULT session_user,
    operator text NOT NULL,
    version text NOT NULL,
    playbook_sha256 text NOT NULL,
    event text NOT NULL,
    details jsonb NOT NULL,
    sql text
);
CREATE FUNCTION aegis_migrate.refuse_rewrite() RETURNS trigger LANGUAGE plpgsql
AS $$ BEGIN RAISE EXCEPTION 'aegis_migrate.history is append-only'; END $$;
CREATE TRIGGER append_only BEFORE UPDATE OR DELETE OR TRUNCATE ON aegis_migrate.history
FOR EACH STATEMENT EXECUTE FUNCTION aegis_migrate.refuse_rewrite();

-- A sequence as a clock: it takes no row lock, so the application's writers never queue on it.
CREATE FUNCTION aegis_migrate.note_write(clock text) RETURNS void LANGUAGE plpgsql
SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    sequence regclass := to_regclass(format('aegis_migrate.%I', clock));
    now_ms bigint := extract(epoch FROM clock_timestamp()) * 1000;
BEGIN
    IF clock ~ '^(legacy|new)_writes_'
       AND now_ms - coalesce(pg_sequence_last_value(sequence), 0) >= 100 THEN
        PERFORM setval(sequence, now_ms);
    END IF;
END $$;
GRANT EXECUTE ON FUNCTION aegis_migrate.note_write TO PUBLIC;

-- PL/pgSQL can't ask which columns a statement names, but an UPDATE OF trigger can leave word.
CREATE FUNCTION aegis_migrate.note_named() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    PERFORM pg_catalog.set_config(TG_ARGV[0], pg_catalog.concat(TG_RELID, OLD.ctid), true);
    RETURN NEW;
END $$;

-- So that any role can watch, and nobody's pg_dump begins to fail. The digests of unencrypted
-- values could be guessed, so those two tables are granted to the readers of the user's table.
GRANT USAGE ON SCHEMA aegis_migrate TO PUBLIC;
GRANT SELECT ON ALL TABLES IN SCHEMA aegis_migrate TO PUBLIC;
GRANT SELECT ON ALL SEQUENCES IN SCHEMA aegis_migrate TO PUBLIC;
REVOKE SELECT ON aegis_migrate.rejects, aegis_migrate.kept FROM PUBLIC
