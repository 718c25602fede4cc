CREATE TEMP TABLE trial_sql (id integer PRIMARY KEY, sql text);
GRANT SELECT, INSERT ON pg_temp.trial_sql TO PUBLIC;

-- Runs a statement of that table. Gives how many rows it returned or wrote, and the first of them.
CREATE FUNCTION pg_temp.trial_run(wanted integer, may_return boolean, OUT n bigint, OUT answer text[])
LANGUAGE plpgsql AS $$
DECLARE
    statement text := (SELECT sql FROM pg_temp.trial_sql WHERE id = wanted);
    each record;
BEGIN
    n := 0;
    answer := '{}';
    IF NOT may_return THEN
        EXECUTE statement;
        GET DIAGNOSTICS n = ROW_COUNT;
        RETURN;
    END IF;
    FOR each IN EXECUTE statement LOOP
        n := n + 1;
        answer := answer || pg_catalog.to_jsonb(each)::text;
        EXIT WHEN n = 2000;
    END LOOP;
END $$;
GRANT EXECUTE ON FUNCTION pg_temp.trial_run TO PUBLIC
