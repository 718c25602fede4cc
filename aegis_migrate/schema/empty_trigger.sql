
DECLARE
    here text := CASE WHEN TG_OP = 'UPDATE' THEN pg_catalog.concat(TG_RELID, OLD.ctid) END;
    names_legacy boolean := pg_catalog.current_setting({named_legacy}, true) = here;
    is_alone boolean;
BEGIN
    -- Nothing would keep a value in the new column current yet, so it stays empty. An ORM that
    -- saves both columns loses nothing by that; a write to the new column alone would.
    -- An UPDATE comes here only if it names the new column.
    is_alone := TG_OP = 'UPDATE' AND names_legacy IS NOT TRUE;
    IF TG_OP = 'INSERT' AND NEW.{new} <> {not_given} THEN
        -- Where both columns have a DEFAULT, the legacy value may be no more than that.
        is_alone := NEW.{legacy} IS NULL OR EXISTS (SELECT FROM pg_catalog.pg_attribute
            WHERE attrelid = TG_RELID AND attname = {new_name} AND atthasdef);
    END IF;
    IF is_alone THEN
        RAISE object_not_in_prerequisite_state USING
            MESSAGE = {new_name} || ' can''t be written until every row of it is filled',
            HINT = 'Run `aegis-migrate run` before you deploy the version that writes it.';
    END IF;
    IF names_legacy THEN
        PERFORM aegis_migrate.note_write({both_clock});
    END IF;
    NEW.{new} := NULL;
    RETURN NEW;
EXCEPTION WHEN undefined_column THEN
    RETURN NEW;  -- a column was renamed: our gates refuse to go on, but the application must
END
