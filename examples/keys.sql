-- The active versions of the data key named $1, oldest first, as one JSON text.
-- An announced version is about to be active: search by its lookup key, but do not seal with it.
WITH versions AS (SELECT * FROM aegis.keys WHERE name = $1 AND format < 128)
SELECT coalesce(json_agg(k ORDER BY version), '[]')::text AS versions
FROM (
    SELECT id, name, version, format, roles, root_fingerprint, encode(wrapped, 'hex') AS wrapped,
        retired_at IS NOT NULL AS announced
    FROM versions
    WHERE retired_at IS NULL OR version > (SELECT max(version) FROM versions WHERE retired_at IS NULL)
) k
