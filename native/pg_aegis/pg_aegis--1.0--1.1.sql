\echo Use "ALTER EXTENSION pg_aegis UPDATE TO '1.1'" to load this file. \quit

-- The planner replaces a strict call on NULL by a plain NULL. The trigger could then not tell
-- aegis_encrypt(aegis_decrypt($1, ...), ...) from an erasure. Both still give NULL for any NULL.
ALTER FUNCTION aegis_decrypt(bytea, text) CALLED ON NULL INPUT;
ALTER FUNCTION aegis_decrypt_bytea(bytea, text) CALLED ON NULL INPUT;
