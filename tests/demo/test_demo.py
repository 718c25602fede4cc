"""The demo, small: it migrates, notices harm, and leaves behind only what it is asked to."""

import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import tempfile

import pytest

from aegis_migrate.migration import runner
from aegis_migrate.migration.session import Session
from aegis_migrate.playbook import parse
from aegis_migrate.sandbox import account
from aegis_migrate.sandbox.demo.stage import Stage


@pytest.fixture
def temporary(project, monkeypatch):
    """The folder in which the demo puts its server."""
    folder = account.temporary_folder()
    project.env["TMPDIR"] = str(folder)
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    yield folder
    project.close()
    for script in folder.glob("*/stop.sh"):
        subprocess.run(["sh", script], capture_output=True)
    shutil.rmtree(folder)


def port_of(temporary):
    (settings,) = temporary.glob("*/settings.conf")
    return int(re.search(r"port = '(\d+)'", settings.read_text())[1])


def assert_gone(temporary, port):
    assert list(temporary.iterdir()) == []
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection(("127.0.0.1", port))


def test_it_migrates_and_the_commands_that_keep_prints_work(project, temporary):
    out = project.run("demo", "--rows", 200, "--keep").out
    steps = re.findall(r"(?m)^([a-z -]+?) +[\d.]+ s +[\d,]+ +0 ", out)
    assert steps == [
        *("add-columns", "dual-write", "backfill", "deploy", "verify"),
        *("flip", "rollback", "flip again", "drop"),
    ]
    assert re.search(r"A stored profile +308 bytes +293 bytes", out)
    assert re.search(r"search by e-mail +[\d,]+ ms\* +[\d.]+ ms", out)
    assert re.search(r"index aegis_\w+_lookup:\n.*'PLAYER(\d+)\S*@EXAMPLE.COM'\);\n\1\n", out)
    assert re.search(r"INSERT .*\nERROR: duplicate key", out)
    assert re.search(r"SELECT phone_aegis .*\n\\x01[0-9a-f]{46}", out)
    assert re.search(r"phone_plain .* id = (\d+);\n\+999 \d+ 0*\1\n", out)
    assert re.search(r"queries, 0 errors", out)
    assert re.search(r"rows read back, 0 wrong", out)

    port, (*play, stop) = port_of(temporary), re.findall(r"(?m)^  (\S.*)$", out)
    played = subprocess.run(["sh", "-ec", "\n".join(play)], capture_output=True, text=True)
    assert played.returncode == 0, played.stderr
    assert re.search(r"(?s)phase 5.*@example\.com.*phase 0.*phase 3", played.stdout)
    subprocess.run(stop, shell=True, check=True, capture_output=True)
    assert_gone(temporary, port)


def test_without_keep_it_goes_all_the_way_back(project, temporary):
    out = project.run("demo", "--rows", 200).out
    steps = re.findall(r"(?m)^([a-z -]+?) +[\d.]+ s +[1-9][\d,]* +0 ", out)
    assert steps[-4:] == ["drop", "rebuild", "deploy old", "undo the rest"]
    assert "queries, 0 errors" in out
    assert "rows read back, 0 wrong" in out


@pytest.mark.slow
def test_wrong_rows_and_wrong_answers_fail_it(project, temporary, monkeypatch):
    advance = runner.advance

    def advance_and_spoil_reads(session, to):
        advance(session, to)
        if to == 5:
            spoil = "email_aegis = aegis_encrypt('spoilt ' || id, 'email')"
            session.db.execute(f"UPDATE player SET {spoil}")

    monkeypatch.setattr(runner, "advance", advance_and_spoil_reads)
    result = project.run("demo", "--rows", 200, expect=1)
    assert re.search(r"The demo failed: [1-9]\d* wrong rows, and [1-9]\d* failed", result.err)
    assert "read during after gave a wrong answer" in result.err
    assert "search during after gave a wrong answer" in result.err
    assert list(temporary.iterdir()) == []


def test_the_check_counts_rows_that_are_lost_revived_or_changed(make_server, monkeypatch):
    monkeypatch.setattr("aegis_migrate.sandbox.demo.stage._LOAD_ROWS", 7)
    stage = Stage(make_server(), 0)
    stage.load(100)
    with Session(parse.load(stage.playbook), stage.dsn) as session:
        runner.advance(session, 1)
        assert stage.wrong_rows() == 0
        harms = (
            "DELETE FROM player WHERE id = 1",
            "INSERT INTO player (id) VALUES (101)",
            "UPDATE player SET pii = NULL WHERE id = 2",
            "UPDATE player SET phone = '0' WHERE id = 3",
        )
        for count, harm in enumerate(harms, start=1):
            session.db.execute(harm)
            assert stage.wrong_rows() == count


@pytest.mark.slow
@pytest.mark.parametrize(
    ("number", "rows", "moment"),
    [(signal.SIGINT, 200, "backfill:"), (signal.SIGTERM, 50_000, "Loading")],
)
def test_an_interrupt_cleans_up_even_with_keep(project, temporary, number, rows, moment):
    demo = project.start("demo", "--rows", rows, "--keep")
    assert any(line.startswith(moment) for line in demo.stderr)
    port = port_of(temporary)
    os.killpg(demo.pid, number)
    assert "server and files are removed" in demo.finish(expect=1).err
    assert_gone(temporary, port)


def test_without_the_sandbox_extra_it_says_so(project, temporary, monkeypatch):
    monkeypatch.setitem(sys.modules, "rattler", None)
    project.env["AEGIS_MIGRATE_CACHE"] = str(temporary / "cache")
    assert "needs the `sandbox` extra" in project.run("demo", expect=1).err
