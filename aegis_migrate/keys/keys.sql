CREATE SCHEMA IF NOT EXISTS aegis;
CREATE TABLE aegis.keys (
    id bigint PRIMARY KEY,
    name text NOT NULL,
    version integer NOT NULL,
    format smallint NOT NULL,
    roles text[] NOT NULL,
    root_fingerprint text NOT NULL,
    wrapped bytea NOT NULL,
    created_at timestamptz NOT NULL DEFAULT pg_catalog.now(),
    retired_at timestamptz,
    UNIQUE (name, version)
);
COMMENT ON TABLE aegis.keys IS 'Wrapped keys. Without this table, no AEGIS value can be read.';
-- Everything here is wrapped, and a backup that lacks it is useless: any role may dump it.
GRANT USAGE ON SCHEMA aegis TO PUBLIC;
GRANT SELECT ON aegis.keys TO PUBLIC
