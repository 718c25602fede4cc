"""The ORM types take over a text column that was not encrypted."""

import re
import shutil

import psycopg
import pytest
import sqlalchemy as sa

from aegis_migrate.integrations.sqlalchemy import AegisType, prepare_schema
from applications.helpers import apply_diff, copy_project, cross
from applications.test_django import manage

PLAIN = {"column": "email", "legacy.form": "plain", "legacy.secret": None}


@pytest.mark.soak
def test_django(project, start_version, tmp_path, make_db, make_project):
    project.write(PLAIN | {"table": "shop_player"})
    before, after = (copy_project("django", tmp_path / name) for name in ("old", "new"))
    apply_diff(after, "shop/models.py")
    encrypted = re.compile(r"(?<!import )(pgcrypto\.fields\.)?EmailPGPSymmetricKeyField")
    for path in (before / "shop/models.py", *tmp_path.glob("*/shop/migrations/0001_initial.py")):
        path.write_text(encrypted.sub("models.EmailField", path.read_text()))
    for name in ("aegis-migrate.toml", "root.key"):
        shutil.copy(project.folder / name, after)
    manage(after, project.env, "makemigrations", "shop", "-n", "aegis")
    apply_diff(after, "shop/migrations/0002_aegis.py")
    manage(before, project.env, "migrate", "shop")

    def deploy():
        manage(after, project.env, "migrate", "shop")
        return start_version(after)

    cross(project, start_version(before), deploy)
    fresh = make_project(make_db()).env
    manage(after, fresh, "migrate", "shop")
    start_version(after, fresh).everyday("fresh")


@pytest.mark.slow
@pytest.mark.parametrize("is_in_use", [True, False])
def test_sqlalchemy(project, is_in_use):
    db = project.db
    db.conn.execute("CREATE TABLE player (id int PRIMARY KEY, email varchar(40))")
    db.conn.execute("CREATE INDEX email_like ON player (email varchar_pattern_ops)")
    project.write(PLAIN | {"lookup": "exact"})
    if is_in_use:
        db.conn.execute("INSERT INTO player VALUES (0, 'old@example.com')")
        db.conn.execute("DROP INDEX email_like")
        project.to(3)
    email = sa.Column("email_aegis", AegisType("pii", sa.String(40)))
    player = sa.Table("player", sa.MetaData(), sa.Column("id", sa.Integer), email)
    engine = sa.create_engine(
        "postgresql+psycopg://", creator=lambda: psycopg.connect(db.dsn), poolclass=sa.NullPool
    )
    with engine.begin() as connection:
        prepare_schema(connection, project.playbook)
    for phase in (3, 4, 5):
        if is_in_use:
            project.to(phase)
        with engine.begin() as connection:
            address = f"é{phase}@example.com"
            connection.execute(player.insert().values(id=phase, email_aegis=address))
            found = connection.execute(sa.select(player).where(email == address)).all()
            assert found == [(phase, address)]
    if is_in_use:
        project.back_to(0)
        assert db.one("SELECT array_agg(left(email, 2) ORDER BY id) FROM player") == [
            *("ol", "é3", "é4", "é5")
        ]
