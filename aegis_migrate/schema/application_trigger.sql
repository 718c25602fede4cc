
DECLARE
    here text := CASE WHEN TG_OP = 'UPDATE' THEN pg_catalog.concat(TG_RELID, OLD.ctid) END;
    names_master boolean := coalesce(pg_catalog.current_setting({named_master}, true) = here, false);
    names_copy boolean := coalesce(pg_catalog.current_setting({named_copy}, true) = here, false);
    copy_changed boolean;
    emptied jsonb;
    alone boolean := false;
    callers text;
    refusal CONSTANT text := {copy_name} || ' can''t be written without ' || {master_name};
    remedy CONSTANT text := 'In application mode, write both columns in one statement.';
BEGIN
    IF pg_catalog.current_setting('aegis_migrate.worker', true) = 'on' THEN
        IF pg_catalog.pg_has_role(
            (SELECT relowner FROM pg_catalog.pg_class WHERE oid = TG_RELID), 'USAGE') THEN
            RETURN NEW;
        END IF;
    END IF;
{tenant_check}    -- The master holds every write. With no key here, the copy can only be trusted or emptied.
    copy_changed := {copy_changed};
    IF {master_changed} THEN
        IF names_copy AND NOT names_master THEN
            -- An earlier trigger changed the master, which would hide this write to the copy.
            RAISE object_not_in_prerequisite_state USING MESSAGE = refusal, HINT = remedy;
        END IF;
        IF NEW.{master} IS NULL OR NOT (copy_changed OR names_copy AND {copy_repeats}) THEN
            alone := NOT names_copy OR NEW.{copy} IS NOT NULL;
            NEW.{copy} := NULL;
        END IF;
        alone := alone OR NEW.{master} IS NOT NULL AND NEW.{copy} IS NULL;
        IF {needs_copy} AND NEW.{master} IS NOT NULL AND NEW.{copy} IS NULL THEN
            RAISE object_not_in_prerequisite_state USING HINT = remedy, MESSAGE =
                {master_name} || ' is unique, and can''t be written without ' || {copy_name};
        END IF;
    ELSIF names_copy AND NOT names_master AND NEW.{copy} IS NULL THEN
        -- A client may have read this NULL from a row that had no copy yet.
        IF NEW.{master} IS NOT NULL AND {is_closed} THEN
            RAISE object_not_in_prerequisite_state USING MESSAGE = refusal, HINT = remedy;
        ELSIF NEW.{master} IS NOT NULL AND NOT copy_changed THEN
            RAISE triggered_action_exception USING MESSAGE = refusal, HINT = remedy;
        END IF;
        NEW.{master} := NULL;  -- an erasure
    ELSIF NOT copy_changed THEN
        RETURN NEW;
    ELSIF names_master AND (NEW.{copy} IS NULL OR {resealed}) THEN
        NEW.{copy} := OLD.{copy};  -- an ORM saves a row that it loaded before a worker wrote it
        RETURN NEW;
    ELSIF NOT (names_master AND {master_repeats} AND NEW.{master} IS NOT NULL) THEN
        RAISE object_not_in_prerequisite_state USING MESSAGE = refusal, HINT = remedy;
    END IF;
    -- A row that a function copies has whatever its original had, which says nothing about how the
    -- application writes today.
    IF TG_OP = 'INSERT' THEN
        GET DIAGNOSTICS callers = PG_CONTEXT;
        IF callers ~ E'\n.*SQL'
           AND pg_catalog.has_table_privilege('aegis_migrate.migrations', 'SELECT') THEN
            PERFORM FROM aegis_migrate.migrations m WHERE m.notes @> {is_copied_into};
            IF FOUND THEN
                RETURN NEW;
            END IF;
        END IF;
    END IF;
    PERFORM aegis_migrate.note_write(CASE WHEN alone THEN {master_clock} ELSE {copy_clock} END);
    RETURN NEW;
EXCEPTION WHEN undefined_column THEN
    -- A column was renamed. Our gates refuse to go on, but the application must, and it must leave
    -- no stale copy behind. The helper trigger knows the copy by its position.
    IF names_master THEN
        SELECT pg_catalog.jsonb_build_object(a.attname, NULL) INTO emptied
        FROM pg_catalog.pg_trigger t
        JOIN pg_catalog.pg_attribute a ON a.attrelid = t.tgrelid AND a.attnum = t.tgattr[0]
        WHERE t.tgrelid = TG_RELID AND t.tgname = {copy_trigger};
        RETURN pg_catalog.jsonb_populate_record(NEW, emptied);
    ELSIF names_copy THEN
        RAISE object_not_in_prerequisite_state USING MESSAGE = refusal, HINT = remedy;
    END IF;
    RETURN NEW;
END
