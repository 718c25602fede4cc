"""A model, and the reads and writes that must work on it in each phase of application mode."""

import asyncio
import time
from contextlib import contextmanager

import sqlalchemy as sa
from psycopg.conninfo import conninfo_to_dict
from sqlalchemy import orm
from sqlalchemy.dialects.postgresql import insert
from sqlalchemy.ext.asyncio import AsyncSession, create_async_engine

from aegis_migrate.integrations import _watch
from aegis_migrate.integrations.sqlalchemy import AegisType, use_playbook
from support.ledger import PASSPHRASE


class Base(orm.DeclarativeBase):
    pass


class Player(Base):
    __tablename__ = "player"
    id = orm.mapped_column(sa.Integer, primary_key=True)
    note = orm.mapped_column(sa.Text)
    pii = orm.mapped_column("pii_aegis", AegisType("pii"))


table, other = Player.__table__, orm.aliased(Player)
SEEDS = {1: "secret 1", 2: "secret 2", 3: "SECRET 2", 4: None}


def url_of(db, driver="psycopg"):
    given = conninfo_to_dict(db.dsn)
    where = (given["user"], given["password"], given["host"], given["port"], given["dbname"])
    return sa.URL.create(f"postgresql+{driver}", *where)


@contextmanager
def engine_of(project):
    engine = sa.create_engine(url_of(project.db))
    use_playbook(engine, project.playbook)
    try:
        yield engine
    finally:
        engine.dispose()


def write_playbook(project, *columns):
    root = {"file": str(project.folder / "root.key")}
    return project.write(*columns, root=root, dual_write="application")


def seed(project):
    db = project.db
    db.conn.execute("CREATE TABLE player (id serial PRIMARY KEY, note text, pii bytea)")
    for text in SEEDS.values():
        query = "INSERT INTO player (pii) VALUES (pgp_sym_encrypt(%s, %s))"
        db.conn.execute(query, (text, PASSPHRASE))
    return write_playbook(project, {"lookup": "caseless"})


def run(project, *command):
    project.run(*command, "--yes")
    time.sleep(_watch.FRESH)


def stored(session):
    """What each column that the flags write holds. A row may still lack its new value."""
    found = dict(session.execute(sa.select(Player.id, Player.pii)).all())
    columns = sa.text("SELECT attname FROM pg_attribute WHERE attrelid = 'player'::regclass")
    if "pii" in session.scalars(columns).all():
        legacy = sa.text("SELECT id, pgp_sym_decrypt(pii, :test_only) FROM player")
        assert dict(session.execute(legacy, {"test_only": PASSPHRASE}).all()) == found
    return found


def reads(session):
    def found(query, **parameters):
        return sorted(session.scalars(query, parameters), key=str)

    def ids(condition, **parameters):
        return found(sa.select(Player.id).where(condition), **parameters)

    assert {each.id: each.pii for each in session.scalars(sa.select(Player))} == SEEDS
    first, column = sa.select(Player.pii).filter_by(id=1), table.c.pii_aegis
    inner = first.subquery()
    for query in (
        first,
        sa.select(other.pii).join(Player, Player.id == other.id).where(Player.pii == "secret 1"),
        sa.select(column.label("named")).where(table.c.id == 1),
        sa.select(inner).where(inner.c[0].is_not(None)),
        sa.select(first.cte()),
        sa.select(first.scalar_subquery()),
        sa.select(Player.pii, Player.id).filter_by(id=1).distinct(),
        sa.union_all(first, sa.select(other.pii).where(sa.false())),
        sa.lambda_stmt(lambda: sa.select(Player.pii).where(Player.id == 1)),
        sa.select(Player.pii).where(Player.id == 1, first.exists()).with_for_update(),
    ):
        assert found(query) == ["secret 1"]
    assert session.query(Player).filter_by(id=1).union(session.query(Player)).count() == 4
    assert session.scalar(sa.select(sa.func.count(Player.pii))) == 3

    wanted = sa.bindparam("wanted")
    assert ids(Player.pii == "secret 2") == [2]
    assert ids(Player.pii == "SECRET 2") == [3]
    assert ids(Player.pii.lookup("Secret 2")) == [2, 3]
    assert ids(~Player.pii.lookup("Secret 2")) == [1]
    assert ids(Player.pii.lookup(wanted), wanted="Secret 1") == [1]
    assert ids(Player.pii != "secret 2") == [1, 3]
    assert ids(~((Player.pii == "secret 2") | (Player.id == 1))) == [3]
    assert ids(Player.pii == wanted, wanted="secret 1") == [1]
    assert ids(Player.pii != wanted, wanted=None) == []
    assert ids((Player.pii == wanted) | (sa.cast(Player.id, sa.Text) == wanted), wanted="4") == [4]
    assert ids(Player.pii.in_(["secret 1", "SECRET 2", "nobody"])) == [1, 3]
    assert ids(Player.pii.in_([])) == []
    assert ids(Player.pii.not_in(["secret 1"]) & Player.id.in_([1, 2, 4])) == [2]
    assert ids(Player.pii.not_in([])) == [1, 2, 3, 4]
    assert ids(Player.pii.is_(None)) == [4]
    fragment = sa.text("id = :pii AND 'pii' > ''")
    assert found(
        sa.select(Player.pii, Player.id).where(fragment).order_by(sa.text("2")), pii=1
    ) == ["secret 1"]
    assert found(sa.select(Player.id).filter_by(pii=None)) == [4]


def writes(session):
    """Each begins with the seeds as they are, and so with no new value before the back-fill."""

    @contextmanager
    def gives(changes):
        savepoint = session.begin_nested()
        yield
        session.flush()
        assert stored(session) == SEEDS | changes
        savepoint.rollback()
        session.expunge_all()

    added = {10: "secret é", 11: None, 12: ""}
    rows = [{"id": id, "pii": text} for id, text in added.items()]
    core_rows = [{"id": id, "pii_aegis": text} for id, text in added.items()]
    with gives({1: None, 2: "secret b", 4: "secret d"}):
        session.get(Player, 1).pii = None
        session.get(Player, 2).pii = "secret b"
        session.get(Player, 3).note = "another column"
        session.merge(Player(id=4, pii="secret d"))
    session.execute(sa.text("SELECT setval('player_id_seq', 9)"))
    with gives(added):
        session.add_all(Player(pii=text, note="last") for text in added.values())
    with gives(added):
        session.execute(insert(Player), rows)
    with gives(added):
        session.execute(insert(Player).values(rows))
    with gives(added):
        returned = session.scalars(table.insert().returning(table.c.pii_aegis), core_rows)
        assert list(returned) == list(added.values())
    with gives({1: None, 2: "secret b"}):
        session.execute(sa.update(Player), [{"id": 1, "pii": None}, {"id": 2, "pii": "secret b"}])
    with gives({2: "secret b"}):
        changed = sa.update(Player).where(Player.pii == "secret 2").values(pii="secret b")
        assert session.scalars(changed.returning(Player)).one().pii == "secret b"
    with gives({1: None}):
        session.execute(sa.update(Player).filter_by(id=1).values(pii=sa.null()))
    with gives({1: "secret a", 2: "secret b"}):
        named = table.update().where(table.c.pii_aegis == sa.bindparam("old"))
        pairs = [{"old": "secret 1", "new": "secret a"}, {"old": "secret 2", "new": "secret b"}]
        session.execute(named.values(pii_aegis=sa.bindparam("new")), pairs)
    with gives({1: "secret 2"}):
        copied = (
            sa.update(Player).where(Player.id == 1, other.id == Player.id + 1).values(pii=other.pii)
        )
        session.execute(copied, execution_options={"synchronize_session": False})
    with gives({1: "secret a", 10: "secret j"}):
        session.bulk_update_mappings(Player, [{"id": 1, "pii": "secret a"}])
        session.bulk_save_objects([Player(id=10, pii="secret j")])
    with gives({1: "secret a"}):
        changed = table.update().filter_by(id=1).values(pii_aegis="secret a")
        assert session.scalar(sa.select(changed.returning(table.c.pii_aegis).cte())) == "secret a"

    upsert, given = insert(Player), {1: "secret a", 2: None, 4: "secret d", 10: "secret j"}
    excluded = upsert.excluded.pii_aegis
    for value, changes in (
        (excluded, given),
        (sa.func.coalesce(excluded, Player.pii), given | {2: "secret 2"}),
        (sa.func.coalesce(Player.pii, excluded), {4: "secret d", 10: "secret j"}),
        ("secret c", {1: "secret c", 2: "secret c", 4: "secret c", 10: "secret j"}),
        (None, {1: None, 2: None, 10: "secret j"}),
    ):
        with gives(changes):
            statement = upsert.on_conflict_do_update(
                index_elements=["id"], set_={Player.pii: value}
            )
            session.execute(
                statement.returning(Player.id),
                [{"id": id, "pii": text} for id, text in given.items()],
                execution_options={"render_nulls": True},
            )


def exercise(session):
    reads(session)
    writes(session)
    session.rollback()


def watch_for_secrets(engine):
    """Gives a list that gains each statement that we send with a secret in it."""
    leaks = []

    @sa.event.listens_for(engine, "before_cursor_execute")
    def look(_connection, _cursor, sql, parameters, *_):
        sent = f"{sql} {parameters}"
        is_the_tests_own = "pgp_sym_decrypt(pii, " in sql
        if not is_the_tests_own and ("secret" in sent.lower() or PASSPHRASE in sent):
            leaks.append(sent)

    return leaks


def exercise_async(project, driver):
    async def main():
        engine = create_async_engine(url_of(project.db, driver))
        use_playbook(engine, project.playbook)
        leaks = watch_for_secrets(engine.sync_engine)
        async with AsyncSession(engine) as session:
            await session.run_sync(exercise)
            assert (await session.get(Player, 1)).pii == "secret 1"
            streamed = await session.stream_scalars(sa.select(Player.pii).order_by(Player.id))
            assert [each async for each in streamed] == list(SEEDS.values())
        async with engine.connect() as connection:
            assert dict((await connection.execute(sa.select(Player.id, Player.pii))).all()) == SEEDS
        await engine.dispose()
        assert not leaks

    asyncio.run(main())
