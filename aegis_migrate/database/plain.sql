-- The body of pg_temp.aegis_each(). It gives NULL for a value that the type refuses, since the
-- type's own error would quote the value.
DECLARE
    encoding name := getdatabaseencoding();
    unicode name := CASE encoding WHEN 'SQL_ASCII' THEN encoding ELSE 'UTF8' END;
    value bytea;
BEGIN
    FOR value IN SELECT v.value FROM pg_temp.aegis_values v ORDER BY v.n LOOP
        BEGIN
            -- An assignment refuses a value that is too long, where a cast would cut it.
            DECLARE
                typed {type} := {given};
            BEGIN
                RETURN NEXT {result};
            END;
        EXCEPTION WHEN data_exception OR integrity_constraint_violation OR syntax_error
                OR program_limit_exceeded OR feature_not_supported OR internal_error THEN
            RETURN NEXT NULL;
        END;
    END LOOP;
END
