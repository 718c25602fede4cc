"""The steps of docs/upgrading.md take migrations from PostgreSQL 17 to 18."""

import shutil

import psycopg
import pytest

from aegis_migrate.sandbox import account
from aegis_migrate.sandbox.install import SUPERUSER
from releases import scenario
from support.servers import need_embedded

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]

PHASES = (2, 4, 5)


def point_at_the_root_key(db):
    db.conn.execute("LOAD 'pg_aegis'")
    db.conn.execute(f"ALTER SYSTEM SET pg_aegis.key_file = '{db.server.key_file}'")
    db.conn.execute("SELECT pg_reload_conf()")


def pg_upgrade(old, new):
    """Moves the data of `old` into `new`, which then has the same roles and passwords."""
    old.stop()
    new.stop()
    shutil.rmtree(new.data_directory)
    work = new.folder / "work"
    for folder in (new.data_directory, work):
        folder.mkdir(mode=0o700)
        account.hand_over(folder)
    # PostgreSQL 18 turns checksums on by default, and pg_upgrade needs them to match.
    options = ["--encoding=UTF8", "--locale=C", "--no-data-checksums", "--no-sync"]
    account.run([new.bin("initdb"), f"--username={SUPERUSER}", *options, new.data_directory])
    for name in ("pg_hba.conf", "postgresql.conf"):
        shutil.copyfile(old.data_directory / name, new.data_directory / name)
    for server in (old, new):
        with (server.data_directory / "pg_hba.conf").open("a") as file:
            file.write("local all all trust\n")  # on a socket in the private folder `work`
    upgrade = [new.bin("pg_upgrade"), f"--username={SUPERUSER}", "--no-sync"]
    upgrade += [f"--old-bindir={old.bin('')}", f"--old-datadir={old.data_directory}"]
    upgrade += [f"--new-bindir={new.bin('')}", f"--new-datadir={new.data_directory}"]
    # It writes its logs and makes its sockets in the current folder.
    account.run(["sh", "-c", 'cd "$0" && exec "$@" >&2', work, *upgrade])
    new.password = old.password
    new.start()


def test_migrations_are_finished_and_undone_after_pg_upgrade(make_server, make_db, make_project):
    need_embedded("run pg_upgrade")
    old, new = (make_server(version, {"pg_aegis.key_file": None}) for version in (17, 18))
    scenario.prepare_server(old)
    new.install_root_keys(old.root_keys)
    point_at_the_root_key(make_db(server=old))
    applications = []
    for phase in PHASES:
        db = make_db(server=old)
        db.track_statements()
        scenario.create_table(db)
        project = scenario.write_playbook(make_project(db), "trigger", version=2)
        applications.append(application := scenario.Application(project, "trigger"))
        project.to(phase)
        application.write()

    pg_upgrade(old, new)
    for application in applications:
        db = application.db
        db.server = new
        db.dsn = application.project.env["AEGIS_MIGRATE_DSN"] = db.dsn_as(SUPERUSER)
        db.conn, application.conn = db.connect(), db.connect(scenario.ROLE)
    early, _, dropped = applications
    assert early.db.conn.info.server_version // 10000 == 18

    # The setting that names the root key did not come along.
    assert "lacks the root key" in dropped.project.run("doctor", expect=3).out
    with pytest.raises(psycopg.Error, match="root key"):
        dropped.conn.execute("SELECT p.pii_plain FROM player p")
    early.rows[12] = ("written with no root key", None)
    scenario.upsert(early.conn, 12, early.rows[12], legacy=True)
    point_at_the_root_key(dropped.db)
    with pytest.raises(psycopg.errors.CharacterNotInRepertoire):  # the guard came along
        dropped.db.connect(scenario.ROLE).execute(scenario.NOT_TEXT)

    for application, phase in zip(applications, PHASES, strict=True):
        application.conn = application.db.connect(scenario.ROLE)
        application.project.run("doctor")
        assert application.project.status()["phase"] == phase
        application.write()
        if phase == 4:  # pg_stat_statements starts empty, so the soak's evidence is gone.
            assert application.project.refusal("drop", "--yes") == {"readers"}
        application.project.to(5)
        application.check_finished()
        application.project.back_to(0)
        application.check_undone()
