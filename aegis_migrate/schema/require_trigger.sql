
-- It passes a copy made with LIKE, which has no parent, and a restore, which adds triggers last.
BEGIN
    IF EXISTS (SELECT FROM pg_catalog.pg_trigger WHERE tgrelid = $1 AND tgname = {trigger}) THEN
        RETURN true;
    END IF;
    IF EXISTS (
        WITH RECURSIVE line (oid) AS (
            SELECT oid FROM pg_catalog.pg_class WHERE oid = $1 AND relpersistence <> 't'
            UNION SELECT inhparent FROM pg_catalog.pg_inherits JOIN line ON inhrelid = oid)
        SELECT FROM line JOIN pg_catalog.pg_trigger ON tgrelid = line.oid AND tgname = {trigger})
    THEN
        RAISE object_not_in_prerequisite_state USING
            MESSAGE = pg_catalog.format('%s has no trigger to keep %I and %I in step',
                                        $1::pg_catalog.regclass, {legacy}, {new}),
            HINT = 'Run `aegis-migrate doctor --repair`, which gives it one.';
    END IF;
    RETURN true;
END
