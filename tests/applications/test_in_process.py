"""What the ORM types share in application mode, held against pgcrypto and PostgreSQL's casts."""

import datetime as dt
import json
from decimal import Decimal
from uuid import UUID

import pytest

from aegis_migrate.ciphers.legacy import LegacyForm
from aegis_migrate.database.quoting import ident
from aegis_migrate.errors import DecryptionError, GateError, UsageError
from aegis_migrate.integrations import _following, _in_process, _legacy, _texts
from aegis_migrate.integrations._in_process import InProcess
from support.ledger import PASSPHRASE
from support.project import create_player, write_legacy

KEY = "'0123456789abcdef'"
SECRET = f"'{PASSPHRASE}'"
RAW = {"legacy.secret": {"env": "RAW_KEY"}, "legacy.options": "aes", "lookup": "exact"}
# For each column: its type, its playbook fields, and SQL that makes a value and that opens one.
FORMS = {
    "zipped": (
        "bytea",
        {"legacy.options": "compress-algo=1, cipher-algo=aes256"},
        f"pgp_sym_encrypt({{}}, {SECRET}, 'compress-algo=1, cipher-algo=aes256')",
        f"pgp_sym_decrypt({{}}, {SECRET})",
    ),
    "armored": (
        "text",
        {"legacy.storage": "armor", "legacy.prefix": "v1:"},
        f"'v1:' || armor(pgp_sym_encrypt({{}}, {SECRET}))",
        f"pgp_sym_decrypt(dearmor(substr({{}}, 4)), {SECRET})",
    ),
    "raw": (
        "bytea",
        RAW | {"legacy.form": "raw"},
        f"encrypt(convert_to({{}}, 'UTF8'), {KEY}, 'aes')",
        f"convert_from(decrypt({{}}, {KEY}, 'aes'), 'UTF8')",
    ),
    "hexed": (
        "text",
        RAW | {"legacy.form": "raw_iv", "legacy.storage": "hex", "legacy.iv": "07" * 16},
        f"encode(encrypt_iv(convert_to({{}}, 'UTF8'), {KEY}, '\\x{'07' * 16}', 'aes'), 'hex')",
        f"convert_from(decrypt_iv(decode({{}}, 'hex'), {KEY}, '\\x{'07' * 16}', 'aes'), 'UTF8')",
    ),
    "clear": (
        "varchar(9)",
        {"legacy.form": "plain", "legacy.secret": None, "lookup": "exact"},
        "{}",
        "{}",
    ),
    "owned": (
        "bytea",
        {"legacy.secret_by": "id", "legacy.secret": {"env": "TENANTS"}},
        "pgp_sym_encrypt({}, 'of ' || id)",
        "pgp_sym_decrypt({}, 'of ' || id)",
    ),
}


@pytest.fixture
def column_of(hosted):
    """Gives a column of `player`, under the flags that were last committed."""

    def column(name="pii"):
        listed = _following.find(hosted.playbook, None, "player", f"{name}_aegis")
        followers.add(follower := listed.follower(hosted.db.dsn))
        follower.standing(listed.column, afresh=True)
        return InProcess(follower, listed.column)

    followers = set()
    yield column
    for each in followers:
        each.close()


def read(db, column, id):
    return column.open_text(
        db.one(f"SELECT {column.select_sql(ident)} FROM player WHERE id = {id}")
    )


def search(db, column, text, meanwhile=lambda: None, command="SELECT id"):
    arrays = column.search_values([text], ["id"], lambda it: db.conn.execute(it).fetchone(), False)
    meanwhile()
    condition = column.search_sql(ident, ["id"], lambda slot: f"%({slot})s", False)
    return [row[0] for row in db.conn.execute(f"{command} FROM player WHERE {condition}", arrays)]


@pytest.mark.parametrize("encoding", ["UTF8", pytest.param("LATIN1", marks=pytest.mark.slow)])
def test_each_form_is_read_and_written_as_pgcrypto_does(
    hosted, column_of, make_db, stock_server, encoding
):
    db = hosted.db = make_db(encoding, stock_server)
    tenants = {"1": "of 1", "2": "of 2"}
    hosted.env |= {
        "AEGIS_MIGRATE_DSN": db.dsn,
        "RAW_KEY": KEY[1:-1],
        "TENANTS": json.dumps(tenants),
    }
    db.conn.execute("CREATE TABLE player (id int PRIMARY KEY); INSERT INTO player VALUES (1), (2)")
    for name, (kind, _, making, _) in FORMS.items():
        db.conn.execute(f"ALTER TABLE player ADD {name} {kind}")
        db.conn.execute(f"UPDATE player SET {name} = " + making.format("'old é'"))
    columns = [{"column": name, "key": name} | form[1] for name, form in FORMS.items()]
    hosted.write(*columns, dual_write="application").to(2)

    for name, (_, fields, _, opening) in FORMS.items():
        column = column_of(name)
        assert read(db, column, 1) == "old é"
        for text in ("", "new é"):
            db.conn.execute(
                f"UPDATE player SET {name} = CAST(%s AS {column.legacy_type}), {name}_aegis = %s"
                " WHERE id = 2",
                (*column.seal_legacy([text], ["2"]), column.seal_new(text)),
            )
            assert db.one(f"SELECT {opening.format(name)} FROM player WHERE id = 2") == text
            assert column.open_text(db.one(f"SELECT {name}_aegis FROM player WHERE id = 2")) == text
        if "lookup" in fields:
            assert [search(db, column, it) for it in ("old é", "new é", "no")] == [[1], [2], []]

    owned = column_of("owned")
    hosted.env["TENANTS"] = json.dumps(tenants | {"3": "of 3"})
    hosted.run("keys", "store-tenants")
    assert db.one("SELECT pgp_sym_decrypt(%s, 'of 3')", owned.seal_legacy(["x"], ["3"])) == "x"
    with pytest.raises(UsageError, match="must have no NUL"):
        column_of("zipped").seal_legacy(["a\0"])
    db.conn.execute("UPDATE player SET zipped = pgp_sym_encrypt('x', 'another')")
    with pytest.raises(DecryptionError, match="does not open in the application"):
        read(db, column_of("zipped"), 1)


def test_a_search_misses_no_row_and_uses_the_indexes(hosted, column_of, monkeypatch):
    db = hosted.db
    create_player(db, 5)
    hosted.write({"lookup": "exact"}, dual_write="application").to(1)
    assert search(db, column_of(), "secret 2") == [2]
    monkeypatch.setattr(_in_process, "MOST_UNFILLED_ROWS", 4)
    with pytest.raises(GateError, match="more than 4 of its rows have no lookup tag"):
        search(db, column_of(), "secret 2")

    hosted.to(4)
    column = column_of()
    # The old version saves the row again between the two statements, which takes its tag away.
    assert search(db, column, "secret 2", lambda: write_legacy(db.conn, 2, "secret 2")) == [2]
    write_legacy(db.conn, 3, "secret 1")
    assert sorted(search(db, column, "secret 1")) == [1, 3]
    assert search(db, column, "secret 3") == []
    db.conn.execute("SET enable_seqscan = off")
    plan = "".join(search(db, column, "secret 1", command="EXPLAIN SELECT id"))
    assert "_pii_lookup" in plan
    assert "_pii_unfilled" in plan

    hosted.back_to(0)
    assert read(db, column_of(), 3) == "secret 1"


@pytest.mark.parametrize(
    "form",
    [
        LegacyForm("pgp_pub"),
        LegacyForm(options="cipher-algo=bf"),
        LegacyForm(options="convert-crlf=1"),
        LegacyForm("raw", options="bf"),
        LegacyForm("raw_iv", options="aes", iv="prefix"),
    ],
)
def test_a_form_that_needs_pgcrypto_is_refused(form):
    with pytest.raises(UsageError, match="Only pgcrypto can read and write"):
        _legacy.require_supported("player.pii", form)


def test_a_fraction_of_a_second_keeps_its_value(hosted):
    """Each of its six digits is zero or not, in every combination."""
    hosted.db.conn.execute("SET TimeZone = 'UTC'")
    zones = [None, dt.UTC, *(dt.timezone(dt.timedelta(seconds=n)) for n in (-36000, 19800, 3610))]
    for zone in zones:
        moments = [dt.datetime(2020, 10, 10, 10, 0, 0, 7 * int(f"{n:b}"), zone) for n in range(64)]
        for values in (moments, [each.timetz() for each in moments]):
            texts = hosted.db.one("SELECT %s::text[]", (values,))
            assert list(map(_texts.to_text, values)) == texts
            assert [_texts.from_text(each, type(values[0])) for each in texts] == values


def test_a_value_has_postgresqls_own_text(hosted):
    east = dt.timezone(dt.timedelta(hours=5, minutes=30))
    hosted.db.conn.execute("SET TimeZone = 'UTC'")
    for value in (
        *(True, -7, 0.1, float("inf"), Decimal("1E+3"), Decimal("0.50"), UUID(int=9)),
        *(dt.date(99, 1, 2), dt.time(1, 2), dt.time(1, 2, 0, 100), dt.time(1, 2, tzinfo=east)),
        *(dt.datetime(2020, 1, 2, 3, 4, 10), dt.datetime(2020, 1, 2, 3, 4, 10, 500, east)),
    ):
        text = hosted.db.one("SELECT %s::text", (value,))
        assert (_texts.to_text(value), _texts.from_text(text, type(value))) == (text, value)
    with pytest.raises(UsageError, match="not a valid int") as refusal:
        _texts.from_text("personal", int)
    assert refusal.value.__context__ is None
