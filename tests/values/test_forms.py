"""Each form and storage, through workers, triggers, reader and rebuild."""

import json
import subprocess
import tempfile
import tomllib
from pathlib import Path

import pytest

from schemas.helpers import assert_says, column, encrypted, rejected
from support import need
from support.ledger import PASSPHRASE
from support.project import create_player

KEY = f"'{PASSPHRASE}'"
IV = "00112233445566778899aabbccddeeff"
BYTES = "convert_to({}, 'UTF8')"
TEXT = "convert_from({}, 'UTF8')"


def pgp(options=""):
    return encrypted("{}", options=options)


def opened(message):
    return f"pgp_sym_decrypt({message}, {KEY})"


def raw(size):
    key = f"substr(sha256('key'), 1, {size})"
    return (
        "bytea",
        {"form": "raw_iv", "iv": IV, "secret": {"env": f"KEY_{size}", "encoding": "hex"}},
        f"encrypt_iv({BYTES}, {key}, '\\x{IV}', 'aes')",
        TEXT.format(f"decrypt_iv({{}}, {key}, '\\x{IV}', 'aes')"),
    )


def own_iv(cipher, size, key=KEY):
    message = f"iv || encrypt_iv({BYTES}, {key}, iv, '{cipher}')"
    iv = f"SELECT substr(sha256(int4send(id)), 1, {size}) AS iv"
    parts = f"substr(m, {size + 1}), {key}, substr(m, 1, {size})"
    return (
        "text",
        {"form": "raw_iv", "iv": "prefix", "storage": "base64", "options": cipher},
        f"(SELECT encode({message}, 'base64') FROM ({iv}) fresh)",
        f"(SELECT {TEXT.format(f'decrypt_iv({parts}, {cipher!r})')} FROM decode({{}}, 'base64') m)",
    )


def prefixed(prefix, form):
    """The application reads only a value that has the prefix."""
    kind, legacy, write, read = form
    literal = f"'{prefix}'::{kind}"
    rest = f"(SELECT substr({{}}, {len(prefix) + 1}) WHERE position({literal} IN {{}}) = 1)"
    return kind, legacy | {"prefix": prefix}, f"{literal} || {write}", read.replace("{}", rest)


def by_tenant(form):
    kind, legacy, write, read = form
    own = "('of tenant ' || id % 3)" + "::bytea" * legacy.get("form", "").startswith("raw")
    legacy = legacy | {"secret_by": "tenant", "secret": {"file": "tenants.json"}}
    return kind, legacy, write.replace(KEY, own), read.replace(KEY, own)


# A column's type, its legacy.* fields, and the application's SQL to write and to read it.
FORMS = {
    "as_cast": ("varchar(999)", {}, f"{pgp()}::text", opened("{}::bytea")),
    "as_hex": ("text", {"storage": "hex"}, f"encode({pgp()}, 'hex')", opened("decode({}, 'hex')")),
    "as_base64": (
        "text",
        {"storage": "base64"},
        f"encode({pgp()}, 'base64')",
        opened("decode({}, 'base64')"),
    ),
    "as_armor": ("text", {"storage": "armor"}, f"armor({pgp()})", opened("dearmor({})")),
    "cast_in_bytea": (
        "bytea",
        {"storage": "text"},
        BYTES.format(f"{pgp()}::text"),
        opened(f"{TEXT}::bytea"),
    ),
    "zipped": (
        "bytea",
        {"options": "cipher-algo=aes256, compress-algo=1, s2k-count=1024"},
        pgp("cipher-algo=aes256, compress-algo=1"),
        opened("{}"),
    ),
    "as_bytes": (
        "bytea",
        {"form": "pgp_sym_bytea"},
        f"pgp_sym_encrypt_bytea({BYTES}, {KEY}, 's2k-count=1024')",
        TEXT.format(f"pgp_sym_decrypt_bytea({{}}, {KEY})"),
    ),
    "raw_in_armor": (
        "text",
        {"form": "raw", "storage": "armor"},
        f"armor(encrypt({BYTES}, {KEY}, 'aes'))",
        TEXT.format(f"decrypt(dearmor({{}}), {KEY}, 'aes')"),
    ),
    **{f"raw_{size * 8}": raw(size) for size in (16, 24, 32)},
    "as_bytea": ("bytea", {}, pgp(), opened("{}")),
    "raw_own_iv": own_iv("aes", 16),
    "armor_in_base64": (
        "text",
        {"storage": "armor+base64"},
        f"replace(encode(armor({pgp()}, '{{Key}}', '{{2}}')::bytea, 'base64'), E'\\n', '')",
        opened(f"""dearmor({TEXT.format("decode({}, 'base64')")})"""),
    ),
    "raw_in_layers": (
        "text",
        {"form": "raw", "storage": "base64+hex"},
        f"encode(encode(encrypt({BYTES}, {KEY}, 'aes'), 'base64')::bytea, 'hex')",
        TEXT.format(
            f"""decrypt(decode({TEXT.format("decode({}, 'hex')")}, 'base64'), {KEY}, 'aes')"""
        ),
    ),
    "armor_after_newline": (
        "text",
        {"storage": "armor"},
        f"E'\\n' || armor({pgp()})",
        opened("dearmor({})"),
    ),
    "armor_with_headers": (
        "text",
        {"storage": "armor"},
        f"armor({pgp()}, ARRAY['Comment', 'Key'], ARRAY['by hand', '{PASSPHRASE[:3]}'])",
        "(SELECT pgp_sym_decrypt(dearmor({}), value || "
        f"'{PASSPHRASE[3:]}') FROM pgp_armor_headers({{}}) WHERE key = 'Key')",
    ),
    "base64_on_one_line": (
        "text",
        {"storage": "base64"},
        f"replace(encode({pgp()}, 'base64'), E'\\n', '')",
        opened("decode(split_part({}, E'\\n', 1), 'base64')"),
    ),
}
FORMS |= {
    "prefixed_base64": prefixed("enc:v1:", FORMS["as_base64"]),
    "prefixed_bytea": prefixed("v1", FORMS["as_bytea"]),
    "prefixed_armor": prefixed("pgp ", FORMS["armor_with_headers"]),
    "raw_prefixed": prefixed("$aes$", FORMS["raw_own_iv"]),
    "tenants": by_tenant(FORMS["as_bytea"]),
    "tenants_zipped": by_tenant(FORMS["zipped"]),
    "tenants_prefixed": by_tenant(prefixed("v2:", FORMS["as_hex"])),
    "raw_tenants": by_tenant(FORMS["raw_own_iv"]),
}


def assert_init_finds(project, forms, *secrets):
    """Only a fixed IV and a key's password are beyond it, and it says so."""
    result = project.run("init", "-p", "found.toml", *secrets)
    found = tomllib.loads((project.folder / "found.toml").read_text())["columns"]
    found = {each["column"]: each["legacy"] for each in found}
    assert found.keys() == forms.keys()
    for name, (_, legacy, _, _) in forms.items():
        wanted = {"form": "pgp_sym"} | legacy
        if wanted.get("iv", "prefix") != "prefix":
            assert_says(result, f"Fill in legacy.iv for public.t.{name}.")
            del wanted["iv"]
        if wanted.get("password"):  # until that is given, bytes can't be told from text
            assert_says(result, "Export the private key's password")
            wanted["form"] = "pgp_pub"
        for field in ("form", "storage", "iv", "prefix", "secret_by"):
            assert found[name].get(field) == wanted.get(field), (name, field)


def through_all_phases(project, forms, *secrets):
    """Rows 1 to 9 are back-filled; 10 and 11 are written under dual-write, one way each."""
    db = project.db
    definitions = ", ".join(f"{name} {form[0]}" for name, form in forms.items())
    db.conn.execute(f"CREATE TABLE t (id int PRIMARY KEY, tenant int, {definitions})")
    text = "repeat('Zoë ', 20) || id"
    expected = ["Zoë " * 20 + str(n) for n in range(1, 12)]
    old_write = ", ".join(form[2].replace("{}", text) for form in forms.values())
    db.conn.execute(f"INSERT INTO t SELECT id, id % 3, {old_write} FROM generate_series(1, 9) id")
    assert_init_finds(project, forms, *secrets)
    project.write(
        *(
            {"table": "t", "column": name} | {f"legacy.{k}": v for k, v in form[1].items()}
            for name, form in forms.items()
        )
    )

    def assert_reads(legacy, reader=True):
        for name, (_, _, _, read) in forms.items():
            if reader:
                found = column(db, f"SELECT t.{name}_plain FROM t ORDER BY id")
                assert [v if isinstance(v, str) else v.decode() for v in found] == expected, name
            if legacy:
                found = column(db, f"SELECT {read.replace('{}', name)} FROM t ORDER BY id")
                assert found == expected, name

    assert "write-back" not in project.run("plan", "--json").out
    result = project.to(2)
    db.conn.execute(f"INSERT INTO t SELECT id, id % 3, {old_write} FROM (VALUES (10)) v (id)")
    new_columns = ", ".join(f"{name}_aegis" for name in forms)
    assert column(db, f"SELECT id FROM t WHERE num_nulls({new_columns}) = 0") == [10]
    project.to(3)
    new_write = ", ".join([f"aegis_encrypt({text}, 'pii')"] * len(forms))
    db.conn.execute(
        f"INSERT INTO t (id, tenant, {new_columns})"
        f" SELECT id, id % 3, {new_write} FROM (VALUES (11)) v (id)"
    )
    assert_reads(legacy=True)
    project.to(5)
    assert_reads(legacy=False)
    project.back_to(4)
    assert_reads(legacy=True)
    project.back_to(0)
    assert_reads(legacy=True, reader=False)
    return result


@pytest.mark.slow
def test_every_storage_and_the_symmetric_and_raw_forms(project):
    key = project.db.one("SELECT sha256('key')")
    project.env |= {f"KEY_{size}": key[:size].hex().upper() for size in (16, 24, 32)}
    tenants = {str(n): f"of tenant {n}" for n in range(3)}
    (project.folder / "tenants.json").write_text(json.dumps(tenants))
    variables = ["PII_PASSPHRASE", "KEY_16", "KEY_24", "KEY_32"]
    secrets = ["--secret-file=tenants.json", *(f"--secret-env={name}" for name in variables)]
    result = through_all_phases(project, FORMS, *secrets)
    warnings = [line for line in result.text.splitlines() if "Warning" in line]
    assert all(".raw_" in line or "No trial" in line for line in warnings)
    # The rebuilt values have the playbook's options: their fourth byte names the cipher.
    assert column(project.db, "SELECT DISTINCT get_byte(zipped, 3) FROM t") == [9]


@pytest.fixture
def gpg():
    need("gpg")
    with tempfile.TemporaryDirectory() as home:  # short, for the agent's socket
        Path(home, "gpg-agent.conf").write_text("s2k-count 65536\n")
        start = ["gpg", "--homedir", home, "--batch", "--pinentry-mode", "loopback"]
        yield lambda *args: subprocess.run([*start, *args], check=True, capture_output=True).stdout
        subprocess.run(["gpgconf", "--homedir", home, "--kill", "gpg-agent"], check=True)


def test_public_key_forms_with_armored_binary_and_protected_keys(project, gpg):
    forms = {}
    for name, password, primary, subkey, armor in [
        ("open", "", "ed25519", "rsa2048", []),
        ("locked", "sésame", "rsa1024", "elg1024", ["--armor"]),
    ]:
        unlock = ["--passphrase", password]
        gpg(*unlock, "--quick-generate-key", name, primary, "sign")
        listed = gpg("--list-keys", "--with-colons", name).decode().splitlines()
        fingerprint = next(line.split(":")[9] for line in listed if line.startswith("fpr"))
        gpg(*unlock, "--quick-add-key", fingerprint, subkey, "encr")
        exported = gpg(*unlock, *armor, "--export-secret-keys", name)
        (project.folder / name).write_bytes(exported.replace(b"\n", b"\r\n") if armor else exported)
        public = f"'\\x{gpg('--export', name).hex()}'"
        private = f"'\\x{gpg(*unlock, '--export-secret-keys', name).hex()}', '{password}'"
        legacy = {"secret": {"file": name}, "password": {"env": "UNLOCK"} if password else None}
        forms[name] = (
            "bytea",
            legacy | {"form": "pgp_pub"},
            f"pgp_pub_encrypt({{}}, {public})",
            f"pgp_pub_decrypt({{}}, {private})",
        )
        forms[f"{name}_bytes"] = (
            "text",
            legacy | {"form": "pgp_pub_bytea", "storage": "armor"},
            f"armor(pgp_pub_encrypt_bytea({BYTES}, {public}))",
            TEXT.format(f"pgp_pub_decrypt_bytea(dearmor({{}}), {private})"),
        )
    project.env["UNLOCK"] = "sésame"
    through_all_phases(project, forms, "--secret-file=open", "--secret-file=locked")

    project.env["UNLOCK"] = "wrong"
    assert project.refusal("add-columns") == {"legacy-options", "unreadable-sample"}
    (project.folder / "open").write_bytes(gpg("--export", "open"))
    assert_says(project.run("add-columns", expect=2), "There is no OpenPGP private key")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("encoding", "word"), [("LATIN1", "clé"), ("SQL_ASCII", "clé"), ("EUC_JP", "鍵①")]
)
def test_text_and_passphrase_are_in_the_databases_encoding(make_db, make_project, encoding, word):
    project = make_project(db := make_db(encoding))
    project.env["PII_PASSPHRASE"] = word
    project.write({"legacy.unencrypted": "any"}, accept=["write-back-clear"])
    db.conn.execute("SET client_encoding = 'UTF8'")
    value = f"'{word}'"
    # In SQL_ASCII, keys, comments and function bodies may hold bytes that are no UTF-8.
    odd = r"E'\351'" if encoding == "SQL_ASCII" else value
    db.conn.execute(f"""
        CREATE TABLE player (id text PRIMARY KEY, pii bytea);
        COMMENT ON COLUMN player.pii IS {odd};
        CREATE FUNCTION odd() RETURNS trigger LANGUAGE plpgsql AS E'BEGIN RETURN NEW; END --'
            {odd.removeprefix("E")};
        CREATE TRIGGER odd BEFORE INSERT ON player FOR EACH ROW EXECUTE FUNCTION odd();
        INSERT INTO player VALUES
            ('plain', {encrypted(value, word)}),
            ('unicode', {encrypted(value, word, "unicode-mode=1")}),
            ('zipped', {encrypted(value, word, "compress-algo=2")}),
            ('stray', convert_to({value}, getdatabaseencoding())),
            ('it''s\\' || {odd}, {encrypted(value, "another")})""")
    project.to(2)
    project.run("backfill")
    ((_, row),) = rejected(project)
    assert db.conn.execute(f"UPDATE player SET pii = {encrypted(value, word)} WHERE {row}").rowcount
    project.to(5)
    assert column(db, "SELECT p.pii_plain FROM player p") == [word] * 5
    assert (
        column(db, "SELECT aegis_decrypt_bytea(pii_aegis, 'pii') FROM player")
        == [word.encode()] * 5
    )
    project.back_to(4)
    assert column(db, f"SELECT pgp_sym_decrypt(pii, {value}) FROM player") == [word] * 5


@pytest.mark.slow
@pytest.mark.parametrize(("ours", "theirs"), [("EUC_JP", "UTF8"), ("UTF8", "LATIN1")])
def test_a_role_named_in_another_databases_encoding(make_db, make_project, ours, theirs):
    project, other = make_project(make_db(ours)), make_db(theirs)
    create_player(project.db, 3)
    role = f"Ö\\ {other.name}"
    other.conn.execute(f'CREATE ROLE "{role}" SUPERUSER')
    try:
        shown = role if theirs == "UTF8" else role.replace("Ö", "\ufffd")
        assert shown in project.run("plan", "--json").json["access"]["superusers"]
        project.to(5)
        project.run("keys", "list")
        project.back_to(0)
    finally:  # other tests share the server
        other.conn.execute(f'DROP ROLE "{role}"')
