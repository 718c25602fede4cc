"""Where a form has no integrity check, that a value decrypts proves nothing."""

import json
import tomllib

import psycopg
import pytest

from schemas.helpers import BLOCKED, assert_says, column, encrypted, rejected
from support.ledger import PASSPHRASE

KEY = f"'{PASSPHRASE}'"
IV = "00112233445566778899aabbccddeeff"
TOKEN = "sha256(int4send(id))"


@pytest.fixture
def project(project):
    project.always_accepted = []
    return project


def blocking(project):
    """The names of the findings that block, by the column of `t` that each is about."""
    found = project.run("plan", "--json", expect=None).json["findings"]
    return {
        (each["message"].split("public.t.")[1].split()[0].rstrip(".,"), each["name"])
        for each in found
        if each["severity"] in ("risk", "blocker")
    }


def columns(**legacy_by_name):
    return [
        {"table": "t", "column": name} | {f"legacy.{k}": v for k, v in legacy.items()}
        for name, legacy in legacy_by_name.items()
    ]


def proposed(project):
    result = project.run("init", "-p", "found.toml")
    found = tomllib.loads((project.folder / "found.toml").read_text())["columns"]
    return result, {each["column"]: each["legacy"] for each in found}


def lucky(db, plaintext, cipher):
    """Ids whose value under the older key has a valid padding under ours."""
    last = f"""get_byte(d, length(d) - 1) FROM
        decrypt(encrypt({plaintext}, 'older', '{cipher}'), {KEY}, '{cipher}/pad:none') d"""
    return column(db, f"SELECT id FROM generate_series(100, 2000) id WHERE (SELECT {last}) = 1")


@pytest.mark.parametrize("encoding", ["UTF8", pytest.param("LATIN1", marks=pytest.mark.slow)])
def test_a_raw_column_of_text_takes_no_garbage(make_db, make_project, encoding):
    """The C core opens `fast`. With its prefix, `slow` goes to pgcrypto."""
    project = make_project(db := make_db(encoding))
    text = "convert_to('Zo' || chr(235) || ' is the player number ' || id, getdatabaseencoding())"
    garbage = lucky(db, text, "aes")
    assert len(garbage) > 2

    def insert(ids, key):
        value = f"encrypt({text}, {key}, 'aes')"
        source = "FROM unnest(%s::int[]) id"
        db.conn.execute(f"INSERT INTO t SELECT id, {value}, 'v1' || {value} {source}", [ids])

    db.conn.execute("CREATE TABLE t (id int PRIMARY KEY, fast bytea, slow bytea)")
    insert(list(range(40)), KEY)
    insert(garbage[1:], "'older'")
    project.write(*columns(fast={"form": "raw"}, slow={"form": "raw", "prefix": "v1"}))
    project.to(2)
    insert(garbage[:1], "'older'")
    with pytest.raises(psycopg.errors.ExternalRoutineInvocationException):
        db.one("SELECT t.fast_plain FROM t WHERE id = %s", garbage[:1])
    project.run("backfill", expect=None)
    assert len(rejected(project)) == 2 * len(garbage)
    for name in ("fast", "slow"):
        sealed = f"SELECT id FROM t WHERE get_byte({name}_aegis, 0) = 1 ORDER BY id"
        assert column(db, sealed) == list(range(40))


@pytest.mark.parametrize("is_sampled", [True, False])
def test_binary_values_block_once_some_are_under_another_key(project, db, is_sampled):
    tokens = f"SELECT id, encrypt({TOKEN}, {{}}, 'aes-ecb') AS pii FROM generate_series({{}}) id"
    db.conn.execute(f"CREATE TABLE t AS {tokens.format(KEY, '1, 20')}")
    project.write(*columns(pii={"form": "raw", "options": "aes-ecb"}))
    if not is_sampled:
        project.to(3)
    db.conn.execute("INSERT INTO t " + tokens.format("'older'", "21, 23"))
    if not is_sampled:  # and deleting the rejects would leave those that opened by chance
        project.run("backfill")
        db.conn.execute("DELETE FROM t WHERE id > 20")
    assert blocking(project) == {("pii", "binary-plaintext")}
    project.run("run", "--to", 4, "--yes", expect=BLOCKED)


@pytest.mark.slow
def test_binary_values_in_a_column_of_text_need_the_playbooks_word(project, db):
    db.conn.execute(f"""CREATE TABLE t AS SELECT id,
        encrypt(('text ' || id)::bytea, {KEY}, 'aes') AS pii FROM generate_series(1, 9) id""")
    text, binary = columns(pii={"form": "raw"}), columns(pii={"form": "raw", "plaintext": "bytes"})
    write = r"UPDATE t SET pii_aegis = aegis_encrypt_bytea('\xff', 'pii') WHERE id = 1"
    read = f"SELECT decrypt(pii, {KEY}, 'aes') FROM t WHERE id = 1"
    project.write(*text).to(4)
    with pytest.raises(psycopg.errors.CharacterNotInRepertoire):
        db.conn.execute(write)
    project.write(*binary).run("backfill")
    db.conn.execute(write)
    assert db.one(read) == b"\xff"

    # Once the column is held to text, a verify finds what was sealed before.
    project.write(*columns(pii={"form": "raw", "plaintext": "utf8"})).run("backfill", expect=None)
    project.run("verify", expect=BLOCKED)
    db.conn.execute(f"UPDATE t SET pii = encrypt('text', {KEY}, 'aes') WHERE id = 1")
    project.to(5)
    db.conn.execute(write)
    project.run("rollback", "--to", 4, "--yes", expect=BLOCKED)
    project.write(*binary).back_to(4)
    assert db.one(read) == b"\xff"


def test_what_nothing_confirms_blocks(project, db):
    with_iv = f"encrypt_iv({TOKEN}, {KEY}, '\\x{IV}', 'aes')"
    crlf = encrypted(r"E'a\nb'", options="convert-crlf=1")
    mixed = encrypted(r"E'a\r\nb\nc'")
    db.conn.execute(f"""
        CREATE TABLE t AS SELECT id, {with_iv} AS unseen, {with_iv} AS seen, {with_iv} AS differs,
            encrypt({TOKEN}, {KEY}, 'aes-ecb') AS ecb, {crlf} AS crlf, {crlf} AS declared,
            {mixed} AS mixed, NULL::bytea AS empty, ''::bytea AS blank
        FROM generate_series(1, 20) id;
        CREATE VIEW v AS SELECT decrypt_iv(seen, {KEY}, decode('{IV}', 'hex'), 'aes') AS a,
            decrypt_iv(differs, {KEY}, '\\x{IV}', 'aes') AS b FROM t""")
    playbook = columns(
        unseen={"form": "raw"},
        seen={"form": "raw_iv", "iv": IV},
        differs={"form": "raw"},
        ecb={"form": "raw", "options": "aes-ecb"},
        crlf={},
        declared={"options": "convert-crlf=0"},
        mixed={},
        empty={},
        blank={"unencrypted": "blank"},
    )
    project.write(*playbook, accept=["write-back-clear"])
    assert {each for each in blocking(project) if each[1] != "dependent"} == {
        ("unseen", "binary-plaintext"),
        ("differs", "wrong-iv"),
        ("crlf", "convert-crlf"),
        ("empty", "empty-sample"),
        ("blank", "empty-sample"),
    }


def test_init_learns_from_the_applications_sql(project, db):
    def with_iv(data, iv=f"'\\x{IV}'"):
        return f"encrypt_iv({data}, {KEY}, {iv}, 'aes')"

    names = ("by_function", "by_trigger", "by_wrapper", "by_statement")
    db.track_statements()
    db.conn.execute(f"""
        CREATE TABLE t AS SELECT id, {", ".join(f"{with_iv(TOKEN)} AS {name}" for name in names)},
            {encrypted("'a'")} AS lines, NULL::varchar(500) AS read, NULL::text AS written,
            NULL::text AS unrelated FROM generate_series(1, 20) id;
        CREATE FUNCTION token(int) RETURNS bytea LANGUAGE sql AS
            $$ SELECT decrypt_iv(x.by_function, {KEY}, '\\x{IV}'::bytea, 'aes') FROM t x $$;
        CREATE FUNCTION seal() RETURNS trigger LANGUAGE plpgsql AS $$
            DECLARE iv CONSTANT bytea := decode('{IV}', 'hex');
            BEGIN NEW.by_trigger := {with_iv("NEW.by_trigger", "iv")}; RETURN NEW; END $$;
        CREATE TRIGGER seal BEFORE INSERT ON t FOR EACH ROW EXECUTE FUNCTION seal();
        CREATE FUNCTION hide(bytea) RETURNS bytea RETURN {with_iv("$1")};
        CREATE PROCEDURE add(v text) LANGUAGE plpgsql AS $$ BEGIN
            INSERT INTO t (unrelated, lines) VALUES (v, pgp_sym_encrypt(v, 'k', 'convert-crlf=1'));
        END $$""")
    for statement in (
        "UPDATE t SET by_wrapper = hide('a') WHERE id < 0",
        f"SELECT id FROM t WHERE by_statement = {with_iv(TOKEN)}",
        f"SELECT unrelated, pgp_sym_decrypt(read::bytea, {KEY}) FROM t",
        f"UPDATE t SET unrelated = 'a', written = armor({encrypted('unrelated')}) WHERE id < 0",
    ):
        db.conn.execute(statement)
    result, found = proposed(project)
    assert [(found[name]["form"], found[name].get("iv")) for name in names] == [
        *[("raw_iv", IV)] * 3,
        ("raw_iv", None),  # a recorded statement shows no constant
    ]
    assert "convert-crlf=1" in found["lines"]["options"]
    assert_says(result, "public.t.read:", "public.t.written:")
    assert "unrelated" not in result.text


def test_a_tenants_wrong_secret_is_named(project, db):
    db.conn.execute("""CREATE TABLE t AS SELECT id, 'team' || id % 9 AS team,
        pgp_sym_encrypt('a', 'of team' || id % 9, 's2k-count=1024') AS pii
        FROM generate_series(1, 45) id""")
    right = {f"team{n}": f"of team{n}" for n in range(10)}
    wrong = {"team1": " of team1 ", "team2": "another", "team9": "of team9\u00a0"}
    (project.folder / "teams.json").write_text(json.dumps(right | wrong))
    project.write(*columns(pii={"secret_by": "team", "secret": {"file": "teams.json"}}))
    result = project.run("add-columns", expect=BLOCKED)
    assert [name for name in right if f'"{name}"' in result.text] == list(wrong)
    assert "legacy.unencrypted" not in project.run("plan", expect=BLOCKED).text
    (project.folder / "teams.json").write_text(json.dumps(right))
    project.run("add-columns")
