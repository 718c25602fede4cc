-- The active versions of the data key named $1, oldest first, as one JSON text.
SELECT coalesce(json_agg(k ORDER BY version), '[]')::text AS versions
FROM (
    SELECT id, name, version, format, roles, root_fingerprint, encode(wrapped, 'hex') AS wrapped
    FROM aegis.keys
    WHERE name = $1 AND format < 128 AND retired_at IS NULL
) k
