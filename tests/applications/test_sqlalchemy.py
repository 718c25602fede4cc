"""A SQLAlchemy project crosses from PGPString, by the manual's recipe."""

import shutil
from datetime import UTC, date, datetime
from decimal import Decimal

import psycopg
import pytest
import sqlalchemy as sa
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from sqlalchemy import orm

from aegis_migrate.integrations import AegisMigrateError
from aegis_migrate.integrations.sqlalchemy import (
    AegisType,
    prepare_schema,
    skip_migrated,
    use_playbook,
)
from applications.helpers import apply_diff, copy_project, cross
from support.ledger import PASSPHRASE
from support.project import create_player


@pytest.mark.slow
def test_the_project_crosses_and_a_fresh_database_works(
    project, start_version, tmp_path, make_db, make_project
):
    project.write({"table": "player", "column": "email"})
    before, after = copy_project("sqlalchemy", project.folder), tmp_path / "new"
    old = start_version(before)
    old.alembic("upgrade", "head")
    apply_diff(before, "migrations/env.py")
    shutil.copytree(before, after, ignore=shutil.ignore_patterns("__pycache__"))
    apply_diff(after, "models.py")
    new = start_version(after)
    new.alembic("revision", "aegis", rev_id="0002")
    apply_diff(after, "migrations/versions/0002_aegis.py")
    checked = [old]

    def deploy():
        new.alembic("upgrade", "head")
        checked[0] = new
        return new

    def nothing_is_proposed():
        assert checked[0].proposals() == []

    old.put("first", "in use")
    with pytest.raises(AssertionError, match="Run `aegis-migrate run`"):
        new.alembic("upgrade", "head")
    cross(project, old, deploy, nothing_is_proposed)

    tested = start_version(after, make_project(make_db()).env)
    tested.alembic("upgrade", "head")
    tested.everyday("fresh")
    tested.advanced("fresh")
    assert tested.proposals() == []

    # Without the recipe, autogenerate does want to drop things.
    project.back_to(4)
    shutil.copy(
        copy_project("sqlalchemy", tmp_path / "bare") / "migrations/env.py", after / "migrations"
    )
    assert any("remove_column" in each for each in new.proposals())


NEW_COLUMNS = """
import sqlalchemy as sa
from sqlalchemy.dialects.postgresql import JSONB
from aegis_migrate.integrations.sqlalchemy import AegisType

class Code(sa.TypeDecorator):
    impl, cache_ok = sa.String, True

Team.motto = mapped_column("motto_aegis", AegisType("new", sa.String(9)))
sa.Table(
    "card",
    Base.metadata,
    sa.Column("doc_aegis", AegisType("new", JSONB)),
    sa.Column("suit_aegis", AegisType("new", sa.Enum("red", "black", name="suit"))),
    sa.Column("sealed", AegisType("new", Code, reader="opened")),
)
"""


@pytest.mark.slow
def test_a_revision_for_new_columns_runs(project, start_version):
    folder = copy_project("sqlalchemy", project.folder)
    with (folder / "models.py").open("a") as models:
        models.write(NEW_COLUMNS)
    version = start_version(folder)
    version.alembic("upgrade", "head")
    version.alembic("revision", "new", autogenerate=True)
    version.alembic("upgrade", "head")
    assert version.proposals() == []
    added = """SELECT array_agg(attname::text ORDER BY attname) FROM pg_attribute
        WHERE attrelid IN ('team'::regclass, 'card'::regclass) AND atttypid = 'bytea'::regtype"""
    assert project.db.one(added) == ["doc_aegis", "motto_aegis", "sealed", "suit_aegis"]


@pytest.fixture
def connection(db):
    engine = sa.create_engine("postgresql+psycopg://", creator=lambda: psycopg.connect(db.dsn))
    with engine.begin() as connection:
        yield connection
    engine.dispose()


class Short(sa.TypeDecorator):
    impl = sa.String(3)
    cache_ok = True


def test_plain_types_and_odd_names_after_create_all(project, connection):
    key = "it's 100%: a key"
    kinds = {
        "short": (sa.String(3), "longer than three", "longer than three"),
        "wrapped": (Short, "longer than three", "longer than three"),
        "number": (sa.Integer, -7, "-7"),
        "amount": (sa.Numeric(8, 2), Decimal("12.5"), "12.50"),
        "ratio": (sa.Double, 0.1, "0.1"),
        "day": (sa.Date, date(1999, 12, 31), "1999-12-31"),
        "moment": (sa.DateTime(True), datetime(2024, 7, 1, tzinfo=UTC), "2024-07-01 00:00:00+00"),
    }
    table = sa.Table(
        "Card Holder",
        sa.MetaData(schema="billing"),
        sa.Column("id", sa.Integer, primary_key=True),
        sa.Column("Sealed", AegisType(key, reader="Opened"), default="by default"),
        *(sa.Column(f"{n}_aegis", AegisType(key, it[0]), key=n) for n, it in kinds.items()),
    )
    listed = {"table": 'billing."Card Holder"', "key": key}
    odd = {"column": "odd", "new_column": "Sealed", "reader": "Opened"}
    project.write(listed | odd, *(listed | {"column": name} for name in kinds))
    connection.exec_driver_sql(
        "CREATE SCHEMA billing; SET search_path = public, billing; SET TimeZone = UTC"
    )
    table.create(connection)
    for _ in range(2):
        prepare_schema(connection, project.playbook)

    values = {name: value for name, (_, value, _) in kinds.items()}
    returning = table.insert().returning(table)
    full, empty = sorted(connection.execute(returning, [values, dict.fromkeys(values)]))
    assert full == (1, "by default", *values.values())
    assert list(map(type, full[2:])) == list(map(type, values.values()))
    assert set(empty[2:]) == {None}
    assert (
        connection.execute(sa.select(table.select().filter_by(**values).subquery())).one() == full
    )
    assert connection.scalar(sa.select(sa.func.sum(1 - table.c.number))) == 8
    assert connection.execute(sa.select(table.c.day).limit(1)).one().day == values["day"]
    texts = ", ".join(f"t.{name}_plain" for name in kinds)
    stored = connection.exec_driver_sql(f'SELECT {texts} FROM "Card Holder" t WHERE id = 1').one()
    assert list(stored) == [text for _, _, text in kinds.values()]


def test_a_column_in_upper_case_is_folded_as_a_migration_folds_it(project, connection):
    project.write({"column": "PII"})
    connection.exec_driver_sql("CREATE TABLE player (pii bytea)")
    for _ in range(2):
        prepare_schema(connection, project.playbook)
    insert = "INSERT INTO player (pii_aegis) VALUES (aegis_encrypt('x', 'pii'))"
    assert connection.exec_driver_sql(f"{insert} RETURNING player.pii_plain").scalar() == "x"


@pytest.mark.slow
@pytest.mark.parametrize(
    "column", [{"column": "PII"}, {"column": "PII", "new_column": "sealed", "reader": "opened"}]
)
def test_autogenerate_folds_a_column_as_a_migration_does(project, connection, column):
    project.db.conn.execute("CREATE TABLE player (pii bytea, note text)")
    project.write(column)
    metadata = sa.MetaData()
    new = sa.Column(column.get("new_column", "pii_aegis"), AegisType("pii", reader="opened"))
    sa.Table("player", metadata, new)
    options = {"include_object": skip_migrated(project.playbook)}

    for command in (("run", "--to", 4), ("drop", "--rehearse"), ("drop",)):
        project.run(*command, "--yes")
        with connection.engine.begin() as fresh:
            found = compare_metadata(MigrationContext.configure(fresh, opts=options), metadata)
        assert [(each[0], each[-1].name) for each in found] == [("remove_column", "note")]


@pytest.mark.parametrize("mode", ["trigger", "application"])
def test_a_raw_query_gives_plaintext_or_an_error(project, connection, mode):
    class Base(orm.DeclarativeBase):
        pass

    class Player(Base):
        __tablename__ = "player"
        id = orm.mapped_column(sa.Integer, primary_key=True)
        pii = sa.Column("pii_aegis", AegisType("pii"), key="pii")

    project.db.conn.execute(
        "CREATE TABLE player AS"
        f" SELECT 1 AS id, armor(pgp_sym_encrypt('secret', '{PASSPHRASE}')) AS pii"
    )
    root = {"file": str(project.folder / "root.key")}
    project.write({"legacy.storage": "armor"}, root=root, dual_write=mode)
    use_playbook(connection.engine, project.playbook, dsn=project.db.dsn)

    def ways(sql, by_new_name=True):
        text = sa.text(sql)
        typed = text.columns(Player.id, Player.pii)
        yield sa.select(Player.pii).from_statement(text)
        yield sa.select(Player).from_statement(text)
        yield sa.select(Player).from_statement(typed)
        yield typed
        if by_new_name:
            yield text.columns(pii_aegis=AegisType("pii"))
            yield sa.select(typed.subquery())

    def plaintext(query):
        with orm.Session(connection.engine) as session:
            found = session.execute(query).one()[-1]
            return getattr(found, "pii", found)

    for phase in (2, 3):
        project.to(phase)
        for query in (
            *ways("SELECT * FROM player"),
            *ways("SELECT id, pii_aegis FROM player"),
            *ways("SELECT id, pii FROM player", by_new_name=False),
        ):
            with pytest.raises(AegisMigrateError, match="stored form"):
                plaintext(query)
        left_out = sa.select(Player).from_statement(sa.text("SELECT id FROM player"))
        assert plaintext(left_out) == "secret"
    if mode == "trigger":
        project.db.conn.execute("CREATE VIEW shown AS SELECT id, p.pii_plain AS pii FROM player p")
        for query in (
            *ways("SELECT id, p.pii_plain AS pii_aegis FROM player p"),
            *ways("SELECT * FROM shown", by_new_name=False),
        ):
            assert plaintext(query) == "secret"


def test_prepare_schema_waits_for_the_column_to_open(project, connection):
    def prepare():
        with connection.engine.begin() as fresh:
            prepare_schema(fresh, project.playbook)

    create_player(project.db, 3)
    project.to(2)
    with pytest.raises(AegisMigrateError, match="Run `aegis-migrate run`"):
        prepare()
    project.run("run", "--yes")
    prepare()
    project.back_to(2)
    with pytest.raises(AegisMigrateError, match="closed"):
        prepare()
    # An earlier release opened the column in phase 2, and stored no such fact.
    project.db.conn.execute("UPDATE aegis_migrate.migrations SET notes = notes - 'closed'")
    prepare()


@pytest.mark.parametrize("mode", ["trigger", "application"])
def test_a_constraint_that_would_see_only_ciphertext_is_refused(project, connection, mode):
    def table(constraint):
        columns = (sa.Column("team", sa.Integer), sa.Column("pii_aegis", AegisType("pii")))
        made = sa.Table("player", sa.MetaData(), *columns)
        made.append_constraint(constraint(made.c))
        return made

    def insert(constraint):
        with connection.engine.begin() as fresh:
            made = table(constraint)
            return fresh.scalar(made.insert().values(pii_aegis="x").returning(made.c.pii_aegis))

    root = {"file": str(project.folder / "root.key")}
    project.write({"lookup": "exact", "unique": ["team"]}, root=root, dual_write=mode)
    use_playbook(connection.engine, project.playbook, dsn=project.db.dsn)
    with connection.engine.begin() as fresh:
        with pytest.raises(AegisMigrateError, match="CheckConstraint"):
            table(lambda c: sa.CheckConstraint(c.pii_aegis != "")).create(fresh)
        with pytest.raises(AegisMigrateError, match="partial index"):
            table(lambda c: sa.Index("i", c.team, postgresql_where=c.pii_aegis > "")).create(fresh)
        table(lambda c: sa.CheckConstraint(c.pii_aegis.is_not(None))).create(fresh)
        prepare_schema(fresh, project.playbook)
    assert insert(lambda c: sa.UniqueConstraint(c.team, c.pii_aegis)) == "x"
    with pytest.raises(AegisMigrateError, match='"exact" and unique = true'):
        insert(lambda c: sa.UniqueConstraint(c.pii_aegis))
    with pytest.raises(AegisMigrateError, match=r'"caseless" and unique = \["team"\]'):
        insert(lambda c: sa.Index("folded", c.team, sa.func.lower(c.pii_aegis), unique=True))


def test_the_type_refuses_the_legacy_column():
    with pytest.raises(AegisMigrateError, match=r'mapped_column\("pii_aegis"'):
        sa.Table("player", sa.MetaData(), sa.Column("pii", AegisType("pii")))


@pytest.mark.parametrize(
    ("column", "cutover", "message"),
    [
        ({}, {}, "no table public.player"),
        ({"reader": False}, {}, "no reader"),
        ({"reader": False}, {"dual_write": "application"}, "no table public.player"),
    ],
)
def test_prepare_schema_says_why_it_cannot(project, connection, column, cutover, message):
    project.write(column, **cutover)
    with pytest.raises(AegisMigrateError, match=message):
        prepare_schema(connection, project.playbook)
