"""A plain owner's table with triggers and forced row security, for the tests of the bypass."""

from schemas.helpers import column, encrypted, rows
from support import wait_until

OWNER = {"bypass": "owner"}
ROWS = 60
# The policy raises an error in a session that has not chosen a tenant.
PLAYER = f"""
    CREATE TABLE player (id int PRIMARY KEY, tenant int, updated_at timestamptz, pii bytea);
    INSERT INTO player SELECT n, n % 3, '2020-01-01', {encrypted("'secret ' || n")}
    FROM generate_series(1, {ROWS}) n;
    CREATE INDEX by_tenant ON player (tenant);
    CREATE TABLE audit (fired text);
    CREATE FUNCTION touch() RETURNS trigger LANGUAGE plpgsql
        AS 'BEGIN NEW.updated_at := now(); RETURN NEW; END';
    CREATE FUNCTION audit() RETURNS trigger LANGUAGE plpgsql SECURITY DEFINER
        AS 'BEGIN INSERT INTO public.audit VALUES (TG_NAME); RETURN NULL; END';
    CREATE TRIGGER touch BEFORE UPDATE ON player FOR EACH ROW EXECUTE FUNCTION touch();
    CREATE TRIGGER audit AFTER INSERT OR UPDATE OR DELETE ON player
        FOR EACH ROW EXECUTE FUNCTION audit();
    ALTER TABLE player ENABLE ROW LEVEL SECURITY, FORCE ROW LEVEL SECURITY;
    CREATE POLICY own ON player USING (tenant = current_setting('app.tenant')::int)"""


class Owned:
    """A database whose tables belong to a plain role. `db.conn` is still a superuser's."""

    def __init__(self, project, schema=PLAYER, dual_write="application"):
        self.project, self.db, self._dual_write = project, project.db, dual_write
        self.owner = self.db.create_role("owner")
        self.db.conn.execute(f"ALTER DATABASE {self.db.name} OWNER TO {self.owner}")
        if dual_write == "trigger":
            self.db.conn.execute("CREATE EXTENSION pg_aegis")
            self.db.conn.execute(f"GRANT pg_read_all_stats TO {self.owner}")
        self.conn = self.db.connect(self.owner)
        self.conn.execute(schema)
        project.env["AEGIS_MIGRATE_DSN"] = self.db.dsn_as(self.owner)
        self.write()
        self.before = self.definitions()

    def write(self, *columns, backfill=None, **fields):
        backfill = OWNER | (backfill or {})
        return self.project.write(
            *columns, backfill=backfill, dual_write=self._dual_write, **fields
        )

    def definitions(self):
        return rows(
            self.db,
            """SELECT concat_ws(' / ', pg_get_triggerdef(t.oid), tgenabled,
                (SELECT conname FROM pg_constraint WHERE oid = tgconstraint),
                obj_description(t.oid, 'pg_trigger'),
                obj_description(tgconstraint, 'pg_constraint'),
                (SELECT count(*) FROM pg_depend WHERE objid = t.oid AND deptype = 'x'))
            FROM pg_trigger t WHERE NOT tgisinternal AND tgname !~ '^(~aegis|append_only)'
            UNION ALL SELECT p::text FROM pg_policies p
            UNION ALL SELECT relname::text FROM pg_class WHERE relforcerowsecurity ORDER BY 1""",
        )

    def run(self, *command, **options):
        """A command that must leave no trace in the user's triggers, policies and audit table."""
        result = self.project.run(*command, **options)
        assert self.definitions() == self.before
        assert self.fired() == []
        return result

    def fired(self):
        """The triggers that have fired since the last look."""
        return sorted(column(self.db, "DELETE FROM audit RETURNING fired"))

    def filled(self):
        return self.db.one("SELECT count(pii_aegis) FROM player")

    def start_slow_backfill(self, **fields):
        self.write(backfill={"batch_rows": 1, "max_rows_per_second": 4}, **fields).to(2)
        backfill = self.project.start("backfill")
        wait_until(lambda: self.filled() or backfill.poll() is not None, "the first row")
        return backfill
