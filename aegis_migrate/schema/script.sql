DECLARE
    migration_name constant text := {{migration}};
    mode_name constant text := {{mode}};
    -- A later `apply` raises this. A script never undoes one of a higher edition.
    edition constant integer := {{edition}};
    makes_keys constant boolean := {{makes_keys}};
    run_apply constant text := 'Run `aegis-migrate apply` on this database first.';
    run_phases constant text := 'Run `aegis-migrate run` on this database first.';
    -- For each column: the schemas that have it, if it is a tenant's; its record; its objects.
    entries constant text[] := {{entries}};
    -- For each view that has left a legacy column: its name, and the statement that moves it.
    moved_views constant text[] := {{views}};
    callers_settings constant jsonb := (SELECT pg_catalog.jsonb_object_agg(name, pg_catalog.current_setting(name))
        FROM pg_catalog.unnest('{search_path,lock_timeout,client_min_messages}'::text[]) name);
    recorded jsonb := '{}';  -- by stable name: the columns that this database knows
    own jsonb;               -- the migration's row
    redone text[] := '{}';   -- the keys whose columns are defined anew
    todo jsonb[] := '{}';
    entry text[];
    job jsonb;
    known jsonb;
    target jsonb;
    tenant text;
    spelt text;
    slug text;
    sealed_table regclass;
    family regclass[];
    members oid[];
    to_lock oid[] := '{}';
    to_read bigint := 0;
    deadline timestamptz;
    legacy record;
    newest record;
    found_row record;
    is_born boolean;
    has_legacy boolean;
    has_new boolean;
    listed text[];
    root text;
    row_id bigint;
    statement text;
BEGIN
PERFORM pg_catalog.set_config('search_path', 'pg_catalog, pg_temp', true);
PERFORM set_config('client_min_messages', 'warning', true);
{{locks}};
PERFORM set_config('lock_timeout', {{lock_timeout}}, true);

IF to_regclass('aegis_migrate.migrations') IS NOT NULL THEN
    SELECT to_jsonb(m) - 'targets' || jsonb_build_object('is_under_way',
        phase BETWEEN 1 AND 4 OR activity IS NOT NULL OR notes->>'unfinished' IS NOT NULL)
    INTO own FROM aegis_migrate.migrations m WHERE name = migration_name;
    SELECT coalesce(jsonb_object_agg(stable_name, t || jsonb_build_object(
        'slug', left(encode(sha256(convert_to(stable_name, 'UTF8')), 'hex'), 12),
        'migration', name,
        'is_closed', NOT born AND (phase = 0 OR dual_write = 'trigger'
            AND (phase = 1 OR phase = 2 AND notes @> '{"closed": true}')),
        'is_marked', born OR phase = 5 AND activity IS NULL AND notes @> '{"marked": true}')), '{}')
    INTO recorded FROM aegis_migrate.migrations, LATERAL (
        SELECT t, false FROM jsonb_array_elements(targets) t
        WHERE phase > 0 OR notes->>'unfinished' IS NOT NULL
        UNION ALL SELECT t, true FROM jsonb_array_elements(nullif(notes->'born', 'null')) t
    ) stored (t, born), coalesce(t->>'pinned_name', {{shown t#>>'{table,schema}'}}
        || '.' || {{shown t#>>'{table,name}'}}
        || '.' || {{shown t->>'column'}}) stable_name;
END IF;

-- A key's columns follow an edited playbook only if scripts alone have made them, and all are empty.
FOR found_row IN
    SELECT t->>'key' AS key_name, array_agg('marker_' || (t->>'slug')) AS markers
    FROM jsonb_each(recorded) stored (stable_name, t) GROUP BY 1
    HAVING bool_and(coalesce((t->>'edition')::integer <= edition, false)) AND bool_or(EXISTS (
        SELECT FROM generate_subscripts(entries, 1) n, CAST(entries[n][2] AS jsonb) about, jsonb_extract_path(about, 'target') w
        WHERE (w->'key', w->'column') = (t->'key', t->'column')
          AND (w#>'{table,name}' = t#>'{table,name}' OR w->>'pinned_name' = stable_name)
          AND (w->'lookup', w->'unique', w->'cipher', about->'roles')
              IS DISTINCT FROM (t->'lookup', t->'unique', t->'cipher', t->'roles')))
LOOP BEGIN
    FOR sealed_table, statement IN
        SELECT stxrelid, (pg_get_statisticsobjdef_expressions(oid))[1] FROM pg_statistic_ext
        WHERE stxnamespace = 'aegis_migrate'::regnamespace AND stxname = ANY (found_row.markers)
    LOOP
        IF (SELECT sum(pg_relation_size(oid)) FROM {{family}} f) > {{largest}} THEN
            RAISE program_limit_exceeded;
        END IF;
        EXECUTE format('ALTER TABLE %s ADD CONSTRAINT aegis_is_empty CHECK (%s)', sealed_table, statement);
        EXECUTE format('ALTER TABLE %s DROP CONSTRAINT aegis_is_empty', sealed_table);
    END LOOP;
    redone := redone || found_row.key_name;
EXCEPTION WHEN check_violation OR program_limit_exceeded OR insufficient_privilege THEN
    RAISE WARNING 'The columns of the key % stay as they are. `aegis-migrate apply` changes them.', found_row.key_name;
END; END LOOP;

-- Which columns are to be made?
FOREACH entry SLICE 1 IN ARRAY entries LOOP
FOR tenant IN
    SELECT NULL WHERE entry[1] IS NULL
    UNION ALL SELECT nspname::text FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace
    WHERE nspname ~ entry[1] AND relname = (SELECT entry[2]::jsonb#>>'{target,table,name}')::name
      AND relkind IN ('r', 'p') AND relpersistence <> 't' ORDER BY 1
LOOP
    job := entry[2]::jsonb || jsonb_build_object('objects', entry[3], 'tenant', tenant);
    IF tenant IS NOT NULL THEN
        spelt := {{shown tenant}};
        slug := left(encode(sha256(convert_to(
            replace(job->>'name', {{tenant}}, spelt), 'UTF8')), 'hex'), 12);
        job := replace(replace(replace(replace(job::text,
            job->>'slug', slug), 'aegis_' || left(job->>'slug', 8), 'aegis_' || left(slug, 8)),
            {{tenant}} || '.', left(substr(to_json(spelt)::text, 2), -1) || '.'),
            {{tenant}}, left(substr(to_json(tenant)::text, 2), -1));
    END IF;
    target := job->'target';
    known := recorded->(job->>'name');
    is_born := job->'is_born';
    SELECT c.oid, EXISTS (SELECT FROM pg_attribute WHERE attrelid = c.oid AND attname = target->>'column'),
        EXISTS (SELECT FROM pg_attribute WHERE attrelid = c.oid AND attname = target->>'new_column')
    INTO sealed_table, has_legacy, has_new FROM pg_class c WHERE relname = (target#>>'{table,name}')::name
      AND relnamespace = to_regnamespace(quote_ident(target#>>'{table,schema}'));

    IF known->'is_closed' THEN
        RAISE object_not_in_prerequisite_state USING HINT = run_phases,
            MESSAGE = format('The new column of %s is closed.', job->>'name');
    END IF;
    IF known IS NOT NULL AND NOT has_new AND EXISTS (SELECT FROM pg_statistic_ext
            WHERE stxname = ('marker_' || (job->>'slug'))::name AND stxrelid <> sealed_table) THEN
        RAISE duplicate_object USING HINT = run_apply,
            MESSAGE = format('%s has the name that a renamed table had.', job->>'name');
    END IF;
    -- A table that was dropped and made again has lost its marker.
    CONTINUE WHEN known IS NOT NULL AND (sealed_table IS NULL OR target->>'key' <> ALL (redone)
        AND (NOT (known->'is_marked')::boolean OR EXISTS (SELECT FROM pg_statistic_ext
            WHERE stxname = ('marker_' || (job->>'slug'))::name)));
    -- Another marker on the column shows that it is known under a former name.
    CONTINUE WHEN has_new AND EXISTS (SELECT FROM pg_statistic_ext
        WHERE stxrelid = sealed_table AND stxnamespace = to_regnamespace('aegis_migrate')
          AND stxname <> 'marker_' || (job->>'slug') AND stxname::text IN (
              SELECT 'marker_' || (t->>'slug') FROM jsonb_each(recorded) stored (stable_name, t))
          AND (pg_get_statisticsobjdef_expressions(oid))[1] = format('(%I IS NULL)', target->>'new_column'));
    CONTINUE WHEN target->>'schemas' IS NOT NULL AND NOT is_born
        AND ((own->'is_under_way')::boolean OR NOT (has_legacy OR has_new));
    CONTINUE WHEN tenant IS NOT NULL AND EXISTS (SELECT FROM unnest(todo) j WHERE j->'name' = job->'name');

    IF sealed_table IS NULL OR NOT (is_born OR has_legacy OR has_new) THEN
        RAISE undefined_column USING MESSAGE = format('There is no %s.', job->>'name'),
            HINT = 'Run this after the migration that creates it.';
    ELSIF is_born AND has_legacy THEN
        RAISE duplicate_column USING MESSAGE = format('%s exists, so it can''t be born sealed.', job->>'name'),
            HINT = 'Drop or rename that column first.';
    ELSIF NOT is_born AND (own->'is_under_way')::boolean
       OR own->>'dual_write' <> mode_name AND own->>'phase' <> '0' THEN
        RAISE object_not_in_prerequisite_state USING HINT = 'Use the playbook that began it.',
            MESSAGE = format('%s does not fit the migration %s in this database.', job->>'name', migration_name);
    ELSIF tenant ~ '["''\\$]' THEN
        RAISE invalid_name USING HINT = run_apply,
            MESSAGE = format('The name of the schema %I has a quote, a backslash or a dollar sign.', tenant);
    END IF;
    members := ARRAY(SELECT oid FROM {{family}} f WHERE oid <> ALL (to_lock));
    to_lock := to_lock || members;
    to_read := to_read + (SELECT coalesce(sum(pg_relation_size(member)), 0) FROM unnest(members) member);
    IF to_read > {{largest}} THEN
        RAISE program_limit_exceeded USING HINT = CASE WHEN has_legacy
                AND own->>'phase' IS DISTINCT FROM '5' THEN run_phases ELSE run_apply END,
            MESSAGE = format('With %s, the tables are too large to read under an exclusive lock.', job->>'name');
    END IF;
    todo := todo || (job || jsonb_build_object(
        'table', sealed_table::text, 'has_legacy', has_legacy, 'had', known));
END LOOP;
END LOOP;

IF cardinality(todo) > 0 THEN
    {{set_up}};
    IF (SELECT max(version) FROM aegis_migrate.version) > {{version}} THEN
        RAISE object_not_in_prerequisite_state USING HINT = 'Print this again, with `aegis-migrate schema`.',
            MESSAGE = 'A later release of aegis-migrate has worked on this database.';
    END IF;
    -- This lock blocks no query, and waiting for it cancels an autovacuum.
    PERFORM set_config('lock_timeout', (SELECT (setting::integer + 2000)::text FROM pg_settings
        WHERE name = 'deadlock_timeout'), true);
    EXECUTE (SELECT format('LOCK %s IN SHARE UPDATE EXCLUSIVE MODE', string_agg(j->>'table', ', ')) FROM unnest(todo) j);
    -- Queries wait for the first of these while we wait for the rest, so all share one timeout.
    deadline := clock_timestamp() + {{lock_timeout}}::interval;
    FOREACH sealed_table IN ARRAY to_lock LOOP
        PERFORM set_config('lock_timeout',
            greatest(1, 1000 * extract(epoch FROM deadline - clock_timestamp()))::integer::text, true);
        EXECUTE format('LOCK ONLY %s IN ACCESS EXCLUSIVE MODE', sealed_table);
    END LOOP;
    PERFORM set_config('lock_timeout', {{lock_timeout}}, true);
END IF;

FOREACH job IN ARRAY todo LOOP
    target := job->'target';
    sealed_table := job->>'table';
    EXECUTE format('ALTER TABLE %s ADD COLUMN IF NOT EXISTS %I bytea', sealed_table, target->>'new_column');
    -- A CHECK sees the rows that row security would hide from a query.
    FOREACH spelt IN ARRAY ARRAY[target->>'new_column']
        || CASE WHEN (job->'has_legacy')::boolean THEN ARRAY[target->>'column'] END
    LOOP BEGIN
        EXECUTE format('ALTER TABLE %s ADD CONSTRAINT aegis_is_empty CHECK (num_nulls(%I) = 1)', sealed_table, spelt);
        EXECUTE format('ALTER TABLE %s DROP CONSTRAINT aegis_is_empty', sealed_table);
    EXCEPTION WHEN check_violation THEN
        RAISE check_violation USING MESSAGE = format('%s.%I holds values.', sealed_table, spelt),
            HINT = CASE WHEN spelt = target->>'column'
                AND own->>'phase' IS DISTINCT FROM '5' THEN run_phases ELSE run_apply END;
    END; END LOOP;

    FOR legacy IN SELECT * FROM pg_attribute WHERE attrelid = sealed_table AND attname = target->>'column' LOOP
        IF legacy.attnotnull AND NOT EXISTS (SELECT FROM pg_constraint WHERE conrelid = sealed_table
                AND contype = 'n' AND conkey = ARRAY[legacy.attnum] AND NOT convalidated) THEN
            EXECUTE format('ALTER TABLE %s ALTER %I SET NOT NULL', sealed_table, target->>'new_column');
        END IF;
        EXECUTE format('COMMENT ON COLUMN %s.%I IS %L', sealed_table, target->>'new_column',
            col_description(sealed_table, legacy.attnum));
        FOR found_row IN SELECT * FROM aclexplode(legacy.attacl) LOOP
            EXECUTE format('GRANT %s (%I) ON %s TO %s %s', found_row.privilege_type, target->>'new_column',
                sealed_table, coalesce(nullif(found_row.grantee, 0)::regrole::text, 'PUBLIC'),
                CASE WHEN found_row.is_grantable THEN 'WITH GRANT OPTION' END);
        END LOOP;
    END LOOP;
    -- Whoever can dump the table must be able to dump ours.
    EXECUTE (SELECT format('GRANT SELECT ON aegis_migrate.rejects, aegis_migrate.kept TO %s',
            coalesce(string_agg(coalesce(nullif(grantee, 0)::regrole::text, 'PUBLIC'), ', '), 'CURRENT_USER'))
        FROM pg_class, aclexplode(coalesce(relacl, acldefault('r', relowner)))
        WHERE oid = sealed_table AND privilege_type = 'SELECT');

    EXECUTE job->>'no_indexes';
    IF job#>>'{had,lookup}' IS NOT NULL AND target->>'lookup' IS NULL THEN
        EXECUTE job->>'no_matcher';
    END IF;
    FOR found_row IN SELECT c.oid::regclass AS member, relkind, relispartition,
            {{shown nspname::text}} || '.' || {{shown relname::text}} AS spelt
        FROM {{family}} f JOIN pg_class c USING (oid) JOIN pg_namespace n ON n.oid = relnamespace
        WHERE c.oid <> sealed_table AND relkind = 'r'
    LOOP
        spelt := CASE WHEN octet_length(convert_to(job->>'index', 'UTF8')) <= 54 THEN job->>'index'
            ELSE job->>'short_index' || '_' || left(encode(sha256(convert_to(job->>'index', 'UTF8')), 'hex'), 4)
            END || '_' || left(encode(sha256(convert_to(found_row.spelt, 'UTF8')), 'hex'), 8);
        EXECUTE replace(replace(concat(job->>'on_leaf', CASE WHEN NOT found_row.relispartition THEN job->>'on_child' END),
            {{member}}, found_row.member::text), {{member_index}}, quote_ident(spelt));
    END LOOP;
    EXECUTE job->>'objects';
    -- CREATE TABLE LIKE copies our index and our marker under other names.
    FOR statement IN
        SELECT 'DROP INDEX ' || i.indexrelid::regclass FROM pg_index i
        JOIN pg_index ours USING (indrelid, indisunique, indnullsnotdistinct) JOIN pg_class c ON c.oid = ours.indexrelid
        WHERE indrelid = sealed_table AND relname = job->>'index' AND i.indexrelid <> c.oid
          AND substring(pg_get_indexdef(i.indexrelid) FROM ' USING .*') = substring(pg_get_indexdef(c.oid) FROM ' USING .*')
        UNION ALL SELECT format('DROP STATISTICS %s.%I', stxnamespace::regnamespace, stxname) FROM pg_statistic_ext
        WHERE stxrelid = sealed_table AND stxnamespace <> 'aegis_migrate'::regnamespace AND cardinality(stxkeys::int2[]) = 0
          AND pg_get_statisticsobjdef_expressions(oid) = ARRAY[format('(%I IS NULL)', target->>'new_column')]
    LOOP
        EXECUTE statement;
    END LOOP;

    listed := ARRAY(SELECT jsonb_array_elements_text(nullif(job->'roles', 'null')));
    SELECT *, (format, octet_length(wrapped)) = ((job->'format')::integer, (job->'wrapped_length')::integer) AS is_same,
        CASE WHEN format < 16 THEN NULL WHEN octet_length(wrapped) - CASE format WHEN 19 THEN 32 ELSE 16 END
            >= {{shortest_caseless}} THEN 'caseless' ELSE 'exact' END AS lookup
    INTO newest FROM aegis.keys WHERE name = target->>'key' ORDER BY retired_at IS NULL DESC, version DESC LIMIT 1;
    IF newest.id IS NOT NULL AND newest.lookup IS DISTINCT FROM target->>'lookup'
       AND NOT (makes_keys AND target->>'key' = ANY (redone)) THEN
        RAISE object_not_in_prerequisite_state USING HINT = run_apply,
            MESSAGE = format('The key %s has another lookup than %s needs.', target->>'key', job->>'name');
    END IF;
    DELETE FROM aegis.keys WHERE name = job->>'guard_record';
    CONTINUE WHEN NOT makes_keys;

    SELECT held INTO root FROM json_array_elements_text({{extension}}.aegis_status()->'root_fingerprints') held
    WHERE held IN (SELECT root_fingerprint FROM aegis.keys) OR NOT EXISTS (SELECT FROM aegis.keys) LIMIT 1;
    IF NOT current_setting('is_superuser')::boolean THEN
        RAISE insufficient_privilege USING HINT = 'Run this as a superuser, or run `aegis-migrate apply` first.',
            MESSAGE = format('Only a superuser may have the server make the keys of %s.', job->>'name');
    ELSIF root IS NULL THEN
        RAISE config_file_error USING HINT = 'Point pg_aegis.key_file at it.',
            MESSAGE = format('This server lacks the root key: %s.', coalesce(
                {{extension}}.aegis_status()->>'problem', 'those that it has wrap no row of aegis.keys'));
    END IF;
    IF newest.id IS NULL AND job->>'roles' IS NULL THEN
        listed := ARRAY[current_user];
    ELSIF target->>'key' = ANY (redone) THEN
        PERFORM {{extension}}.aegis_encrypt('', target->>'key');  -- it fails if the row's roles were altered
        listed := ARRAY(SELECT r COLLATE "C" FROM unnest(listed || newest.roles) r
            WHERE r = ANY (listed) OR (job#>'{had,roles}' ? r) IS NOT TRUE GROUP BY 1 ORDER BY 1);
    END IF;
    FOR found_row IN
        SELECT target->>'key' AS name, (job->'format')::smallint AS format, listed AS roles,
            convert_to(job->>'normaliser', 'UTF8') AS suffix
        WHERE newest.id IS NULL OR target->>'key' = ANY (redone) AND NOT (newest.is_same AND newest.roles = listed)
        UNION ALL SELECT job->>'guard_record', 130::smallint, '{}',
            string_agg(int4send(octet_length(field)) || field, '' ORDER BY n)
        FROM unnest(ARRAY['key', target->>'key', 'schema', target#>>'{table,schema}', 'table', target#>>'{table,name}',
            'oid', sealed_table::oid::text, 'rules', job->>'rules']) WITH ORDINALITY fields (each, n),
            convert_to(each, 'UTF8') field
    LOOP
        row_id := greatest(('x' || left(gen_random_uuid()::text, 8))::bit(32)::bigint, 1);
        INSERT INTO aegis.keys (id, name, version, format, roles, root_fingerprint, wrapped)
        SELECT row_id, found_row.name, next, found_row.format, found_row.roles, root, {{extension}}.aegis_wrap_new(
            row_id, found_row.name, next, found_row.format, found_row.roles, root, found_row.suffix)
        FROM (SELECT coalesce(max(version), 0) + 1 FROM aegis.keys WHERE name = found_row.name) versions (next);
    END LOOP;
END LOOP;

-- The legacy columns go last, since a view may need the readers of several.
FOREACH job IN ARRAY todo LOOP
    CONTINUE WHEN NOT (job->'has_legacy')::boolean;
    sealed_table := job->>'table';
    family := ARRAY(SELECT oid FROM {{family}} f);
    FOR statement IN
        SELECT replace(moved_views[n][2], {{tenant}}, quote_ident(coalesce(job->>'tenant', '')))
        FROM generate_subscripts(moved_views, 1) n WHERE EXISTS (
            SELECT FROM pg_attribute a JOIN pg_depend d
              ON (refclassid, refobjid, refobjsubid) = ('pg_class'::regclass, attrelid, attnum)
            JOIN pg_rewrite r ON (classid, objid) = ('pg_rewrite'::regclass, r.oid)
            WHERE attrelid = ANY (family) AND attname = job#>>'{target,column}' AND ev_class::regclass::text
                = replace(moved_views[n][1], {{tenant}}, quote_ident(coalesce(job->>'tenant', ''))))
    LOOP
        EXECUTE statement;
    END LOOP;
    -- A child that declared the column itself keeps it when its parent drops it.
    FOREACH sealed_table IN ARRAY family LOOP
        IF EXISTS (SELECT FROM pg_attribute WHERE attrelid = sealed_table AND attname = job#>>'{target,column}') THEN
            EXECUTE format('ALTER TABLE %s DROP COLUMN %I', sealed_table, job#>>'{target,column}');
        END IF;
    END LOOP;
END LOOP;

IF cardinality(todo) > 0 THEN
    INSERT INTO aegis_migrate.migrations (name, revision, epoch, phase, reads, writes, renamed, dual_write, targets)
    VALUES (migration_name, 0, 0, 0, 'legacy', 'legacy', false, mode_name, '[]') ON CONFLICT DO NOTHING;
    IF {{is_all_born}} OR EXISTS (SELECT FROM unnest(todo) j WHERE NOT (j->'is_born')::boolean) THEN
        UPDATE aegis_migrate.migrations SET phase = 5, reads = 'aegis', writes = 'aegis', targets = '[]',
            since = clock_timestamp(), notes = notes || {{first_facts}}
        WHERE name = migration_name AND phase = 0;
    END IF;
    -- A rollback of `drop` rebuilds a new tenant's legacy column as it does a peer's.
    UPDATE aegis_migrate.migrations m SET notes = notes || (
        SELECT coalesce(jsonb_object_agg(fact, m.notes->fact || copied), '{}') FROM (
            SELECT fact, jsonb_object_agg(j->>'slug', CASE WHEN fact <> 'replaced_indexes' THEN m.notes->fact->peer
                ELSE (SELECT coalesce(jsonb_agg(i - 'partitions'), '[]') FROM jsonb_array_elements(m.notes->fact->peer) i) END)
            FROM unnest('{dropped,write_back,replaced_indexes}'::text[]) fact, unnest(todo) j, LATERAL (
                SELECT t->>'slug' FROM jsonb_each(recorded) stored (stable_name, t)
                WHERE m.notes->fact ? (t->>'slug') AND NOT m.notes->fact ? (j->>'slug')
                  AND (t->'schemas', t#>'{table,name}', t->'column')
                    = (j#>'{target,schemas}', j#>'{target,table,name}', j#>'{target,column}') LIMIT 1) peers (peer)
            GROUP BY fact) facts (fact, copied))
    WHERE name = migration_name;
    -- A command that saves the state leaves `edition` out, and so takes the columns over.
    -- A key's first roles count as applied if it has them, or is still to be made.
    FOR found_row IN
        SELECT born, array_agg(j->>'name') AS stable_names,
            jsonb_agg(j->'target' || jsonb_build_object('edition', edition, 'roles', j->'roles') ORDER BY n) AS made,
            jsonb_strip_nulls(jsonb_object_agg(j#>>'{target,key}', CASE WHEN NOT EXISTS (
                SELECT FROM aegis.keys k WHERE name = j#>>'{target,key}' AND NOT to_jsonb(roles) @> (j->'own_roles')
                  AND version = (SELECT max(version) FROM aegis.keys WHERE name = k.name)
            ) THEN j->'own_roles' END)) AS roles
        FROM unnest(todo) WITH ORDINALITY jobs (j, n), CAST(j->'is_born' AS boolean) born GROUP BY born
    LOOP
        SELECT coalesce(jsonb_agg(t ORDER BY n), '[]') || found_row.made INTO target
        FROM aegis_migrate.migrations, jsonb_array_elements(CASE WHEN found_row.born
            THEN nullif(notes->'born', 'null') ELSE targets END) WITH ORDINALITY stored (t, n)
        WHERE name = migration_name AND coalesce(t->>'pinned_name', {{shown t#>>'{table,schema}'}}
            || '.' || {{shown t#>>'{table,name}'}}
            || '.' || {{shown t->>'column'}}) <> ALL (found_row.stable_names);
        spelt := CASE WHEN found_row.born THEN 'born_roles' ELSE 'roles' END;
        UPDATE aegis_migrate.migrations SET revision = revision + 1, dual_write = mode_name,
            targets = CASE WHEN found_row.born THEN targets ELSE target END,
            notes = notes || CASE WHEN found_row.born THEN jsonb_build_object('born', target) ELSE '{}' END
                || jsonb_build_object(spelt, found_row.roles || coalesce(nullif(notes->spelt, 'null'), '{}'))
        WHERE name = migration_name;
    END LOOP;
END IF;
PERFORM set_config(key, value, true) FROM jsonb_each_text(callers_settings);
END
