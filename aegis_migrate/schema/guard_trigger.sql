
DECLARE
    here text := CASE WHEN TG_OP = 'UPDATE' THEN pg_catalog.concat(TG_RELID, OLD.ctid) END;
    names_legacy boolean := pg_catalog.current_setting({named_legacy}, true) = here;
BEGIN
    -- Nothing would keep a value in the new column current yet, so it stays empty. An ORM that
    -- saves both columns loses nothing by that; a write to the new column alone would.
    -- An UPDATE comes here only if it names the new column.
    IF TG_OP = 'UPDATE' AND names_legacy IS NOT TRUE
       OR TG_OP = 'INSERT' AND NEW.{new} IS NOT NULL AND NEW.{legacy} IS NULL THEN
        RAISE object_not_in_prerequisite_state USING
            MESSAGE = {new_name} || ' can''t be written before dual-write is on',
            HINT = 'Write the legacy column, or run `aegis-migrate dual-write`.';
    END IF;
    NEW.{new} := NULL;
    RETURN NEW;
EXCEPTION WHEN undefined_column THEN
    RETURN NEW;  -- a column was renamed: our gates refuse to go on, but the application must
END
