-- The statements that give the copy named $2 all that the materialized view $1 has.
-- Those marked true run once the copy has taken its name.
WITH m AS (
    SELECT c.*, n.nspname, format('%I.%I', n.nspname, $2::text) AS copy
    FROM pg_class c JOIN pg_namespace n ON n.oid = c.relnamespace WHERE c.oid = $1::oid
), columns AS (
    SELECT a.*, t.typstorage FROM pg_attribute a JOIN pg_type t ON t.oid = a.atttypid
    WHERE a.attrelid = $1::oid AND a.attnum > 0
), indexes AS (
    SELECT c.oid, c.relname, c.reltablespace, i.indisclustered, 'aegis_new_' || c.oid AS name,
           CASE WHEN i.indisunique THEN 'CREATE UNIQUE INDEX' ELSE 'CREATE INDEX' END AS head
    FROM pg_index i JOIN pg_class c ON c.oid = i.indexrelid WHERE i.indrelid = $1::oid
), grants AS (
    SELECT '' AS columns, g.* FROM m, aclexplode(coalesce(relacl, acldefault('r', relowner))) g
    WHERE relacl IS NOT NULL OR EXISTS (SELECT FROM pg_default_acl)
    UNION ALL SELECT format(' (%I)', attname), g.* FROM columns, aclexplode(attacl) g
)
SELECT step > 10, statement FROM m, LATERAL (
    SELECT 1, format('ALTER MATERIALIZED VIEW %s OWNER TO %s', copy, relowner::regrole)
    -- Unless a superuser gives it away, the new owner needs CREATE on the schema for that moment.
    UNION SELECT step, format(lending, nspname, relowner::regrole)
    FROM (VALUES (0, 'GRANT CREATE ON SCHEMA %I TO %s'), (2, 'REVOKE CREATE ON SCHEMA %I FROM %s'))
        AS loan (step, lending)
    WHERE NOT has_schema_privilege(relowner, relnamespace, 'CREATE')
    -- Default privileges may have granted the copy to others.
    UNION SELECT 2, format('REVOKE ALL ON %s FROM %s', copy,
                           coalesce(nullif(grantee, 0)::regrole::text, 'PUBLIC'))
    FROM (SELECT grantee FROM pg_default_acl, aclexplode(defaclacl) WHERE defaclobjtype = 'r'
          UNION SELECT relowner FROM grants WHERE columns = '') AS holders
    UNION SELECT 3, format('GRANT %s ON %s TO %s%s',
                           string_agg(privilege_type || columns, ', ' ORDER BY privilege_type, columns),
                           copy, coalesce(nullif(grantee, 0)::regrole::text, 'PUBLIC'),
                           CASE WHEN is_grantable THEN ' WITH GRANT OPTION' END)
    FROM grants GROUP BY grantee, is_grantable
    UNION SELECT 4, format('ALTER MATERIALIZED VIEW %s ALTER %I SET STATISTICS %s',
                           copy, attname, attstattarget)
    FROM columns WHERE attstattarget >= 0
    UNION SELECT 4, format('ALTER MATERIALIZED VIEW %s ALTER %I SET (%s)',
                           copy, attname, array_to_string(attoptions, ', '))
    FROM columns WHERE attoptions IS NOT NULL
    UNION SELECT 4, format('ALTER MATERIALIZED VIEW %s ALTER %I SET STORAGE %s', copy, attname,
                           CASE attstorage WHEN 'p' THEN 'PLAIN' WHEN 'e' THEN 'EXTERNAL'
                                           WHEN 'm' THEN 'MAIN' ELSE 'EXTENDED' END)
    FROM columns WHERE attstorage <> typstorage
    UNION SELECT 4, format('ALTER MATERIALIZED VIEW %s ALTER %I SET COMPRESSION %s', copy, attname,
                           CASE attcompression WHEN 'l' THEN 'lz4' ELSE 'pglz' END)
    FROM columns WHERE attcompression <> ''
    UNION SELECT 5, format('COMMENT ON %s IS %L',
                           CASE objsubid WHEN 0 THEN 'MATERIALIZED VIEW ' || copy
                                         ELSE format('COLUMN %s.%I', copy, attname) END, description)
    FROM pg_description LEFT JOIN columns ON attnum = objsubid
    WHERE classoid = 'pg_class'::regclass AND objoid = m.oid
    UNION SELECT 6, format('REFRESH MATERIALIZED VIEW %s', copy) WHERE relispopulated
    UNION SELECT 7, format('%s %s ON %s', head, name, copy) || substr(pg_get_indexdef(i.oid),
        length(format('%s %I ON %I.%I', head, i.relname, nspname, m.relname)) + 1)
    FROM indexes i
    UNION SELECT 8, format('ALTER INDEX %I.%s SET TABLESPACE %I', nspname, name, spcname)
    FROM indexes i JOIN pg_tablespace s ON s.oid = i.reltablespace
    UNION SELECT 8, format('ALTER MATERIALIZED VIEW %s CLUSTER ON %s', copy, name)
    FROM indexes WHERE indisclustered
    UNION SELECT 8, format('COMMENT ON INDEX %I.%s IS %L', nspname, name, description)
    FROM indexes i JOIN pg_description ON classoid = 'pg_class'::regclass AND objoid = i.oid
    UNION SELECT 9, format('ANALYZE %s', copy) WHERE relispopulated
    UNION SELECT 11, format('ALTER INDEX %I.%s RENAME TO %I', nspname, name, i.relname)
    FROM indexes i
) AS steps (step, statement)
ORDER BY step, statement
