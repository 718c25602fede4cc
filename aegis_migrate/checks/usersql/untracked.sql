-- Each setting that keeps pg_stat_statements from seeing a role that can log in and use one of
-- the tables (schemas $1, names $2). The value is NULL if our own setting hides the server's.
WITH overrides AS (
    -- A setting may be in another database's encoding, which only the C collation can fold.
    SELECT s.setrole, s.setdatabase, lower(split_part(entry COLLATE "C", '=', 1)) AS name,
           lower(split_part(entry COLLATE "C", '=', 2)) AS value
    FROM pg_db_role_setting s, unnest(s.setconfig) entry
    WHERE s.setdatabase IN (0, (SELECT oid FROM pg_database WHERE datname = current_database()))
), tables AS MATERIALIZED (
    SELECT c.oid FROM pg_class c JOIN pg_namespace n ON n.oid = c.relnamespace
    WHERE (n.nspname, c.relname) IN (SELECT * FROM unnest($1::name[], $2::name[]))
), effective AS MATERIALIZED (
    SELECT r.oid AS role, s.name, o.setrole, o.setdatabase,
           coalesce(o.value, CASE WHEN s.source NOT IN ('user', 'database user', 'client', 'session')
                                  THEN s.setting END) AS value
    FROM pg_roles r CROSS JOIN pg_settings s
    LEFT JOIN LATERAL (
        SELECT * FROM overrides o WHERE o.name = s.name AND o.setrole IN (0, r.oid)
        ORDER BY o.setrole = 0, o.setdatabase = 0 LIMIT 1) o ON true
    WHERE s.name IN ('pg_stat_statements.track', 'pg_stat_statements.track_utility',
                     'compute_query_id')
      AND r.rolcanlogin AND has_database_privilege(r.oid, current_database(), 'CONNECT')
)
SELECT DISTINCT e.name, e.value, nullif(e.setrole, 0)::regrole::text,
       CASE WHEN e.setdatabase <> 0 THEN quote_ident(current_database()) END, e.setrole IS NULL
FROM effective e
WHERE CASE WHEN e.value IS NULL OR e.value ~ '^(n|of|f|0)' THEN EXISTS (
    SELECT FROM pg_roles member, tables t
    WHERE pg_has_role(e.role, member.oid, 'MEMBER')
      AND has_any_column_privilege(member.oid, t.oid, 'SELECT')) END
ORDER BY 1, 3
