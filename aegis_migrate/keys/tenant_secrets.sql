CREATE TABLE aegis.tenant_secrets (
    id bytea PRIMARY KEY,
    wrapped bytea NOT NULL,
    record bigint NOT NULL REFERENCES aegis.keys ON DELETE CASCADE
);
COMMENT ON TABLE aegis.tenant_secrets IS 'Wrapped pgcrypto secrets, one row a tenant and column.';
GRANT SELECT ON aegis.tenant_secrets TO PUBLIC
