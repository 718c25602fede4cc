-- The body of pg_temp.aegis_each(). It gives NULL for a value that the type or a CHECK refuses,
-- since their own errors would quote the value.
#variable_conflict use_column
DECLARE
    encoding name := pg_catalog.getdatabaseencoding();
    unicode name := CASE encoding WHEN 'SQL_ASCII' THEN encoding ELSE 'UTF8' END;
    value bytea;
BEGIN
    FOR value IN SELECT v.value FROM pg_temp.aegis_values v ORDER BY v.n LOOP
        BEGIN
            -- An assignment refuses a value that is too long, where a cast would cut it.
            DECLARE
                aegis_value {type} := {given};
            BEGIN
                RETURN NEXT CASE WHEN ({test}) IS NOT FALSE THEN {result} END;
            END;
        EXCEPTION WHEN insufficient_resources OR transaction_rollback OR lock_not_available
                OR insufficient_privilege OR undefined_object OR undefined_function THEN
            RAISE;
        WHEN OTHERS THEN
            RETURN NEXT NULL;
        END;
    END LOOP;
END
