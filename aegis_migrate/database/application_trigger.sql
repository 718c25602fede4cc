
DECLARE
    here text := CASE WHEN TG_OP = 'UPDATE' THEN pg_catalog.concat(TG_RELID, OLD.ctid) END;
    names_master boolean := coalesce(pg_catalog.current_setting({named_master}, true) = here, false);
    names_copy boolean := coalesce(pg_catalog.current_setting({named_copy}, true) = here, false);
    copy_changed boolean;
    alone boolean := false;
BEGIN
    IF pg_catalog.current_setting('aegis_migrate.worker', true) = 'on' THEN
        IF pg_catalog.pg_has_role(
            (SELECT relowner FROM pg_catalog.pg_class WHERE oid = TG_RELID), 'USAGE') THEN
            RETURN NEW;
        END IF;
    END IF;
    -- The master holds every write. With no key here, the copy can only be trusted or emptied.
    copy_changed := NEW.{copy} IS DISTINCT FROM OLD.{copy};
    IF NEW.{master} IS DISTINCT FROM OLD.{master} THEN
        IF NEW.{master} IS NULL OR NOT (copy_changed OR names_copy AND {copy_repeats}) THEN
            alone := NEW.{master} IS NOT NULL OR NEW.{copy} IS NOT NULL;
            NEW.{copy} := NULL;
        END IF;
        alone := alone OR NEW.{master} IS NOT NULL AND NEW.{copy} IS NULL;
    ELSIF names_copy AND NOT names_master AND NEW.{copy} IS NULL THEN
        NEW.{master} := NULL;  -- an erasure
    ELSIF NOT copy_changed THEN
        RETURN NEW;
    ELSIF names_master AND (NEW.{copy} IS NULL OR {resealed}) THEN
        NEW.{copy} := OLD.{copy};  -- an ORM saves a row that it loaded before a worker wrote it
        RETURN NEW;
    ELSIF NOT (names_master AND {master_repeats} AND NEW.{master} IS NOT NULL) THEN
        RAISE object_not_in_prerequisite_state USING
            MESSAGE = {copy_name} || ' can''t be written without ' || {master_name},
            HINT = 'In application mode, write both columns in one statement.';
    END IF;
    PERFORM aegis_migrate.note_write(CASE WHEN alone THEN {master_clock} ELSE {copy_clock} END);
    RETURN NEW;
EXCEPTION WHEN undefined_column THEN
    RETURN NEW;  -- a column was renamed: our gates refuse to go on, but the application must
END
