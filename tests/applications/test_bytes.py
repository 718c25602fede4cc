"""In trigger mode, the ORM types take neither bytes for text, nor a marker for a value."""

import psycopg
import pytest
import sqlalchemy as sa
from sqlalchemy.dialects.postgresql import BYTEA

from aegis_migrate.integrations import AegisMigrateError, Client, DecryptionError
from aegis_migrate.integrations.sqlalchemy import AegisType, prepare_schema
from applications.test_search_path import with_django
from support.ledger import PASSPHRASE
from support.project import create_player


class Reversed(sa.TypeDecorator):
    impl = sa.LargeBinary
    cache_ok = True

    def process_bind_param(self, value, dialect):
        return value and value[::-1]

    process_result_value = process_bind_param


ODD = b"\x00\xff\\x41"
BINARY = {"legacy.form": "pgp_sym_bytea"}
PLAIN = {"legacy.form": "plain", "legacy.secret": None}
SHARED = AegisType("pii", sa.LargeBinary)
# The playbook's fields, the type, a value, and the plaintext that the old version has for it.
KINDS = {
    "blob": (BINARY, SHARED, ODD, ODD),
    "hex": ({}, SHARED, ODD, b"\\x" + ODD.hex().encode()),
    "clear": (PLAIN, AegisType("pii", BYTEA), ODD, ODD),
    "wrapped": (BINARY, AegisType("pii", Reversed), ODD, ODD[::-1]),
    "variant": (BINARY, AegisType("pii", sa.Text().with_variant(BYTEA, "postgresql")), ODD, ODD),
    "words": (BINARY, AegisType("pii"), "é\\x41", "é\\x41".encode()),
    "number": (BINARY, AegisType("pii", sa.Integer), 7, b"7"),
}
TABLE = sa.Table(
    "player",
    sa.MetaData(),
    sa.Column("id", sa.Integer, primary_key=True),
    *(sa.Column(f"{name}_aegis", kind[1], key=name) for name, kind in KINDS.items()),
)
VALUES = {name: kind[2] for name, kind in KINDS.items()}


@pytest.fixture
def engine(db):
    return sa.create_engine(
        "postgresql+psycopg://", creator=lambda: psycopg.connect(db.dsn), poolclass=sa.NullPool
    )


def save_again_and_insert(engine):
    with engine.begin() as connection:
        loaded = connection.execute(sa.select(*list(TABLE.c)[1:])).first()
        assert loaded == tuple(VALUES.values())
        connection.execute(TABLE.update(), dict(zip(VALUES, loaded, strict=True)))
        given = sa.cast(sa.literal(ODD), BYTEA)
        for name, remedy, sealed in (
            ("blob", "aegis_encrypt_bytea", sa.func.aegis_encrypt_bytea(given, "pii")),
            ("hex", r"aegis_encrypt\(cast", sa.func.aegis_encrypt(sa.cast(given, sa.Text), "pii")),
        ):
            with pytest.raises(AegisMigrateError, match=remedy):
                connection.execute(TABLE.update().values({name: given}))
            connection.execute(TABLE.update().values({name: sealed}))
        rows = [VALUES | {"id": 2}, dict.fromkeys(VALUES) | {"id": 3}]
        returned = connection.execute(TABLE.insert().returning(TABLE), rows)
        assert sorted(returned) == [(2, *loaded), (3, *[None] * len(VALUES))]
        search = TABLE.select().where(*(TABLE.c[name] == it for name, it in VALUES.items()))
        assert len(connection.execute(search).all()) == 2


def test_each_version_reads_the_bytes_that_the_other_wrote(project, db, engine):
    sealing = {name: f"pgp_sym_encrypt_bytea(%({name})s, %(key)s)" for name in KINDS}
    sealing["clear"] = "%(clear)s"
    sealing["hex"] = "pgp_sym_encrypt(convert_from(%(hex)s, 'UTF8'), %(key)s)"
    plaintexts = {name: kind[3] for name, kind in KINDS.items()}
    db.conn.execute(f"CREATE TABLE player (id int PRIMARY KEY, {' bytea, '.join(KINDS)} bytea)")
    insert = f"INSERT INTO player VALUES (1, {', '.join(sealing.values())})"
    db.conn.execute(insert, plaintexts | {"key": PASSPHRASE})
    project.write(*({"column": name} | kind[0] for name, kind in KINDS.items())).to(3)

    save_again_and_insert(engine)
    with_django(
        project,
        """
class Player(models.Model):
    words, number = AegisTextField(key="pii"), AegisIntegerField(key="pii")
    class Meta:
        app_label, db_table = "game", "player"

player = Player.objects.get(id=1, number=7, words__startswith="é")
assert (player.words, player.number) == (r"é\\x41", 7)
player.save()
""",
    )
    opened = (it if it == "clear" else f"pgp_sym_decrypt_bytea({it}, %(key)s)" for it in KINDS)
    found = db.conn.execute(
        f"SELECT {', '.join(opened)} FROM player WHERE id < 3", {"key": PASSPHRASE}
    )
    assert found.fetchall() == [tuple(plaintexts.values())] * 2


def test_a_fresh_database_keeps_bytes_too(project, engine):
    project.write(*({"column": name} | kind[0] for name, kind in KINDS.items()))
    with engine.begin() as connection:
        TABLE.create(connection)
        connection.exec_driver_sql("CREATE EXTENSION pg_aegis")
        with pytest.raises(AegisMigrateError, match="no reader"):
            connection.execute(TABLE.insert(), VALUES)
        prepare_schema(connection, project.playbook)
        connection.execute(TABLE.insert(), VALUES)
    save_again_and_insert(engine)


def test_a_marked_row_gives_its_legacy_value_or_an_error(project, db, engine):
    create_player(db, 2)
    project.to(4)
    db.conn.execute("UPDATE player SET pii = pgp_sym_encrypt('lost', 'another') WHERE id = 2")
    marker = db.one("SELECT pii_aegis FROM player WHERE id = 2")
    # This row is marked although its legacy value opens, as after a passing failure.
    db.conn.execute("ALTER TABLE player DISABLE TRIGGER ALL")
    db.conn.execute("UPDATE player SET pii_aegis = %s WHERE id = 1", (marker,))
    db.conn.execute("ALTER TABLE player ENABLE TRIGGER ALL")

    with Client(db.dsn, db.server.root_key) as it, pytest.raises(DecryptionError, match="marks"):
        it.decrypt(marker, "pii")
    pii = sa.Column("pii_aegis", AegisType("pii"))
    table = sa.Table("player", sa.MetaData(), sa.Column("id", sa.Integer), pii)
    with engine.connect() as connection:
        assert connection.scalar(sa.select(pii).where(table.c.id == 1)) == "secret 1"
        with pytest.raises(sa.exc.DBAPIError):
            connection.scalar(sa.select(pii).where(table.c.id == 2))
    with_django(
        project,
        """
import unittest
class Player(models.Model):
    pii = AegisTextField(key="pii", null=True)
    class Meta:
        app_label, db_table = "game", "player"

for columns in ("*", "id, pii_aegis"):
    first, second = Player.objects.raw(f"SELECT {columns} FROM player ORDER BY id")
    assert first.pii == Player.objects.get(id=1).pii == "secret 1"
    unittest.TestCase().assertRaises(django.db.DatabaseError, getattr, second, "pii")
first.save()
""",
    )
    assert db.one("SELECT aegis_decrypt(pii_aegis, 'pii') FROM player WHERE id = 1") == "secret 1"
