"""Each recorded pgcrypto value ends as pgcrypto's plaintext, or as a reject where it fails."""

from collections import defaultdict
from pathlib import Path

import psycopg
import pytest

from schemas.helpers import rejected, rows
from support.data import pgcrypto_cases

DECODE = {
    "bytea": "{}",
    "text": "{}::bytea",
    "hex": "decode({}, 'hex')",
    "base64": "decode({}, 'base64')",
    "armor": "dearmor({})",
}
READ_OPTIONS = ("convert-crlf", "ignore-cipher-failure", "unicode-mode")
OPENSSL_CONF = """
openssl_conf = init
[init]
providers = providers
[providers]
default = on
legacy = on
[on]
activate = 1
"""


@pytest.fixture
def cases():
    return pgcrypto_cases()


def storage_of(case):
    if case.get("variant") == "bare-hex":
        return "hex"
    return {"hex-text": "text", "escape-text": "text"}.get(case["storage"], case["storage"])


def pgcrypto_call(case, value):
    """As the application would write it."""
    message = DECODE[storage_of(case)].format(value)
    if case["form"] == "raw":
        return f"decrypt({message}, convert_to(%(key)s, 'UTF8'), %(options)s)"
    if case["form"] == "raw_iv":
        key_and_iv = "convert_to(%(key)s, 'UTF8'), decode(%(iv)s, 'hex')"
        return f"decrypt_iv({message}, {key_and_iv}, %(options)s)"
    function = case["form"].replace("pgp_sym", "pgp_sym_decrypt")
    return f"{function}({message}, %(key)s, %(options)s)"


def as_bytes(value):
    return value.encode() if isinstance(value, str) else value


def migrate(project, cases):
    """Cases that one playbook entry fits share a column. All columns are in one table."""
    db = project.db
    db.conn.execute("SET client_encoding = 'UTF8'")
    groups = defaultdict(list)
    for case in cases:
        case = {"iv": ""} | case
        if case["form"].startswith("pgp") and not any(o in case["options"] for o in READ_OPTIONS):
            case["options"] = ""  # the value itself records the others
        groups[case["form"], storage_of(case), case["options"], case["key"], case["iv"]].append(
            case
        )
    db.conn.execute("CREATE TABLE cases (id text PRIMARY KEY)")
    columns, placed = [], []
    for number, ((form, storage, options, key, iv), members) in enumerate(groups.items()):
        name = f"c{number}"
        db.conn.execute(f"ALTER TABLE cases ADD {name} {'bytea' if storage == 'bytea' else 'text'}")
        (project.folder / name).write_text(key)
        legacy = {"form": form, "storage": storage, "options": options, "secret": {"file": name}}
        legacy["iv"] = iv if form == "raw_iv" else None
        columns.append(
            {"table": "cases", "column": name} | {f"legacy.{k}": v for k, v in legacy.items()}
        )
        for case in members:
            stored = bytes.fromhex(case["stored_hex"])
            value = stored if storage == "bytea" else stored.decode()
            db.conn.execute(f"INSERT INTO cases (id, {name}) VALUES (%s, %s)", (case["id"], value))
            placed.append((name, case))
    project.write(*columns, accept=["unreadable-sample", "binary-plaintext", "write-back-format"])

    def plaintexts(read):
        query = "SELECT {} FROM cases c WHERE id = %(id)s"
        return {
            case["id"]: as_bytes(db.one(query.format(read(name, case)), case)).hex()
            for name, case in placed
            if "error" not in case
        }

    expected = {case["id"]: case["plaintext_hex"] for case in cases if "error" not in case}
    failing = [(name, case) for name, case in placed if "error" in case]
    project.to(2)
    project.run("backfill")
    assert set(rejected(project)) == {
        (f"public.cases.{n}", f"id = '{c['id']}'") for n, c in failing
    }
    assert plaintexts(lambda name, _: f"c.{name}_plain") == expected
    if failing:
        project.run("rejects", "keep", "--yes")
    project.to(5)
    assert plaintexts(lambda name, _: f"c.{name}_plain") == expected
    project.back_to(4)
    assert plaintexts(lambda name, case: pgcrypto_call(case, name)) == expected
    for name, case in failing:
        ((stored,),) = rows(db, f"SELECT {name} FROM cases WHERE id = '{case['id']}'")
        assert as_bytes(stored).hex() == case["stored_hex"]


@pytest.mark.slow
def test_cases_of_an_ordinary_server(project, cases):
    if project.db.server.version < 18:
        pytest.skip("the cases record what PostgreSQL 18 answers")
    ordinary = [
        case
        for case in cases
        if case["key"]
        and "server_encoding" not in case
        and case.get("requires") != "openssl-legacy"
    ]
    assert len(ordinary) > 100
    migrate(project, ordinary)


@pytest.mark.slow
def test_cases_of_a_latin1_database(make_db, make_project, cases):
    chosen = [case for case in cases if case.get("server_encoding") == "LATIN1"]
    assert chosen
    migrate(make_project(make_db("LATIN1")), chosen)


@pytest.mark.slow
def test_cases_that_need_openssls_legacy_provider(make_server, make_db, make_project, cases):
    modules = sorted(Path("/usr/lib").glob("*/ossl-modules/legacy.so"))
    if not modules:
        pytest.skip("this system's OpenSSL has no legacy provider")
    server = make_server()
    (server.folder / "openssl.cnf").write_text(OPENSSL_CONF)
    server.environment |= {
        "OPENSSL_CONF": str(server.folder / "openssl.cnf"),
        "OPENSSL_MODULES": str(modules[0].parent),
    }
    server.restart()
    db = make_db(server=server)
    try:
        db.one("SELECT encrypt('x', 'key', 'bf')")
    except psycopg.errors.ExternalRoutineInvocationException:
        pytest.skip("the test server's OpenSSL does not load this system's legacy provider")
    chosen = [case for case in cases if case.get("requires") == "openssl-legacy"]
    assert chosen
    migrate(make_project(db), chosen)


def test_values_that_were_never_really_encrypted_are_named_as_such(project, cases):
    if project.db.server.version < 18:
        pytest.skip("the cases record what PostgreSQL 18 answers")
    (case,) = [case for case in cases if case["id"] == "unencrypted-bf"]
    project.db.conn.execute("CREATE TABLE player (pii bytea)")
    project.db.conn.execute("INSERT INTO player VALUES (%s)", [bytes.fromhex(case["stored_hex"])])
    project.env["PII_PASSPHRASE"] = case["key"]
    refusal = project.run("add-columns", expect=3).text
    assert "CVE-2026-14663" in refusal
    assert 'legacy.options = "ignore-cipher-failure=1"' in refusal
    project.write({"legacy.options": "ignore-cipher-failure=1"})
    assert "weak-cipher" in project.findings()
    project.run("add-columns")
