"""The replica identity of a published table, and real standbys."""

import psycopg

from schemas.helpers import BLOCKED, assert_says, follow_remedies
from support import wait_until
from support.project import create_player


def test_a_published_table_needs_a_key_as_its_replica_identity(project):
    db = project.db
    create_player(db)
    db.conn.execute("""
        CREATE TABLE keyless AS TABLE player;
        ALTER TABLE player REPLICA IDENTITY FULL;
        CREATE PUBLICATION everything FOR ALL TABLES""")
    project.write({}, {"table": "keyless"})
    assert_says(project.run("add-columns", expect=BLOCKED), "it also publishes ours")
    project.write({}, {"table": "keyless"}, accept=["publication"])
    refusal = project.run("add-columns", expect=BLOCKED)
    assert_says(
        refusal,
        "keyless is published with no replica identity",
        "player is published with REPLICA IDENTITY FULL",
    )
    db.conn.execute("ALTER TABLE keyless ADD PRIMARY KEY (id)")
    follow_remedies(db, refusal.text)
    # Our own tables are published too, so each needs a replica identity of its own.
    project.to(3)
    project.back_to(0)


def test_the_flip_waits_until_each_listed_standby_can_serve_reads(
    make_server, make_db, make_project
):
    primary = make_server()
    project = make_project(db := make_db(server=primary))
    create_player(db)
    project.env["PGPASSWORD"] = primary.password

    def refusal_with(standby):
        project.write(replicas=[standby.dsn(db.name).replace(f":{primary.password}", "")])
        lsn = db.one("SELECT pg_current_wal_lsn()")
        with psycopg.connect(standby.dsn(), autocommit=True) as conn:
            replayed = f"SELECT pg_last_wal_replay_lsn() >= '{lsn}'"
            wait_until(lambda: conn.execute(replayed).fetchone()[0], "the replay")
        return project.run("flip", expect=BLOCKED)

    with primary.standby(extension=False) as bare:
        wait_until(lambda: db.one("SELECT count(*) FROM pg_stat_replication"), "the standby")
        assert_says(project.to(3), "1 replicas are connected, and the playbook lists 0")
        assert_says(refusal_with(bare), f"{bare.port} could not serve reads", "not installed")
    assert project.refusal("flip") == {"replicas"}
    with primary.standby() as standby:
        standby.install_root_keys([bytes(range(32))])
        assert_says(refusal_with(standby), "it lacks the root key with fingerprint")
        standby.install_root_keys(primary.root_keys)
        project.run("flip")
        with psycopg.connect(standby.dsn(db.name), autocommit=True) as conn:
            source = "SELECT prosrc ~ 'CASE' FROM pg_proc WHERE proname = 'pii_plain'"
            wait_until(lambda: conn.execute(source).fetchone()[0], "the flip's replay")
            read = conn.execute("SELECT p.pii_plain FROM player p WHERE id = 7")
            assert read.fetchone() == ("secret 7",)
