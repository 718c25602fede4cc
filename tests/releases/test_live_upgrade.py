"""The release itself, taken from git, begins a migration. This code finishes it and undoes it."""

import itertools
import os
import shutil
import subprocess
import sys
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import pytest

from releases import scenario
from support import need, wait_until
from support.servers import Database, need_embedded, running_server

pytestmark = [pytest.mark.soak, pytest.mark.timeout(900)]

RELEASES = {"ad50135": 1, "70bf42c": 2}  # with the newest playbook version that each reads
_OLD_CLIENT = """import os
from aegis_migrate.integrations import Client
client = Client.from_playbook("old.toml", os.environ["AEGIS_MIGRATE_DSN"])
print(client.flags().writes, client.decrypt(client.encrypt("opened", "pii"), "pii"))"""


@pytest.fixture
def release(commit, tmp_path_factory):
    folder = tmp_path_factory.mktemp("release")
    git = [need("git"), "-C", Path(__file__).parents[2], "archive", commit]
    archive = subprocess.run(git, capture_output=True, check=False)
    if archive.returncode:
        pytest.skip(f"this checkout lacks the commit {commit}")
    subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)
    build = [sys.executable, "setup.py", "--quiet", "build_ext", "--inplace"]
    subprocess.run(build, cwd=folder, check=True)
    return folder


@pytest.fixture
def db(server, monkeypatch):
    """On a PostgreSQL installation of its own, since the test replaces the extension's files."""
    need_embedded("replace the extension")
    with tempfile.TemporaryDirectory() as cache:
        Path(cache).chmod(0o755)
        Path(cache, "downloads").symlink_to(server.bin("postgres").parents[2] / "downloads")
        monkeypatch.setenv("AEGIS_MIGRATE_CACHE", cache)
        with running_server(extension=False) as own:
            scenario.prepare_server(own)
            yield Database(own)


@pytest.mark.parametrize(("commit", "version"), RELEASES.items())
def test_the_tool_and_the_extension_are_upgraded_under_an_open_connection(
    release, project, db, version
):
    def old(*args, expect=0):
        environment = os.environ | project.env | {"PYTHONPATH": str(release)}
        options = {"cwd": project.folder, "env": environment, "capture_output": True, "text": True}
        result = subprocess.run([sys.executable, *args], check=False, **options)
        assert result.returncode == expect, result.stderr
        return result.stdout + result.stderr

    install = ("extension", "install", "--pg-config", db.server.bin("pg_config"))
    old("-m", "aegis_migrate", *install)
    db.conn.execute("LOAD 'pg_aegis'")
    db.conn.execute(f"ALTER SYSTEM SET pg_aegis.key_file = '{db.server.key_file}'")
    db.conn.execute("SELECT pg_reload_conf()")
    db.track_statements()
    scenario.create_table(db)
    with mock.patch.object(project, "always_accepted", []):  # The release knows neither risk.
        scenario.write_playbook(project, "trigger", version)
    shutil.copy(project.playbook, project.folder / "old.toml")
    old("-m", "aegis_migrate", "run", "--to", "2", "--yes")
    application, stop, written = scenario.Application(project, "trigger"), threading.Event(), {}
    application.write()  # its connection holds the old library from here to the end

    def keep_writing():
        for n in itertools.count():
            if stop.wait(0.01):
                return
            scenario.upsert(application.conn, 1000 + n % 50, (f"live {n}", None), new="server")
            written[1000 + n % 50] = (f"live {n}", None)
            read = "SELECT p.pii_plain FROM player p WHERE id = %s"
            assert application.conn.execute(read, (1000 + n % 50,)).fetchone() == (f"live {n}",)

    with ThreadPoolExecutor(1) as pool:
        writer = pool.submit(keep_writing)
        try:
            wait_until(lambda: written or writer.done(), "the first write")
            project.run(*install)
            db.connect().execute("ALTER EXTENSION pg_aegis UPDATE")
            scenario.write_playbook(project, "trigger", version, accept=["old-sessions"])
            project.to(5)
            assert "Upgrade aegis-migrate" in old(
                "-m", "aegis_migrate", "status", "-p", "old.toml", expect=3
            )
            assert old("-c", _OLD_CLIENT).split() == ["aegis", "opened"]
            project.back_to(3)
        finally:
            stop.set()
        writer.result()
    application.rows |= written
    application.write()
    project.see_old_readers_stop()
    project.to(5)
    application.check_finished()
    project.back_to(0)
    application.check_undone()
