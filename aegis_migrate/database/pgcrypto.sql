-- The body of pg_temp.aegis_each(). It makes pgcrypto's errors into results, row by row, and
-- stops once it has returned 8 MB.
DECLARE
    encoding name := getdatabaseencoding();
    unicode name := CASE encoding WHEN 'SQL_ASCII' THEN encoding ELSE 'UTF8' END;
    shared bytea[];
    secrets bytea[];
    password bytea;
    options text;
    iv bytea;
    value bytea;
    secret bytea;
    returned bigint := 0;
BEGIN
    SELECT s.secrets, s.password, s.options, s.iv INTO shared, password, options, iv
    FROM pg_temp.aegis_values s WHERE s.n = -1;
    FOR value, secrets IN SELECT v.value, coalesce(v.secrets, shared)
        FROM pg_temp.aegis_values v WHERE v.n >= 0 ORDER BY v.n
    LOOP
        result := NULL;
        cause := CASE WHEN cardinality(secrets) = 0 THEN 'tenant' END;
        FOREACH secret IN ARRAY secrets LOOP
            BEGIN
                result := {expression};
                cause := CASE WHEN result IS NULL THEN 'data' END;
                EXIT;
            EXCEPTION
                -- Only pgcrypto's own messages are passed on. The others can quote the data.
                WHEN external_routine_invocation_exception THEN
                    IF cause IS NULL OR cause = 'Wrong key or corrupt data' THEN
                        cause := SQLERRM;
                    END IF;
                WHEN character_not_in_repertoire OR untranslatable_character THEN
                    cause := 'text';
                WHEN program_limit_exceeded OR out_of_memory OR internal_error THEN
                    cause := 'size';
                WHEN data_exception THEN
                    cause := CASE WHEN SQLERRM LIKE 'Cannot use "%' THEN SQLERRM ELSE 'data' END;
            END;
        END LOOP;
        IF octet_length(result) > {limit} THEN
            result := NULL;
            cause := 'size';
        END IF;
        RETURN NEXT;
        returned := returned + coalesce(octet_length(result), 0);
        EXIT WHEN returned > 8000000;
    END LOOP;
END
