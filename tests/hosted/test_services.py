"""Each service's documented differences, imitated on a real server. No service was tried."""

import re
import urllib.request

import psycopg
import pytest

from aegis_migrate.database import hosting, monitoring
from aegis_migrate.database.connection import Database
from aegis_migrate.errors import GateError
from aegis_migrate.keyadmin import waits
from aegis_migrate.playbook import parse
from aegis_migrate.playbook.model import Cutover
from aegis_migrate.sandbox.server import free_port
from applications.helpers import as_owner
from hosted import imitation
from hosted.imitation import OUT_OF_REACH
from support import wait_until
from support.project import create_player, legacy_plaintext

EVERY_COMMAND = """plan; doctor; run --to 4 --yes; status; verify; rejects; history;
    keys rotate pii; keys reencrypt pii; keys retire pii 1 --yes; keys create other; keys list;
    keys rewrap --new-root new.key; drop --yes; rollback --yes; drop --yes;
    reclaim --vacuum-full --yes; keys forget-legacy --yes; leftovers"""


def findings(project):
    report = project.run("plan", "--json", expect=None).json
    return {each["name"]: f"{each['message']} {each['remedy']}" for each in report["findings"]}


def listed(project, standby):
    """The standby's connection string, once it has all that the primary has."""
    dsn = standby.dsn(project.db.name, project.owner).replace(f":{standby.password}", "")
    position = project.admin.execute("SELECT pg_current_xact_id()").fetchone()
    with psycopg.connect(standby.dsn(), autocommit=True) as conn:
        query = "SELECT pg_snapshot_xmax(pg_current_snapshot()) > %s::xid8"
        wait_until(lambda: conn.execute(query, position).fetchone()[0], "the standby")
    return dsn


@pytest.mark.parametrize("name", imitation.MARKS)
def test_a_service_is_recognised_and_no_remedy_is_out_of_reach(on, name):
    project = on(name)
    project.playbook.unlink()
    said = project.run("init").text
    assert f"{name} has no pg_aegis" in said
    assert parse.load(project.playbook).cutover.dual_write == "application"
    said += project.playbook.read_text() + project.run("plan").text + project.run("doctor").text
    assert f"on {name}" in said
    project.admin.execute(f"REVOKE TEMP ON DATABASE {project.db.name} FROM PUBLIC, {project.owner}")
    project.db.conn.execute("""
        ALTER TABLE player ENABLE ROW LEVEL SECURITY, FORCE ROW LEVEL SECURITY;
        CREATE RULE noted AS ON UPDATE TO player DO ALSO NOTIFY changed""")
    found = findings(project.write())
    assert f"{name} does not allow it" in found["extension"]
    assert "Have the owner run: GRANT TEMP" in found["privilege"]
    administrator = "the role postgres" if name == "Supabase" else imitation.MARKS[name]
    assert f"{administrator} run" in found["statements"]
    assert all(
        f"{administrator} to run" in found[each] for each in ("row-security", "user-triggers")
    )
    assert ("azure.extensions" in found["statements"]) == name.startswith("Azure")
    assert not OUT_OF_REACH.findall(said + " ".join(found.values()))


def test_a_services_roles_on_a_server_of_ones_own_mean_nothing(on, db):
    project = on("Amazon RDS")
    with Database(project.db.dsn_as("postgres")) as superuser:
        assert hosting.service(superuser) is None
    with imitation.service(db.conn, "Cloud SQL"), Database(db.dsn_as(db.create_role())) as plain:
        assert hosting.service(plain) is None  # since this server has pg_aegis


def test_a_refusal_harms_no_transaction_and_is_not_asked_for_again(on):
    project = on("Amazon Aurora")
    query = "SELECT pg_last_xact_replay_timestamp() AS asked_once"
    with Database(project.db.dsn) as db, db.transaction():
        for _ in range(2):
            with pytest.raises(monitoring.Unavailable, match="not supported for Aurora"):
                monitoring.ask(db, query)
        assert db.value("SELECT 1") == 1
        with pytest.raises(psycopg.errors.DivisionByZero):
            monitoring.ask(db, "SELECT 1 / 0")
    assert project.db.server.log_path.read_text().count("asked_once") == 1


@pytest.mark.slow
def test_auroras_readers_hold_the_workers_and_its_hidden_wal_is_named(on, standby):
    project = on("Amazon Aurora")
    project.write(dual_write="application", backfill={"max_wal_per_second": "1MB"})
    found = findings(project)
    assert "1 replicas are connected, and the playbook lists 0" in found["standbys"]
    assert "replica-lag" not in found
    assert "max_rows_per_second instead" in found["wal-limit"]
    assert "max_wal_per_second can't be kept to" in " ".join(project.run("doctor").out.split())

    limits, replicas = {"max_wal_per_second": "1MB"}, [listed(project, standby)]
    project.write(dual_write="application", backfill=limits, replicas=replicas).to(2)
    imitation.aurora_readers(project.admin, reader=25_000)
    port = free_port()
    backfill = project.start("backfill", "--metrics-port", port)
    seen = wait_until(lambda: (status := project.status())["hold"] and status, "the hold")
    assert seen["hold"].startswith("replica lag: reader is 25s behind")
    assert seen["replica_lag_seconds"] == 25
    assert [each["limit"] for each in seen["unmeasured"]] == [
        "max_wal_per_second",
        "max_archive_lag",
    ]
    with urllib.request.urlopen(f"http://127.0.0.1:{port}/metrics") as response:
        metrics = response.read().decode()
    assert re.search(r'unmeasured{limit="max_wal_per_second".*} 1', metrics)
    assert re.search(r'replica_lag_seconds{.*replica="reader"} 25', metrics)
    assert project.db.one("SELECT count(pii_aegis) FROM player") == 0
    imitation.aurora_readers(project.admin, reader=13)
    assert "max_wal_per_second can't be kept to" in backfill.finish().err

    imitation.aurora_readers(project.admin, reader="NULL")
    assert "The lag of replicas is unknown" in project.run("status").out
    project.admin.execute("REVOKE EXECUTE ON FUNCTION aurora_replica_status FROM PUBLIC")
    assert (
        "permission denied for function aurora_replica_status" in findings(project)["replica-lag"]
    )


@pytest.mark.slow
def test_retiring_a_key_waits_for_a_reader_that_shows_no_wal_position(on, standby, monkeypatch):
    project = on("Amazon Aurora")
    monkeypatch.setenv("PGPASSWORD", standby.password)
    cutover = Cutover(replicas=(listed(project, standby),), lock_wait=0.5)
    with Database(project.db.dsn) as db, psycopg.connect(standby.dsn(), autocommit=True) as replay:
        replay.execute("SELECT pg_wal_replay_pause()")
        try:
            with pytest.raises(GateError, match="to catch up"):
                waits.for_replicas(db, cutover)
        finally:
            replay.execute("SELECT pg_wal_replay_resume()")
        waits.for_replicas(db, Cutover(replicas=cutover.replicas))


@pytest.mark.slow
def test_neons_wal_shipper_is_no_replica_and_its_replicas_must_be_listed(on, standby):
    project = on("Neon")
    found = findings(project)
    assert "Neon does not show them" in found["replica-lag"]
    assert "Neon does not show whether there are replicas" in found["standbys"]
    assert "replica-lag" not in findings(project.write(backfill={"max_replica_lag": "0"}))
    project.write(dual_write="application", replicas=[listed(project, standby)])
    assert not {"replica-lag", "standbys"} & findings(project).keys()
    assert project.status()["replica_lag_seconds"] is not None


@pytest.mark.slow
@pytest.mark.parametrize("name", ["Amazon Aurora", "Supabase", "Cloud SQL"])
def test_every_command_works_for_a_plain_owner(on, name, standby, monkeypatch):
    """Cloud SQL stands for a service that withholds more than any is documented to."""
    project = on(name)
    monkeypatch.setattr(waits, "REFRESH_SECONDS", 0)
    monkeypatch.setattr(waits, "CUT_OFF_SECONDS", 0)
    if name == "Supabase":  # its pg_stat_statements remembers the old way of reading
        project.admin.execute("SELECT extensions.pg_stat_statements_reset()")
        project.db.conn.execute("SET search_path = public, extensions")
        assert legacy_plaintext(project.db, 1) == "secret 1"
    if name == "Cloud SQL":
        project.admin.execute("""REVOKE SELECT ON pg_stat_replication, pg_stat_archiver FROM PUBLIC;
            ALTER FUNCTION pg_current_wal_insert_lsn RENAME TO gone;
            REVOKE EXECUTE ON FUNCTION pg_last_xact_replay_timestamp FROM PUBLIC""")
    project.write(dual_write="application", replicas=[listed(project, standby)])
    said = ""
    for command in map(str.strip, EVERY_COMMAND.split(";")):
        said += project.run(*command.split(), expect=3 if "rewrap" in command else 0).text
    assert project.status()["phase"] == 5
    assert ("The lag of replicas is unknown" in said) == (name == "Cloud SQL")
    assert name == "Supabase" or "max_archive_lag can't be kept to" in said
    assert not OUT_OF_REACH.findall(said)


def test_init_proposes_the_bypass_wherever_it_is_asked_for_application_mode(
    stock_server, make_db, make_project
):
    project = make_project(db := as_owner(make_db(server=stock_server)))
    create_player(db)
    db.conn.execute("""CREATE TRIGGER same BEFORE UPDATE ON player
        FOR EACH ROW EXECUTE FUNCTION suppress_redundant_updates_trigger()""")
    for mode in ("trigger", "application"):
        project.run("init", "-p", f"{mode}.toml", "--dual-write", mode)
        written = (project.folder / f"{mode}.toml").read_text()
        assert ('\nbypass = "owner"' in written) is (mode == "application")
