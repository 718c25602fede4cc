-- Takes the schema from version 1 to 2. A new database gets version 1 and then this.

-- Our triggers run as the application's role, so any role may call this. It counts only from a
-- trigger, in a transaction that is writing the clock's own table: otherwise any role could hold a
-- gate shut. That table is known by its name, or after a rename by its owner.
CREATE OR REPLACE FUNCTION aegis_migrate.note_write(clock text) RETURNS void LANGUAGE plpgsql
SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    sequence regclass := to_regclass(format('aegis_migrate.%I', clock));
    now_ms bigint := extract(epoch FROM clock_timestamp()) * 1000;
    watcher oid;
BEGIN
    IF clock !~ '^(legacy|new)_writes_[0-9a-f]+$' OR pg_trigger_depth() = 0 OR sequence IS NULL
       OR now_ms - coalesce(pg_sequence_last_value(sequence), 0) < 100 THEN
        RETURN;
    END IF;
    watcher := to_regprocedure(format('aegis_migrate.watch_%s()', split_part(clock, '_', 3)));
    IF EXISTS (
        SELECT FROM pg_locks l
        JOIN pg_trigger t ON t.tgrelid = l.relation AND t.tgfoid = watcher
        JOIN pg_class c ON c.oid = coalesce(pg_partition_root(l.relation), l.relation)
        JOIN pg_namespace n ON n.oid = c.relnamespace
        WHERE l.pid = pg_backend_pid() AND l.mode = 'RowExclusiveLock'
          AND (has_sequence_privilege(c.relowner, sequence, 'UPDATE') OR EXISTS (
              SELECT FROM aegis_migrate.migrations WHERE targets @> jsonb_build_array(
                  jsonb_build_object('table', jsonb_build_object('schema', n.nspname, 'name', c.relname)))))
    ) THEN
        PERFORM setval(sequence, now_ms);
    END IF;
END $$;

UPDATE aegis_migrate.version SET version = 2
