-- The valid indexes of table $1 that use column $2.
SELECT (pg_identify_object(coalesce(k.tableoid, c.tableoid), coalesce(k.oid, c.oid), 0)).identity,
       c.relname::text AS name,
       i.indisunique AS is_unique,
       ARRAY(SELECT pg_get_indexdef(c.oid, n, true) FROM generate_series(1, i.indnkeyatts) n) AS keys,
       ARRAY(SELECT (SELECT attname::text FROM pg_attribute
                     WHERE attrelid = i.indrelid AND attnum = i.indkey[n - 1])
             FROM generate_series(1, i.indnkeyatts) n) AS columns,
       substr(pg_get_indexdef(c.oid), 1 + length(format('CREATE %sINDEX %I ON %s%s USING ',
           CASE WHEN i.indisunique THEN 'UNIQUE ' END, c.relname,
           CASE c.relkind WHEN 'I' THEN 'ONLY ' END, i.indrelid::regclass))) AS using,
       coalesce(pg_get_expr(i.indpred, i.indrelid), '') AS predicate,
       coalesce(pg_get_constraintdef(k.oid), '') AS constraint,
       (SELECT spcname::text FROM pg_tablespace WHERE oid = c.reltablespace) AS tablespace,
       coalesce(obj_description(k.oid, 'pg_constraint'), obj_description(c.oid, 'pg_class')) AS comment,
       ARRAY(SELECT json_build_array(n.nspname, t.relname, part.relname)
             FROM pg_partition_tree(c.oid) tree JOIN pg_class part ON part.oid = tree.relid
             JOIN pg_index p ON p.indexrelid = part.oid JOIN pg_class t ON t.oid = p.indrelid
             JOIN pg_namespace n ON n.oid = t.relnamespace
             WHERE tree.level > 0 ORDER BY part.oid) AS partitions,
       y.typname = 'citext' AS is_citext,
       CASE WHEN i.indisprimary THEN 'it is the primary key'
            WHEN i.indisreplident THEN 'it is the replica identity'
            WHEN NOT i.indimmediate THEN 'it is deferrable'
            WHEN i.indnullsnotdistinct THEN 'it takes NULLs for equal'
            WHEN i.indisexclusion OR m.amname NOT IN ('btree', 'hash') OR EXISTS (
                SELECT FROM pg_opclass WHERE oid = ANY (i.indclass) AND NOT opcdefault)
                THEN 'it serves more than equality'
            WHEN EXISTS (SELECT FROM pg_collation
                         WHERE oid = ANY (i.indcollation) AND NOT collisdeterministic)
                THEN 'it takes values for equal that are written differently'
       END AS obstacle
FROM pg_index i
JOIN pg_class c ON c.oid = i.indexrelid
JOIN pg_am m ON m.oid = c.relam
JOIN pg_attribute a ON a.attrelid = i.indrelid AND a.attname = $2
JOIN pg_type declared ON declared.oid = a.atttypid
JOIN pg_type y ON y.oid = coalesce(nullif(declared.typbasetype, 0), declared.oid)
LEFT JOIN pg_constraint k ON k.conindid = c.oid AND k.conrelid = i.indrelid AND k.contype <> 'f'
WHERE i.indrelid = $1::regclass AND i.indisvalid AND EXISTS (
    SELECT FROM pg_depend d
    WHERE (d.classid, d.objid) IN ((c.tableoid, c.oid), (k.tableoid, k.oid))
      AND (d.refclassid, d.refobjid, d.refobjsubid) = ('pg_class'::regclass, a.attrelid, a.attnum))
ORDER BY 2
