"""Storages in layers, such as armor inside base64, with PostgreSQL's encoders as the judge."""

import tomllib
from itertools import product

from aegis_migrate.ciphers import storage
from aegis_migrate.ciphers.legacy import LegacyForm, LegacySecrets
from aegis_migrate.integrations._legacy import LegacyValues
from schemas.helpers import BLOCKED, decrypted, encrypted
from support.ledger import PASSPHRASE

ENCODE = {"text": "{}::text", "hex": "encode({}, 'hex')", "base64": "encode({}, 'base64')"}
DECODE = {"text": "{}::bytea", "hex": "decode({}, 'hex')", "base64": "decode({}, 'base64')"}
ENCODE["armor"], DECODE["armor"] = "armor({})", "dearmor({})"
ALL = ["+".join(each) for n in (2, 3) for each in product(storage.ENCODINGS, repeat=n)]


def encoded(name, value):
    for layer in storage.layers(name):
        value = f"convert_to({ENCODE[layer].format(value)}, 'UTF8')"
    return value


def decoded(name, value):
    for layer in reversed(storage.layers(name)):
        value = DECODE[layer].format(f"convert_from({value}, 'UTF8')")
    return value


def test_we_encode_and_decode_as_the_server_does(db):
    for size, name in product((1, 28, 57, 58, 114), ALL):
        message, innermost = bytes(range(200, 200 - size, -1)), storage.layers(name)[0]
        both = f"SELECT {encoded(innermost, '%(m)s')}, {encoded(name, '%(m)s')}"
        inner, stored = db.conn.execute(both, {"m": message}).fetchone()
        assert storage.finish(name, storage.USUAL_STYLE, inner) == stored, (name, size)
        assert storage.decode(name, stored) == message, (name, size)


def test_the_client_reads_and_writes_them(db):
    raw = (f"encrypt('a', '{PASSPHRASE}', 'aes')", f"decrypt({{}}, '{PASSPHRASE}', 'aes')")
    for form, (write, read) in {
        LegacyForm("pgp_sym", "armor+base64"): (encrypted("'a'"), f"{decrypted('{}')}::bytea"),
        LegacyForm("raw", "hex+base64", "aes"): raw,
    }.items():
        values = LegacyValues("t.pii", form, LegacySecrets((PASSPHRASE.encode(),)), "UTF8")
        assert values.open(db.one(f"SELECT {encoded(form.storage, write)}"), b"") == b"a"
        query = f"SELECT {read.format(decoded(form.storage, '%s'))}"
        assert db.one(query, values.write([b"b"], [b""])) == b"b"


def test_init_and_leftovers_find_every_layering(project, db):
    columns = {}
    for name in ALL:
        value = encoded(name, encrypted("'a'"))
        columns[name] = f"convert_from({value}, 'UTF8')"
        columns[f"json {name}"] = f"jsonb_build_object('v', {columns[name]})"
    columns["hash"] = "encode(encode(sha512(int4send(id)), 'hex')::bytea, 'base64')"
    listed = ", ".join(f'{value} AS "{name}"' for name, value in columns.items())
    db.conn.execute(f"CREATE TABLE t AS SELECT {listed} FROM generate_series(1, 2) id")

    left = project.run("leftovers", "--every-row", "--json", expect=BLOCKED).json["left"]
    assert {each["name"] for each in left} == {f'public.t."{c}"' for c in columns if c != "hash"}
    project.env["PII_PASSPHRASE"] = ""
    project.run("init", "-p", "found.toml")
    found = tomllib.loads((project.folder / "found.toml").read_text())["columns"]
    assert {each["column"]: each["legacy"]["storage"] for each in found} == {
        f'"{name}"': name for name in ALL
    }
