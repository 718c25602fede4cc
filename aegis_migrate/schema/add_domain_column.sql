
-- The body of a DO block. No other session sees the domain without its constraints.
DECLARE
    constraints text[];
    statement text;
    found_check record;
BEGIN
    FOR found_check IN SELECT k.*, d.oid::pg_catalog.regtype AS domain {checks} ORDER BY k.oid LOOP
        constraints := constraints || ARRAY[
            pg_catalog.format('ALTER DOMAIN %s ADD CONSTRAINT %I %s %s',
                found_check.domain, found_check.conname,
                pg_catalog.pg_get_constraintdef(found_check.oid),
                CASE WHEN found_check.convalidated THEN 'NOT VALID' END),
            pg_catalog.format('COMMENT ON CONSTRAINT %I ON DOMAIN %s IS %L',
                found_check.conname, found_check.domain,
                pg_catalog.obj_description(found_check.oid, 'pg_constraint'))];
        EXECUTE pg_catalog.format('ALTER DOMAIN %s DROP CONSTRAINT %I',
            found_check.domain, found_check.conname);
    END LOOP;
    {add_column};
    FOREACH statement IN ARRAY coalesce(constraints, ARRAY[]::text[]) LOOP
        EXECUTE statement;
    END LOOP;
END
