"""The manual's examples that need no ORM, run as they are printed."""

import runpy

import psycopg

from aegis_migrate.migration import proof
from applications.helpers import apply_diff, copy_project, examples
from support.ledger import PASSPHRASE
from support.project import create_player


def test_plain_sql(project):
    folder, db = copy_project("plain", project.folder), project.db
    run = psycopg.RawCursor(db.conn).execute
    old_read, old_write = (folder / "queries.sql").read_text().splitlines()
    apply_diff(folder, "queries.sql")
    read, write = (folder / "queries.sql").read_text().splitlines()

    create_player(db, 3)
    for phase in (3, 4, 5):
        project.to(phase)
        if phase < 5:
            run(old_write, (2, f"old {phase}", PASSPHRASE))
            assert run(read, (2,)).fetchone() == (f"old {phase}",)
        assert run(read, (3,)).fetchone() == ("secret 3",)
        for value in (f"é {phase}", None):
            run(write, (1, value))
            assert run(read, (1,)).fetchone() == (value,)
            assert phase == 5 or run(old_read, (1, PASSPHRASE)).fetchone() == (value,)


def test_application_mode_and_the_client(hosted, monkeypatch):
    folder, db = copy_project("plain", hosted.folder), hosted.db
    apply_diff(folder, "players.py")
    monkeypatch.chdir(folder)
    monkeypatch.setattr(proof, "APPLICATION_GRACE_SECONDS", 0)  # nothing writes meanwhile
    for name, value in hosted.env.items():
        monkeypatch.setenv(name, value)
    create_player(db, 3)
    for phase in (0, 2, 4, 5):
        if phase:
            hosted.to(phase)
        players = runpy.run_path("players.py")
        with players["aegis"]:
            assert players["read"](db.conn, 3) == "secret 3"
            for value in (None, f"é {phase}"):
                players["write"](db.conn, 1, value)
                assert players["read"](db.conn, 1) == value
    (example,) = examples("python")
    exec(example, {"dsn": db.dsn, "root_key": db.server.root_key})
