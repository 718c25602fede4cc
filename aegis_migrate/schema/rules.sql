-- The rules of column {column} of table {table}, as one JSON text. {facts} is column.sql.
SELECT pg_catalog.json_build_object(
    'column', a.attname, 'type', facts.type, 'collation', facts.collation,
    'default', (SELECT expression FROM pg_catalog.pg_attrdef,
                    pg_catalog.pg_get_expr(adbin, adrelid) expression
                WHERE (adrelid, adnum) = (a.attrelid, a.attnum) AND expression !~ '^NULL(::|$)'),
    'checks', ARRAY(
        SELECT pg_catalog.json_build_array(
            conname, pg_catalog.pg_get_expr(conbin, conrelid), convalidated,
            pg_catalog.obj_description(oid, 'pg_constraint'),
            (pg_catalog.pg_identify_object(tableoid, oid, 0)).identity)
        FROM pg_catalog.pg_constraint k
        WHERE conrelid = a.attrelid AND contype = 'c' AND conkey = ARRAY[a.attnum]
          AND coninhcount = 0 AND NOT connoinherit
          AND pg_catalog.to_jsonb(k) ->> 'conenforced' IS DISTINCT FROM 'false'
          AND conname !~ '^aegis_.*_(complete|domain)$'
        ORDER BY conname))::text
FROM pg_catalog.pg_attribute a, ({facts}) facts (type, not_null, generated, comment, "collation")
WHERE a.attrelid = pg_catalog.to_regclass({table}) AND a.attname = {column}
