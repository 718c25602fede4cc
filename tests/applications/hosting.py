"""A table and a migration as a team on a hosted service has them, for the ORMs' tests."""

import time

from aegis_migrate.integrations import _watch
from support.ledger import PASSPHRASE


def guard(db, table):
    """Adds an `updated_at` trigger, an audit trigger, and forced row security that hides a row.

    The table has a unique `name` and a legacy `email`, and its other columns may be NULL.
    """
    db.conn.execute(
        f"INSERT INTO {table} (name, email) VALUES ('hidden', pgp_sym_encrypt('hidden@x', %s))",
        (PASSPHRASE,),
    )
    db.conn.execute(
        f"""ALTER TABLE {table} ADD updated_at timestamptz NOT NULL DEFAULT clock_timestamp();
        CREATE TABLE audit (name text, at timestamptz DEFAULT clock_timestamp());
        CREATE FUNCTION touch() RETURNS trigger LANGUAGE plpgsql
            AS 'BEGIN NEW.updated_at := clock_timestamp(); RETURN NEW; END';
        CREATE FUNCTION audit() RETURNS trigger LANGUAGE plpgsql
            AS 'BEGIN INSERT INTO audit (name) VALUES (NEW.name); RETURN NULL; END';
        CREATE TRIGGER touch BEFORE UPDATE ON {table} FOR EACH ROW EXECUTE FUNCTION touch();
        CREATE TRIGGER audit AFTER UPDATE ON {table} FOR EACH ROW EXECUTE FUNCTION audit();
        CREATE POLICY shown ON {table} USING (name <> 'hidden');
        ALTER TABLE {table} ENABLE ROW LEVEL SECURITY, FORCE ROW LEVEL SECURITY"""
    )


def traces(db, table):
    """What those triggers have left of the rows that no traffic writes."""
    quiet = "WHERE name ~ '^(seed|hidden)' ORDER BY 1, 2"
    queries = (f"SELECT name, updated_at FROM {table} {quiet}", f"SELECT * FROM audit {quiet}")
    return [db.conn.execute(query).fetchall() for query in queries]


def write_playbook(project, table, **column):
    column = {"table": table, "column": "email", "lookup": "caseless"} | column
    return project.write(column, backfill={"bypass": "owner"}, dual_write="application")


def cross_hosted(project, table, start_old, deploy):
    """Five phases, one deploy and each rollback that the new version outlives, under its traffic.

    `start_old` and `deploy` each give a `Version`, with the functions that `helpers.cross` calls.
    """
    db, old = project.db, start_old()
    expected = {f"seed {n}": f"{n}@seed.example" if n % 10 else None for n in range(40)}
    for name, email in expected.items():
        old.put(name, email)
    untouched = (name for name, email in list(expected.items()) if email)
    serving = [old]

    def exchange():
        """Each version changes, erases and saves again rows that all then read."""
        for version in serving:
            version.served()
            changes = {next(untouched): None, f"seed +{len(expected)}": f"{len(expected)}@é"}
            changes["seed 0"] = f"{len(expected)}@changed.example"
            for name, email in changes.items():
                version.put(name, email)
            expected.update(changes)
            version.resave("seed 39")
            for reader in serving:
                assert reader.emails("seed") == expected

    def step(*command, settles=False):
        before = traces(db, table)
        project.run(*command)
        done = time.monotonic()
        assert traces(db, table) == before
        exchange()  # perhaps still under the flags of before
        time.sleep(max(0, done + _watch.FRESH - time.monotonic()) if settles else 0)
        serving[-1].served()

    old.serve("old", "everyday")
    step("add-columns")
    new = deploy()
    new.serve("new", "everyday", "advanced")
    serving.append(new)
    exchange()
    step("dual-write", settles=True)
    changes = {"seed 38": None, "seed 37": "bulk"}  # neither is back-filled yet
    new.bulk_put(changes)
    expected.update(changes)
    step("rollback", "--to", "1", "--yes", settles=True)
    step("dual-write", settles=True)
    # The old version writes the legacy column alone, so the flip must wait until it is gone.
    serving.remove(old)
    old.served()
    old.stop()
    step("backfill")
    step("flip", settles=True)
    step("rollback", "--to", "2", "--yes")
    step("run", "--to", "4", "--yes")
    step("drop", "--yes")
    step("rollback", "--to", "4", "--yes")
    assert start_old().emails("seed") == expected
    step("drop", "--yes")
    assert project.status()["phase"] == 5
    db.conn.execute(f"ALTER TABLE {table} NO FORCE ROW LEVEL SECURITY")
    assert db.one(f"SELECT email_aegis IS NOT NULL FROM {table} WHERE name = 'hidden'")
    return new
