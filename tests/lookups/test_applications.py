"""SQLAlchemy searches through the matcher, and `init` sees where a lookup is needed."""

import pytest
import sqlalchemy as sa
from sqlalchemy import orm

from aegis_migrate.integrations.sqlalchemy import AegisType, prepare_schema, skip_migrated
from aegis_migrate.playbook import parse
from support.ledger import PASSPHRASE

CASELESS = {"lookup": "caseless", "unique": True}


def test_sqlalchemy_uses_the_index_of_a_fresh_database(project):
    class Base(orm.DeclarativeBase):
        pass

    class Player(Base):
        __tablename__ = "player"
        id = orm.mapped_column(sa.Integer, primary_key=True)
        pii = orm.mapped_column("pii_aegis", AegisType("pii"))

    project.write(CASELESS)
    engine = sa.create_engine("postgresql+psycopg://", creator=project.db.connect)
    with engine.begin() as connection:
        Base.metadata.create_all(connection)
        prepare_schema(connection, project.playbook)
        reflected = sa.inspect(connection).get_indexes("player")
    (name,) = (each["name"] for each in reflected)
    index = sa.Index(name, sa.text("1"), _table=sa.Table("player", sa.MetaData()))
    assert not skip_migrated(project.playbook)(index, name, "index", True, None)

    plans = []

    @sa.event.listens_for(engine, "before_cursor_execute")
    def explain(_, cursor, statement, parameters, *rest):
        if "pii_is" in statement and "pg_proc" not in statement:
            plans.append(str(cursor.execute(f"EXPLAIN {statement}", parameters).fetchall()))

    with orm.Session(engine) as session:
        session.execute(sa.text("SET enable_seqscan = off"))
        session.add_all(Player(id=n, pii=f"secret {n}") for n in range(9))
        other = orm.aliased(Player)
        cases = [
            (sa.select(Player.id).where(Player.pii == "secret 3"), [3]),
            (sa.select(Player.id).where(Player.pii == "SECRET 3"), []),
            (sa.select(Player.id).where(Player.pii.lookup("SECRET 3")), [3]),
            (sa.select(other.id).filter_by(pii="secret 4"), [4]),
            (sa.select(Player.id).where(Player.pii.in_(["secret 1", "secret 2"])), [1, 2]),
            (sa.select(Player.id).where(Player.pii.in_(["secret 5", "SECRET 6"])), [5]),
            (sa.delete(Player).where(Player.pii == "secret 8").returning(Player.id), [8]),
        ]
        assert [sorted(session.scalars(query)) for query, _ in cases] == [ids for _, ids in cases]
        assert [name in plan for plan in plans] == [True] * len(cases)
        session.add(Player(id=99, pii="SECRET 1"))
        with pytest.raises(sa.exc.IntegrityError):
            session.flush()
    engine.dispose()


def test_init_proposes_lookups(project):
    raw = f"encrypt(convert_to('number ' || n, 'utf8'), '{PASSPHRASE}', 'aes')"
    pgp = f"pgp_sym_encrypt('text ' || n, '{PASSPHRASE}', 's2k-count=1024')"
    project.db.conn.execute(f"""
        CREATE TABLE t AS SELECT n AS tenant, {raw} AS ssn, {raw} AS card, {pgp} AS phone_enc,
            md5(n::text) AS phone_hash, {pgp} AS email, {pgp} AS login, {pgp} AS bio
        FROM generate_series(1, 30) n;
        ALTER TABLE t ADD UNIQUE (tenant, ssn), ADD UNIQUE (phone_hash);
        CREATE INDEX ON t (card);
        CREATE FUNCTION find(a text, k text) RETURNS int LANGUAGE sql AS $$
            SELECT tenant FROM t WHERE lower(pgp_sym_decrypt(t.email, k)) = lower(a)
                OR a = pgp_sym_decrypt(login::bytea, current_setting('app.key'))
                OR length(pgp_sym_decrypt(bio, k)) = 3 $$""")
    project.playbook.unlink()
    project.run("init")
    columns = parse.load(project.playbook).columns
    assert {each.column: (each.lookup, each.unique) for each in columns} == {
        "ssn": ("exact", ("tenant",)),
        "card": ("exact", None),
        "phone_enc": ("exact", ()),
        "email": ("caseless", None),
        "login": ("exact", None),
        "bio": (None, None),
    }
