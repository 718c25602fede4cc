-- The type's name must mean the same under any search_path.
SELECT CASE WHEN t.typnamespace <> 'pg_catalog'::regnamespace AND pg_type_is_visible(t.oid)
           THEN t.typnamespace::regnamespace::text || '.' ELSE '' END
           || format_type(a.atttypid, a.atttypmod),
       a.attnotnull AND NOT EXISTS (
           SELECT FROM pg_constraint k
           WHERE k.conrelid = a.attrelid AND k.contype = 'n' AND k.conkey = ARRAY[a.attnum]
             AND NOT k.convalidated),
       a.attgenerated <> '',
       {comment},
       (SELECT format('%s.%I', c.collnamespace::regnamespace, c.collname)
        FROM pg_collation c WHERE c.oid = a.attcollation AND c.oid <> t.typcollation),
       CASE nullif(a.attstorage, t.typstorage)
           WHEN 'p' THEN 'PLAIN' WHEN 'e' THEN 'EXTERNAL' WHEN 'm' THEN 'MAIN' END,
       (SELECT coalesce(json_agg(json_build_object(
                   'role', (SELECT rolname FROM pg_roles WHERE oid = g.grantee),
                   'privilege', g.privilege_type,
                   'grantable', g.is_grantable)), '[]')
        FROM aclexplode(a.attacl) g)
FROM pg_attribute a JOIN pg_type t ON t.oid = a.atttypid
-- Not to_regclass, which fails for a role that may not use the schema.
WHERE a.attrelid = (SELECT oid FROM pg_class WHERE relname = $2
                    AND relnamespace = (SELECT oid FROM pg_namespace WHERE nspname = $1))
  AND a.attname = $3 AND a.attnum > 0 AND NOT a.attisdropped
