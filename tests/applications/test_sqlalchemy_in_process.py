"""AegisType in application mode: each kind of statement, under each state of the flags."""

import asyncio
import enum
import json
from datetime import UTC, date, datetime
from decimal import Decimal
from uuid import UUID

import psycopg
import pytest
import sqlalchemy as sa
from psycopg.conninfo import make_conninfo
from sqlalchemy import orm
from sqlalchemy.dialects.postgresql import insert
from sqlalchemy.ext.asyncio import AsyncSession, create_async_engine

from aegis_migrate.integrations import AegisMigrateError, _watch
from aegis_migrate.integrations.sqlalchemy import AegisType, prepare_schema, use_playbook
from aegis_migrate.migration import proof
from applications.helpers import as_owner
from applications.sqlalchemy_uses import (
    SEEDS,
    Player,
    engine_of,
    exercise,
    exercise_async,
    other,
    run,
    seed,
    table,
    url_of,
    watch_for_secrets,
    write_playbook,
)
from support.ledger import PASSPHRASE
from support.project import Project
from support.servers import Database


@pytest.fixture(autouse=True)
def quick_flags(monkeypatch):
    monkeypatch.setattr(_watch, "REFRESH", 0.1)
    monkeypatch.setattr(_watch, "FRESH", 0.2)
    monkeypatch.setattr(proof, "APPLICATION_GRACE_SECONDS", 0.4)


def test_one_engine_follows_the_flags_there_and_back(hosted):
    with engine_of(seed(hosted)) as engine:
        leaks = watch_for_secrets(engine)
        with engine.connect() as connection, pytest.raises(AegisMigrateError, match="add-columns"):
            connection.execute(sa.select(table))
        for command in (
            ("run", "--to", 1),
            ("run", "--to", 2),
            ("run", "--to", 4),
            ("drop",),
            ("rollback", "--to", 3),
        ):
            run(hosted, *command)
            with orm.Session(engine) as session:
                exercise(session)
        assert not leaks


@pytest.fixture(scope="module")
def dual_writing(stock_server, tmp_path_factory):
    """No row is back-filled, and no test commits."""
    db = Database(stock_server)
    project = Project(tmp_path_factory.mktemp("project"), as_owner(db))
    seed(project).to(2)
    with engine_of(project) as engine:
        yield project, engine
    db.drop()


@pytest.mark.parametrize("driver", ["psycopg", "asyncpg"])
def test_async_sessions(dual_writing, driver):
    exercise_async(dual_writing[0], driver)


def test_a_value_costs_no_query_and_its_sql_is_cached(dual_writing):
    sent = []
    with orm.Session(dual_writing[1]) as session:
        session.get(Player, 4)
        connection = session.connection()
        sa.event.listen(connection, "after_cursor_execute", lambda *given: sent.append(given[4]))
        for id in (1, 2, 3):
            assert session.get(Player, id).pii == SEEDS[id]
        session.add_all(Player(id=id, pii="secret") for id in range(20, 70))
        session.flush()
    assert len(sent) == 4
    assert sent[1].compiled is sent[2].compiled


def test_what_needs_plaintext_on_the_server_is_refused(dual_writing):
    select, update, pii = sa.select(Player.id), sa.update(Player), Player.pii
    inner, named = sa.select(pii).subquery(), pii.label("named")
    raw, upsert = sa.text("SELECT * FROM player"), insert(Player).values(id=1)
    cases = {
        "can't be used": [
            select.order_by(pii),
            select.order_by(pii.desc()),
            select.group_by(pii),
            select.order_by(sa.text("PII desc")),
            select.where(sa.text('player."pii_aegis" = :it').bindparams(it="secret")),
            sa.select(Player).order_by(sa.text("2, 3 desc")),
            sa.select(Player.id, pii).order_by(sa.text("2 desc")),
            sa.delete(Player).where(sa.text("pii > ''")),
            sa.select(named).order_by(named),
            sa.select(named).order_by("named"),
            select.where(pii.like("secret%")),
            select.where(pii > "secret"),
            select.where(pii == other.pii),
            select.where(sa.func.lower(pii) == "secret"),
            select.where(Player.note.in_(sa.select(pii))),
            sa.select(sa.func.max(pii)),
            sa.select(sa.func.count(pii.distinct())),
            sa.select(sa.func.length(sa.select(pii).limit(1).scalar_subquery())),
            sa.select(sa.type_coerce(sa.select(pii).limit(1).scalar_subquery(), sa.Text)),
            sa.select(sa.func.array(sa.select(pii).scalar_subquery())),
            sa.intersect(sa.select(Player.id, pii), sa.select(Player.id, other.pii)),
            sa.select(pii).distinct(),
            sa.select(inner).order_by(inner.c[0]),
            sa.select(inner).where(inner.c[0] == "secret"),
            sa.union(sa.select(pii), sa.select(other.pii)),
            sa.union_all(sa.select(sa.null()), sa.select(pii)),
            sa.union_all(sa.select(pii), sa.select(other.note)),
            update.values(note=pii),
            update.values(pii=pii + "secret"),
            update.values(pii="secret").returning(pii == "secret"),
            upsert.on_conflict_do_update(
                index_elements=["id"],
                set_={"note": ""},
                where=upsert.excluded.pii_aegis == "secret",
            ),
            table.insert().from_select(["note"], sa.select(pii)),
            table.insert().from_select(["pii_aegis"], sa.select(Player.note)),
        ],
        "can't compute": [update.values(pii=Player.note), update.values(pii=sa.func.now())],
        "needs `unique`": [upsert.on_conflict_do_nothing(index_elements=[pii])],
        "legacy column": [
            insert(Player).on_conflict_do_update(index_elements=["id"], set_={"pii": "secret"})
        ],
        "stored form": [
            sa.select(Player).from_statement(raw),
            raw.columns(Player.id, Player.note, pii),
            sa.select(raw.columns(pii_aegis=AegisType("pii")).subquery()),
        ],
        "is not a new column": [
            sa.select(sa.table("team", sa.column("x_aegis", AegisType("x")))),
            sa.select(pii).execution_options(schema_translate_map={None: "other"}),
        ],
        "gives it 'pii'": [sa.select(sa.table("player", sa.column("pii_aegis", AegisType("x"))))],
        "must have no NUL": [update.values(pii="secret\0")],
    }
    for message, statements in cases.items():
        for statement in statements:
            with orm.Session(dual_writing[1]) as session:
                with pytest.raises(AegisMigrateError, match=message) as raised:
                    session.execute(statement).all()
                assert "secret" not in str(raised.value)


def test_an_engine_with_no_url_needs_a_dsn(dual_writing):
    project, _ = dual_writing
    engine = sa.create_engine("postgresql+psycopg://", creator=project.db.connect)
    with pytest.raises(AegisMigrateError, match="dsn="):
        use_playbook(engine, project.playbook)
    use_playbook(engine, project.playbook, dsn=project.db.dsn)
    with orm.Session(engine) as session:
        assert session.get(Player, 1).pii == "secret 1"
    engine.dispose()


def test_a_token_may_stand_for_the_password(dual_writing):
    project, url = dual_writing[0], url_of(dual_writing[0].db)
    engine = sa.create_engine(url.set(password="expired"), connect_args={"password": url.password})
    use_playbook(engine, project.playbook, password=lambda: url.password)
    with orm.Session(engine) as session:
        assert session.get(Player, 1).pii == "secret 1"
    engine.dispose()


def test_an_engine_without_the_playbook_sends_no_plaintext(dual_writing):
    engine = sa.create_engine(url_of(dual_writing[0].db))
    leaks = watch_for_secrets(engine)
    with engine.connect() as connection:
        for statement in (sa.select(Player), sa.update(Player).values(pii="secret")):
            with pytest.raises(AegisMigrateError, match="call use_playbook"):
                connection.execute(statement)
    engine.dispose()
    assert not leaks


def test_an_upsert_finds_the_row_by_a_unique_lookup(hosted):
    hosted.db.conn.execute("CREATE TABLE player (id serial PRIMARY KEY, note text, pii bytea)")
    write_playbook(hosted, {"lookup": "caseless", "unique": True}).to(4)
    upsert = insert(Player).on_conflict_do_update(index_elements=[Player.pii], set_={"note": "2nd"})
    with engine_of(hosted) as engine, orm.Session(engine) as session:
        for text in ("ann", "ANN", "bob"):
            session.execute(upsert.values(pii=text))
        found = session.execute(sa.select(Player.pii, Player.note).order_by(Player.id))
        assert found.all() == [("ann", "2nd"), ("bob", None)]
    # The old version's row would have no tag, and so escape the index.
    with pytest.raises(psycopg.errors.ObjectNotInPrerequisiteState):
        old = "INSERT INTO player (pii) VALUES (pgp_sym_encrypt('bob', %s))"
        hosted.db.conn.execute(old, (PASSPHRASE,))


def test_an_event_loop_runs_while_the_flags_are_read(dual_writing, monkeypatch):
    project, read, turns = dual_writing[0], _watch.Watch._read, []

    async def main():
        loop, engine = asyncio.get_running_loop(), create_async_engine(url_of(project.db))

        def read_after_a_turn(watch, reading):
            turns.append(asyncio.run_coroutine_threadsafe(asyncio.sleep(0), loop).result(5))
            return read(watch, reading)

        unread = make_conninfo(project.db.dsn, application_name="new")
        use_playbook(engine, project.playbook, dsn=unread)
        monkeypatch.setattr(_watch.Watch, "_read", read_after_a_turn)
        async with AsyncSession(engine) as session:
            assert (await session.get(Player, 1)).pii == "secret 1"
        await engine.dispose()

    asyncio.run(main())
    assert turns


class Colour(enum.Enum):
    RED = 1


class Words(sa.TypeDecorator):
    impl = sa.Text
    cache_ok = True

    def process_bind_param(self, value, dialect):
        return value and " ".join(value)

    def process_result_value(self, value, dialect):
        return value and value.split()


def test_plain_types_and_odd_names_on_a_fresh_database(hosted, dual_writing):
    kinds = {
        "number": (sa.Integer, -7),
        "amount": (sa.Numeric(8, 2), Decimal("12.50")),
        "ratio": (sa.Double, 0.1),
        "day": (sa.Date, date(1999, 12, 31)),
        "moment": (sa.DateTime(True), datetime(2024, 7, 1, tzinfo=UTC)),
        "flag": (sa.Boolean, False),
        "token": (sa.Uuid, UUID(int=7)),
        "colour": (sa.Enum(Colour), Colour.RED),
        "document": (sa.JSON, {"a": [1]}),
        "image": (sa.LargeBinary, b"\0\xff"),
        "words": (Words, ["a", "b"]),
    }
    cards = sa.Table(
        "Card 100%",
        sa.MetaData(schema="billing"),
        sa.Column("id", sa.Integer, primary_key=True),
        sa.Column("Se: aled", AegisType("pii", reader="unused"), default="by default"),
        *(sa.Column(f"{n}_aegis", AegisType("pii", it[0]), key=n) for n, it in kinds.items()),
    )
    listed = {"table": 'billing."Card 100%"', "lookup": "exact"}
    odd = {"column": "odd", "new_column": "Se: aled"}
    audit = listed | {"table": "billing.audit"}  # the models don't make it
    write_playbook(hosted, listed | odd, audit, *(listed | {"column": name} for name in kinds))
    values = {name: value for name, (_, value) in kinds.items()}
    with engine_of(hosted) as engine:
        with engine.begin() as connection:
            connection.exec_driver_sql("CREATE SCHEMA billing")
            with pytest.raises(AegisMigrateError, match="There is no table"):
                prepare_schema(connection, hosted.playbook)
            cards.create(connection)
            prepare_schema(connection, hosted.playbook)
        with engine.begin() as connection, orm.Session(dual_writing[1]) as elsewhere:
            rows = [values | {"amount": Decimal("12.495")}, dict.fromkeys(values)]
            full, empty = connection.execute(cards.insert().returning(cards), rows)
            assert elsewhere.get(Player, 1).pii == "secret 1"  # another engine has other flags
            assert full == (1, "by default", *values.values())
            assert list(map(type, full[2:])) == list(map(type, values.values()))
            assert set(empty[2:]) == {None}

            search = cards.select().filter_by(number=-7, colour=Colour.RED)
            assert connection.execute(search).one() == full
            with pytest.raises(AegisMigrateError, match="spelt in several ways"):
                connection.execute(cards.select().filter_by(ratio=0.1))
            with pytest.raises(AegisMigrateError, match="not a valid int") as raised:
                connection.execute(cards.insert(), {"number": "secret"})
            assert "secret" not in str(raised.value)

            @sa.event.listens_for(connection, "before_cursor_execute", retval=True)
            def explain(_connection, _cursor, sql, parameters, *_):
                plan = connection.connection.cursor().execute(f"EXPLAIN {sql}", parameters)
                assert "_lookup" in str(plan.fetchall())
                return sql, parameters

            connection.connection.cursor().execute("SET LOCAL enable_seqscan = off")
            assert connection.execute(cards.select().filter_by(number=-7)).one() == full


@pytest.mark.slow
def test_tenants_secrets_and_a_plain_column(hosted):
    hosted.db.conn.execute(
        """CREATE TABLE player (id serial PRIMARY KEY, tenant int, pii text, born date);
        INSERT INTO player (tenant, pii, born)
        VALUES (1, armor(pgp_sym_encrypt('a', 'one')), '2000-01-01')"""
    )
    hosted.env["PII_PASSPHRASE"] = json.dumps({"1": "one", "2": "two"})
    plain = {"column": "born", "legacy.form": "plain", "legacy.secret": None}
    write_playbook(hosted, {"legacy.secret_by": "tenant", "legacy.storage": "armor"}, plain).to(2)
    player = sa.Table(
        "player",
        sa.MetaData(),
        sa.Column("id", sa.Integer, primary_key=True),
        sa.Column("tenant", sa.Integer),
        sa.Column("pii_aegis", AegisType("pii"), key="pii"),
        sa.Column("born_aegis", AegisType("pii", sa.Date), key="born"),
    )
    rows = [{"tenant": n, "pii": f"of {n}", "born": date(2000, n, 2)} for n in (1, 2)]
    upsert = insert(player).values(id=3, tenant=2, pii="again")
    both = {"tenant": upsert.excluded.tenant, "pii": upsert.excluded.pii}
    with engine_of(hosted) as engine, engine.begin() as connection:
        connection.execute(player.insert().returning(player.c.id), rows)
        connection.execute(upsert.on_conflict_do_update(index_elements=["id"], set_=both))
        with pytest.raises(AegisMigrateError, match="must assign both"):
            connection.execute(player.update().values(pii="whose?"))
        found = connection.execute(sa.select(player.c.pii, player.c.born).order_by("id")).all()
    assert found == [
        ("a", date(2000, 1, 1)),
        ("of 1", date(2000, 1, 2)),
        ("again", rows[1]["born"]),
    ]
    legacy = "SELECT pgp_sym_decrypt(dearmor(pii), 'two') FROM player WHERE id = 3"
    assert hosted.db.one(legacy) == "again"
    hosted.to(4)  # it verifies that the two columns agree
