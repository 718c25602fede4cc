"""A lookup finds what the old search found, through its index, or it is refused."""

import pytest

from aegis_migrate.schema import equality
from guard.helpers import has_icu, plain, plan_of, write

BLIND = "CREATE COLLATION blind (provider = icu, locale = 'und-u-ks-level2', deterministic = false)"


@pytest.fixture
def icu(db):
    if not has_icu(db):
        pytest.skip("this server has no ICU")
    db.conn.execute(BLIND)


@pytest.mark.parametrize(
    ("declaration", "lookup", "finding"),
    [
        ("interval", "exact", "lookup-type"),
        ("jsonb", "exact", "lookup-type"),
        ("bpchar", "exact", "lookup-type"),
        ("numeric(4,2)[]", "exact", "lookup-type"),
        ("numrange", "exact", "lookup-type"),
        ("float8", "caseless", "lookup-type"),
        ("citext", "exact", "lookup-type"),
        ("text COLLATE blind", "caseless", "lookup-type"),
        ("blind_text", "exact", "lookup-type"),
        ('text COLLATE "tr-x-icu"', "caseless", "lookup-folding"),
    ],
)
def test_a_lookup_that_cannot_be_right_is_refused(project, icu, declaration, lookup, finding):
    project.db.conn.execute(
        f"""CREATE EXTENSION citext; CREATE DOMAIN blind_text AS text COLLATE blind;
        CREATE TABLE player (id int PRIMARY KEY, pii {declaration})"""
    )
    assert project.write(plain(lookup=lookup)).refusal("add-columns") == {finding}


def test_numbers_and_text_cannot_share_a_lookup_key(project):
    project.db.conn.execute("CREATE TABLE player (id int PRIMARY KEY, pii text, height float8)")
    project.write(plain(lookup="exact"), plain("height", lookup="exact"))
    assert project.refusal("add-columns") == {"lookup-type"}
    project.write(plain(lookup="exact"), plain("height", lookup="exact", key="height")).to(1)


@pytest.mark.parametrize(("function", "collation"), [("lower", "tr-x-icu"), ("upper", "und-x-icu")])
def test_a_stricter_unique_is_not_replaced(project, icu, function, collation):
    project.db.conn.execute(
        f"""CREATE TABLE player (id int PRIMARY KEY, pii text COLLATE "{collation}");
        CREATE UNIQUE INDEX ON player ({function}(pii))"""
    )
    project.write(plain(lookup="caseless", unique=True), accept=["lookup-folding"])
    assert "dependent" in project.findings()


def renew_lookup_key(project):
    project.run("keys", "rotate", "pii", "--lookup", "--yes")
    project.run("keys", "reencrypt", "pii")
    project.run("keys", "retire", "pii", 1)


def test_an_earlier_folding_does_not_replace_a_unique(project, icu, monkeypatch, no_waits):
    db = project.db
    db.conn.execute(
        """CREATE TABLE player (id int PRIMARY KEY, pii text COLLATE "und-x-icu");
        CREATE UNIQUE INDEX ON player (lower(pii)); INSERT INTO player VALUES (1, 'İpek')"""
    )
    project.write(plain(lookup="caseless", unique=True))
    with monkeypatch.context() as earlier:
        earlier.setattr(equality, "normaliser", lambda kind, *_: kind)
        project.to(4)
    assert project.refusal("drop", "--yes") == {"dependent"}
    renew_lookup_key(project)
    project.to(5)
    lowered = db.one("""SELECT lower('İpek' COLLATE "und-x-icu")""")
    assert db.one("SELECT id FROM player p WHERE pii_is(p, %s)", [lowered]) == 1
    assert write(db.conn, 2, lowered) == "23505"


def test_an_earlier_key_on_numbers_shuts_the_flip(project, monkeypatch, no_waits):
    db = project.db
    db.conn.execute(
        "CREATE TABLE player (id int, pii numeric); INSERT INTO player VALUES (1, 1.50)"
    )
    with monkeypatch.context() as earlier:
        earlier.setattr(equality, "normaliser", lambda kind, *_: kind)
        project.write(plain(lookup="exact")).to(3)
    assert project.refusal("flip") == {"lookup-type"}
    renew_lookup_key(project)
    project.to(5)
    assert db.one("SELECT id FROM player p WHERE pii_is(p, 1.5)") == 1


@pytest.mark.parametrize(
    ("declaration", "lookup", "index"),
    [("text", "exact", "pii"), ("char(9)", "exact", "pii"), ("text", "caseless", "lower(pii)")],
)
def test_any_argument_is_searched_by_an_index(project, declaration, lookup, index):
    conn = project.db.conn
    conn.execute(
        f"""CREATE TABLE player (id int PRIMARY KEY, pii {declaration});
        CREATE INDEX ON player ({index}); CREATE SEQUENCE calls;
        INSERT INTO player SELECT n, 'v' || n FROM generate_series(1, 3000) n;
        CREATE TABLE asked AS SELECT 'v7'::{declaration} AS value; ANALYZE;
        CREATE FUNCTION costly() RETURNS {declaration} STABLE LANGUAGE plpgsql
            AS $$BEGIN RETURN 'v7'; END$$"""
    )
    project.write(plain(lookup=lookup))
    for phase in (3, 4, 5):
        project.to(phase)
        for search in (
            "player p WHERE pii_is(p, (SELECT value FROM asked))",
            "player p WHERE pii_is(p, costly())",
            "asked a JOIN player p ON pii_is(p, a.value)",
            "asked a JOIN player p ON pii_is(p, (SELECT a.value))",
        ):
            assert conn.execute(f"SELECT id FROM {search}").fetchall() == [(7,)]
            assert "Seq Scan on player" not in plan_of(conn, f"SELECT id FROM {search}"), search
        # A volatile argument is evaluated once for each row, as it is beside `=`.
        conn.execute("SELECT setval('calls', 1, false)")
        counted = "pii_is(p, 'v' || id + 0 * nextval('calls'))"
        assert conn.execute(f"SELECT count(*) FROM player p WHERE {counted}").fetchone() == (3000,)
        assert conn.execute("SELECT currval('calls')").fetchone() == (3000,)


def test_an_argument_is_lowered_under_its_own_collation(project, icu):
    db = project.db
    db.conn.execute(
        """CREATE TABLE player (id int PRIMARY KEY, pii text COLLATE "und-x-icu");
        INSERT INTO player VALUES (1, 'Émile'), (2, 'İpek');
        CREATE TABLE asked AS SELECT pii AS value FROM player"""
    )
    project.write(plain(lookup="caseless"))
    for phase in (3, 4, 5):
        project.to(phase)
        query = "SELECT id FROM player p JOIN asked ON pii_is(p, value) ORDER BY 1"
        assert db.conn.execute(query).fetchall() == [(1,), (2,)]
