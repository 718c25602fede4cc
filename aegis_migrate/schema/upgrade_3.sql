-- Takes the schema from version 2 to 3. An earlier release would take a closed column for open.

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
