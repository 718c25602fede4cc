-- Takes the schema from version 2 to 3. An earlier release would take a closed column for open.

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
    IF clock !~ '^(legacy|new)_writes_[0-9a-f]+(_closed)?$' OR pg_trigger_depth() = 0 OR sequence IS NULL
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

-- The record of a column that was dropped opens nothing. Its name quotes only what needs it.
DO $$ BEGIN
IF EXISTS (SELECT FROM aegis_migrate.migrations WHERE phase = 5 AND activity IS NULL) THEN
    UPDATE aegis.keys SET retired_at = pg_catalog.now() WHERE format IN (128, 129) AND name IN (
        SELECT 'legacy:' || coalesce(t->>'pinned_name', (
            SELECT pg_catalog.string_agg(CASE WHEN part COLLATE "C" ~ '^[a-z_][a-z0-9_]*$' THEN part
                ELSE pg_catalog.quote_ident(part) END, '.' ORDER BY n)
            FROM pg_catalog.unnest(ARRAY[t#>>'{table,schema}', t#>>'{table,name}', t->>'column'])
                WITH ORDINALITY AS parts (part, n)))
        FROM aegis_migrate.migrations, pg_catalog.jsonb_array_elements(targets) t
        WHERE phase = 5 AND activity IS NULL);
END IF;
END $$;

UPDATE aegis_migrate.version SET version = 3
