"""Runs a history of SQL files with the tools that projects use."""

import subprocess
from pathlib import Path

from psycopg.conninfo import conninfo_to_dict

from aegis_migrate.database.quoting import literal
from support import need
from support.java import QUICK_START, class_path

FLYWAY = Path(__file__).with_name("flyway")


def flyway(cache, parent, history, db):
    folder, login = _write(parent / "flyway", "V{}__step.sql", history), conninfo_to_dict(db.dsn)
    java = [need("java"), *QUICK_START, "-cp", class_path(FLYWAY / "pom.xml", cache)]
    url = "jdbc:postgresql://{host}:{port}/{dbname}".format(**login)
    _run(*java, FLYWAY / "Migrate.java", url, login["user"], login["password"], folder)


def golang_migrate(parent, history, db):
    folder = _write(parent / "golang-migrate", "{}_step.up.sql", history)
    # Its driver refuses the cheap password hashes of the tests' servers.
    user = db.create_role()
    with db.conn.transaction():
        db.conn.execute(
            f"""SELECT set_config(name, '4096', true) FROM pg_settings
                WHERE name = 'scram_iterations';
            ALTER ROLE {user} SUPERUSER PASSWORD {literal(db.server.password)};
            ALTER ROLE {user} SET role = {db.conn.info.user}"""
        )
    login = conninfo_to_dict(db.dsn_as(user))
    url = "postgres://{user}:{password}@{host}:{port}/{dbname}?sslmode=disable"
    _run(need("migrate"), "-path", folder, "-database", url.format(**login), "up")


def _write(folder, name, history):
    folder.mkdir()
    for number, sql in enumerate(history, 1):
        (folder / name.format(number)).write_text(sql, encoding="utf-8")
    return folder


def _run(*command):
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[:3000]
