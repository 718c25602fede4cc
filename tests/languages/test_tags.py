"""The server, the client and the files in examples/ give the same lookup tags."""

import json
from contextlib import closing
from pathlib import Path

import pytest

from aegis_migrate.ciphers import lookup
from aegis_migrate.ciphers.envelope import CIPHERS
from aegis_migrate.database import connection
from aegis_migrate.integrations import Client
from aegis_migrate.keys import editing
from aegis_migrate.keys.keyring import Keyring
from support.project import Project
from support.servers import Database

KEYS = {"exact": "aegis-256", "caseless": "aegis-128l"}
FOLDING = (Path(__file__).parents[2] / "examples/case-folding.json").read_text()
LATIN1_TEXTS = ["", "Ann@Example.com", "ZOË Müller-Straße ÿ\xb5", "Ä" * 100]
NUMBERS = ["100", "100.00", "-1.050", "1.05", "-0", "-0.00", "-0.10", "-00.0", "1.", ".50", "-.0"]
NUMBERS += ["1.50\n", "\n1.50", "-0\n", "+1.0", "1.0.0", "1.0e+20", "NaN", "1." + "0" * 16383]
DOT = "\N{COMBINING DOT ABOVE}"
DOTTED = [f"{DOT}İ{DOT}I{DOT}{DOT}j{DOT}i\N{COMBINING GRAVE ACCENT}{DOT}", "i" + DOT * 100_000]
# Every character of the planes that have cases.
EVERY_CHARACTER = "".join(chr(n) for n in range(1, 0x20000) if not 0xD800 <= n < 0xE000)
NOT_UTF8 = [b"A\xc4B", b"\xc1\x81\xe0\x83\x84", b"\xe2\xc3\x84\x84\xf0\x90\x90", b"\xff\x00A\xc3"]
NOT_UTF8 += [b"I\xcc\xcc\x87", b"I\xcc\x87\x87"]


@pytest.fixture(scope="module", params=["UTF8", "LATIN1"])
def db(server, tmp_path_factory, request):
    """A key for each normaliser, named after it, and for one that nothing knows.

    `exact` has a second lookup key announced.
    """
    db = Database(server, request.param)
    db.conn.execute("SET client_encoding = 'UTF8'; CREATE EXTENSION pg_aegis")
    with closing(Project(tmp_path_factory.mktemp("project"), db)) as project:
        for name, cipher in KEYS.items():
            project.run("keys", "create", name, "--lookup", name, "--cipher", cipher)
            project.run("keys", "rotate", name)
        project.run("keys", "create", "none")
    keyring = Keyring([server.root_key])
    with connection.Database(db.dsn) as ours, editing.editing(ours, keyring):
        new = editing.add_version(
            ours, keyring, "exact", CIPHERS["aegis-128l"], [], lookup.new_key("exact")
        )
        ours.execute("UPDATE aegis.keys SET retired_at = now() WHERE id = $1", new.id)
        for name in ("caseless-2", "number", "toString"):
            editing.add_version(
                ours, keyring, name, CIPHERS["aegis-128l"], [], lookup.new_key(name)
            )
    yield db
    db.drop()


@pytest.mark.parametrize("key", lookup.NORMALISERS)
def test_all_give_the_same_tag(example, db, key):
    is_utf8 = db.one("SHOW server_encoding") == "UTF8"
    texts = LATIN1_TEXTS + NUMBERS + [EVERY_CHARACTER, *DOTTED] * is_utf8
    values = [text.encode() for text in texts] + NOT_UTF8
    tags = [db.one("SELECT aegis_lookup(%s, %s)", (text, key)) for text in texts]
    tags += [db.one("SELECT aegis_lookup_bytea(%s, %s)", (data, key)) for data in NOT_UTF8]
    with Client(db.dsn, db.server.root_key) as client:
        assert [client.lookup(each, key) for each in texts + NOT_UTF8] == tags
        assert [client.encrypt_bytes(each, key)[5:21] for each in values] == tags
        searched = client.lookups(b"a", key)
    assert len(searched) == (2 if key == "exact" else 1)

    ours = db.one("SELECT aegis_encrypt(%s, %s)", (texts[2], key))
    calls = [("decrypt", ours, b""), ("encrypt", values[2], b""), ("lookups", b"a", b"")]
    calls += [("lookup", each, b"") for each in values]
    folding = FOLDING if key.startswith("caseless") else None
    opened, theirs, their_searched, *their_tags = example(key, calls, folding=folding)
    assert (opened, their_searched, their_tags) == (values[2], b"".join(searched), tags)
    assert theirs[:21] == ours[:21]
    assert db.one("SELECT aegis_decrypt(%s, %s)", (theirs, key)) == texts[2]

    same = db.one("SELECT aegis_lookup('ZOË', %(k)s) = aegis_lookup('zoë', %(k)s)", {"k": key})
    assert same == key.startswith("caseless")


def test_it_says_what_a_lookup_lacks(example):
    calls = [("lookup", b"a", b"")]
    assert example("none", calls) == ["This key has no lookup."]
    needs_table = ["A caseless lookup needs the current case-folding.json."]
    assert example("caseless", calls) == example("caseless-2", calls) == needs_table
    first_table = json.dumps({"runs": json.loads(FOLDING)["runs"]})
    assert example("caseless-2", calls, folding=first_table) == needs_table


def test_an_unknown_normaliser_is_refused(example):
    """Every JavaScript object has a member of this key's name."""
    calls = [(method, b"a", b"") for method in ("lookup", "lookups", "encrypt")]
    refusal = "This key's lookup needs a newer version of this file."
    assert example("toString", calls, folding=FOLDING) == [refusal] * 3
