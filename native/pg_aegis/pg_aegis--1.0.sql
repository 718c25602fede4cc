\echo Use "CREATE EXTENSION pg_aegis" to load this file. \quit

-- Encryption is not STRICT: a NULL key must raise, or it would turn a value into NULL.

-- By key name

CREATE FUNCTION aegis_encrypt(plaintext text, key_name text) RETURNS bytea
	AS 'MODULE_PATHNAME', 'aegis_encrypt_text' LANGUAGE C VOLATILE PARALLEL SAFE;

CREATE FUNCTION aegis_decrypt(sealed bytea, key_name text) RETURNS text
	AS 'MODULE_PATHNAME', 'aegis_decrypt_text' LANGUAGE C STABLE STRICT PARALLEL SAFE;

CREATE FUNCTION aegis_encrypt_bytea(plaintext bytea, key_name text) RETURNS bytea
	AS 'MODULE_PATHNAME', 'aegis_encrypt_bytea' LANGUAGE C VOLATILE PARALLEL SAFE;

CREATE FUNCTION aegis_decrypt_bytea(sealed bytea, key_name text) RETURNS bytea
	AS 'MODULE_PATHNAME', 'aegis_decrypt_bytea' LANGUAGE C STABLE STRICT PARALLEL SAFE;

-- By key name, with associated data

CREATE FUNCTION aegis_encrypt_aad(plaintext text, key_name text, aad bytea) RETURNS bytea
	AS 'MODULE_PATHNAME', 'aegis_encrypt_text' LANGUAGE C VOLATILE PARALLEL SAFE;

CREATE FUNCTION aegis_decrypt_aad(sealed bytea, key_name text, aad bytea) RETURNS text
	AS 'MODULE_PATHNAME', 'aegis_decrypt_text' LANGUAGE C STABLE PARALLEL SAFE;

CREATE FUNCTION aegis_encrypt_aad_bytea(plaintext bytea, key_name text, aad bytea) RETURNS bytea
	AS 'MODULE_PATHNAME', 'aegis_encrypt_bytea' LANGUAGE C VOLATILE PARALLEL SAFE;

CREATE FUNCTION aegis_decrypt_aad_bytea(sealed bytea, key_name text, aad bytea) RETURNS bytea
	AS 'MODULE_PATHNAME', 'aegis_decrypt_bytea' LANGUAGE C STABLE PARALLEL SAFE;

-- With the caller's key

CREATE FUNCTION aegis_encrypt(plaintext text, key bytea, nonce bytea) RETURNS bytea
	AS 'MODULE_PATHNAME', 'aegis_encrypt_with_key_text' LANGUAGE C VOLATILE PARALLEL SAFE;

CREATE FUNCTION aegis_decrypt(sealed bytea, key bytea, nonce bytea) RETURNS text
	AS 'MODULE_PATHNAME', 'aegis_decrypt_with_key_text' LANGUAGE C STABLE PARALLEL SAFE;

CREATE FUNCTION aegis_encrypt_bytea(plaintext bytea, key bytea, nonce bytea) RETURNS bytea
	AS 'MODULE_PATHNAME', 'aegis_encrypt_with_key_bytea' LANGUAGE C VOLATILE PARALLEL SAFE;

CREATE FUNCTION aegis_decrypt_bytea(sealed bytea, key bytea, nonce bytea) RETURNS bytea
	AS 'MODULE_PATHNAME', 'aegis_decrypt_with_key_bytea' LANGUAGE C STABLE PARALLEL SAFE;

-- For a migration

CREATE FUNCTION aegis_legacy_decrypt(stored bytea, record text) RETURNS text
	AS 'MODULE_PATHNAME', 'aegis_legacy_decrypt_text' LANGUAGE C STABLE STRICT PARALLEL SAFE COST 100;

CREATE FUNCTION aegis_legacy_decrypt(stored text, record text) RETURNS text
	AS 'MODULE_PATHNAME', 'aegis_legacy_decrypt_text' LANGUAGE C STABLE STRICT PARALLEL SAFE COST 100;

CREATE FUNCTION aegis_legacy_decrypt_bytea(stored bytea, record text) RETURNS bytea
	AS 'MODULE_PATHNAME', 'aegis_legacy_decrypt_bytea' LANGUAGE C STABLE STRICT PARALLEL SAFE COST 100;

CREATE FUNCTION aegis_legacy_decrypt_bytea(stored text, record text) RETURNS bytea
	AS 'MODULE_PATHNAME', 'aegis_legacy_decrypt_bytea' LANGUAGE C STABLE STRICT PARALLEL SAFE COST 100;

CREATE FUNCTION aegis_dual_write() RETURNS trigger
	AS 'MODULE_PATHNAME', 'aegis_dual_write' LANGUAGE C VOLATILE;

CREATE FUNCTION aegis_status() RETURNS json
	AS 'MODULE_PATHNAME', 'aegis_status' LANGUAGE C VOLATILE PARALLEL RESTRICTED;
