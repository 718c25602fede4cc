\echo Use "ALTER EXTENSION pg_aegis UPDATE TO '1.2'" to load this file. \quit

ALTER FUNCTION aegis_decrypt(bytea, text) STRICT;
ALTER FUNCTION aegis_decrypt_bytea(bytea, text) STRICT;
