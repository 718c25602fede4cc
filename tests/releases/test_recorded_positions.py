"""From every position that a release left a migration in, this code finishes it and undoes it.

The dumps are made by record_dumps.py, and are never edited.
"""

import gzip
import subprocess
from pathlib import Path

import psycopg
import pytest

from guard.helpers import problems
from releases import scenario, sources

FOLDER = Path(__file__).parent
DUMPS = sorted(str(path.relative_to(FOLDER)) for path in FOLDER.glob("*/*.sql.gz"))
SOURCES = sorted(str(path.relative_to(FOLDER)) for path in FOLDER.glob("*/sources/*.sql.gz"))
EXTENSION_VERSIONS = {"0.1.0": "1.0", "0.2.0": "1.1"}


def load(db, dump):
    """Restores it with the extension that its release had, and returns its dual-write mode."""
    path = FOLDER / dump
    mode = path.name.split(".")[0]
    if mode == "trigger":
        version = EXTENSION_VERSIONS[Path(dump).parts[0]]
        db.conn.execute(f"CREATE EXTENSION pg_aegis VERSION '{version}'")
    script = gzip.decompress(path.read_bytes())
    if db.server.version < 17:
        script = script.replace(b"SET transaction_timeout = 0;", b"")
    psql = [db.server.bin("psql"), "-qv", "ON_ERROR_STOP=1", "--dbname", db.dsn]
    restored = subprocess.run(psql, input=script, capture_output=True, check=False)
    assert restored.returncode == 0, restored.stderr.decode()
    return mode


def restore(project, dump, update_extension=True):
    """Returns the application, which has written before and after the extension's update."""
    db = project.db
    mode = load(db, dump)
    application = scenario.Application(scenario.write_playbook(project, mode), mode)
    application.write()
    if mode == "trigger" and update_extension:
        db.conn.execute("ALTER EXTENSION pg_aegis UPDATE")
        application.write()
    return application


@pytest.mark.slow
@pytest.mark.parametrize("dump", DUMPS)
def test_it_is_finished(project, dump):
    application = restore(project, dump)
    project.see_old_readers_stop()
    project.to(5)
    application.write()
    application.check_finished()


@pytest.mark.slow
@pytest.mark.parametrize(
    "dump", [pytest.param(d, marks=[pytest.mark.soak] * d.startswith("0.1.0")) for d in DUMPS]
)
def test_it_is_undone(project, dump):
    application = restore(project, dump)
    project.back_to(0)
    application.write()
    application.check_undone()


@pytest.mark.slow
@pytest.mark.parametrize("dump", ["0.1.0/trigger.drop.sql.gz", "0.2.0/application.flip.sql.gz"])
def test_the_sql_of_schema_leaves_it_alone(project, dump):
    restore(project, dump)
    sql, before = project.run("schema").out, project.dump()
    project.db.conn.execute(sql)
    assert project.dump() == before


@pytest.mark.slow
@pytest.mark.parametrize("dump", SOURCES)
def test_one_with_lookups_and_other_sources_is_finished_and_undone(project, dump):
    mode = load(project.db, dump)
    if mode == "trigger":
        project.db.conn.execute("ALTER EXTENSION pg_aegis UPDATE")
    sources.write_playbook(project, mode)
    project.run("run", "--to", 5, "--yes", *sources.PAST_READERS)
    sources.check_finished(project)
    project.back_to(0)
    sources.check_undone(project)


def test_a_drop_is_undone_only_after_the_extension_is_updated(project):
    application = restore(project, "0.1.0/trigger.drop.sql.gz", update_extension=False)
    refused = project.run("rollback", "--to", 0, "--yes", expect=3)
    assert "ALTER EXTENSION pg_aegis UPDATE" in refused.text
    application.check_finished()
    project.db.conn.execute("ALTER EXTENSION pg_aegis UPDATE")
    project.back_to(0)
    application.check_undone()


@pytest.mark.parametrize("release", EXTENSION_VERSIONS)
def test_a_finished_column_gets_its_guard_from_a_repair(project, release):
    application = restore(project, f"{release}/trigger.drop.sql.gz")
    assert "guard" in problems(project)
    assert not problems(project, "--repair")
    with pytest.raises(psycopg.errors.CharacterNotInRepertoire):
        application.conn.execute(scenario.NOT_TEXT)
    application.write()
    application.check_finished()
    project.back_to(0)
    application.check_undone()


@pytest.mark.parametrize("position", ["dual-write", "backfill-under-way"])
def test_an_application_deployed_in_phase_2_keeps_working(project, position):
    application = restore(project, f"0.2.0/trigger.{position}.sql.gz")
    unfilled = project.db.one("SELECT min(id) FROM player WHERE email_aegis IS NULL AND email > ''")
    with pytest.raises(psycopg.errors.TriggeredActionException):
        application.conn.execute("UPDATE player SET email_aegis = NULL WHERE id = %s", (unfilled,))
    for command in ("pause", "resume", "backfill", "flip"):
        project.run(command)
        assert project.status()["new_column"] == "open"
        application.write()
    project.see_old_readers_stop()
    project.to(5)
    application.check_finished()


def test_a_bypass_that_was_left_open_is_closed(project):
    db = project.db
    restore(project, "0.2.0/application.dual-write.sql.gz")
    db.conn.execute((FOLDER / "0.2.0/open-bypass.sql").read_text())
    project.run("doctor", "--repair")
    definition = db.one("SELECT pg_get_triggerdef(oid) FROM pg_trigger WHERE tgname = 'same'")
    assert "FOR EACH ROW WHEN ((new.id > 0)) EXECUTE" in definition
    assert db.one("SELECT count(*) FROM pg_policy") == 0
