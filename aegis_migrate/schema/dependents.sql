-- What depends on column $2 of table $1, apart from our triggers, marker, constraints ($3) and
-- indexes (whose names begin with $4).
-- What a partition merely inherits is reported once, on its parent.
SELECT DISTINCT
       CASE WHEN r.rulename = '_RETURN' THEN 'view'
            WHEN g.oid IS NOT NULL THEN 'generated column' ELSE o.type END,
       CASE WHEN r.rulename = '_RETURN' THEN r.ev_class::regclass::text
            WHEN g.oid IS NOT NULL THEN substr(o.identity, length('for ') + 1) ELSE o.identity END
FROM pg_attribute a
JOIN pg_depend d
  ON d.refclassid = 'pg_class'::regclass AND d.refobjid = a.attrelid AND d.refobjsubid = a.attnum
CROSS JOIN pg_identify_object(d.classid, d.objid, d.objsubid) o
LEFT JOIN pg_rewrite r ON d.classid = 'pg_rewrite'::regclass AND r.oid = d.objid
LEFT JOIN pg_trigger t ON d.classid = 'pg_trigger'::regclass AND t.oid = d.objid
LEFT JOIN pg_constraint k ON d.classid = 'pg_constraint'::regclass AND k.oid = d.objid
LEFT JOIN pg_class i ON d.classid = 'pg_class'::regclass AND i.oid = d.objid
LEFT JOIN pg_attrdef g ON d.classid = 'pg_attrdef'::regclass AND g.oid = d.objid
WHERE a.attrelid = ANY (ARRAY{tree}) AND a.attname = $2
  AND (t.oid IS NULL OR (t.tgname NOT LIKE '~aegis%' AND t.tgparentid = 0))
  AND (k.oid IS NULL OR (k.contype <> 'n' AND k.conname <> ALL ($3) AND k.conislocal))
  AND (o.type, o.schema) IS DISTINCT FROM ('statistics object', 'aegis_migrate')
  AND (i.oid IS NULL OR NOT (i.relispartition OR starts_with(i.relname, $4)))
  -- Its own DEFAULT, which some frameworks declare as NULL, is no loss.
  AND g.adnum IS DISTINCT FROM a.attnum
UNION
-- A partition key depends on nothing: the column depends on the table.
SELECT 'partition key of', d.refobjid::regclass::text
FROM pg_attribute a
JOIN pg_depend d
  ON d.classid = 'pg_class'::regclass AND d.objid = a.attrelid AND d.objsubid = a.attnum
WHERE a.attrelid = ANY (ARRAY{tree}) AND a.attname = $2 AND d.deptype = 'i'
  AND d.refclassid = 'pg_class'::regclass
UNION
SELECT 'NOT NULL of partition', a.attrelid::regclass::text
FROM pg_attribute a JOIN pg_attribute p ON p.attrelid = $1::regclass AND p.attname = a.attname
WHERE a.attrelid = ANY (ARRAY{tree}) AND a.attname = $2 AND a.attnotnull AND NOT p.attnotnull
ORDER BY 1, 2
