"""Decryption can fail, or succeed and be wrong. A sample says which, before anything changes."""

import pytest

from schemas.helpers import BLOCKED, assert_says, column, encrypted
from support.ledger import PASSPHRASE
from support.project import create_player

TEXT = "'the secret of player number ' || n"
BYTES = f"convert_to({TEXT}, 'UTF8')"
VALUE = encrypted(TEXT)
KEY = f"'{PASSPHRASE}'"


def load(project, cases, rows=20):
    """A column for each case: its values as SQL, its legacy.* fields, and what is said of it."""
    columns = ", ".join(f"{case[0]} AS {name}" for name, case in cases.items())
    project.db.conn.execute(f"CREATE TABLE t AS SELECT {columns} FROM generate_series(1, {rows}) n")
    project.write(
        *(
            {"table": "t", "column": name} | {f"legacy.{k}": v for k, v in case[1].items()}
            for name, case in cases.items()
        )
    )


def assert_each_is_said(result, cases):
    for name, (_, _, words) in cases.items():
        said = [line for line in result.text.splitlines() if f"public.t.{name}" in line]
        assert any(words in line for line in said), (name, result.text)


def test_a_wrong_secret_form_or_storage_stops_at_once_with_the_likely_cause(project):
    cases = {
        "other_key": (encrypted(TEXT, "another"), {}, "The passphrase is probably wrong"),
        "base64": (f"encode({VALUE}, 'base64')", {}, 'legacy.storage = "base64"'),
        "armored": (f"armor({VALUE})", {}, 'legacy.storage = "armor"'),
        "wrapped": (f"convert_to({VALUE}::text, 'UTF8')", {}, 'legacy.storage = "text"'),
        "bytes": (f"pgp_sym_encrypt_bytea({BYTES}, {KEY})", {}, 'form = "pgp_sym_bytea"'),
        "clear": (BYTES, {"unencrypted": "any"}, "Check the column"),
        "options": (VALUE, {"options": "cipher=aes256"}, "can't write and read back"),
        "not_raw": (VALUE, {"form": "raw"}, "They look like OpenPGP messages"),
        "raw_key": (
            f"encrypt({BYTES}, 'another', 'aes')",
            {"form": "raw"},
            "key or IV is probably wrong",
        ),
        "raw_spec": (
            f"encrypt({BYTES}, {KEY}, 'aes')",
            {"form": "raw", "options": "aez"},
            'Cannot use "aez"',
        ),
        "raw_iv": (
            f"encrypt_iv({BYTES}, {KEY}, decode(md5('iv'), 'hex'), 'aes')",
            {"form": "raw"},
            "That is what a wrong IV gives",
        ),
        "binary": (f"encrypt(sha256({BYTES}), {KEY}, 'aes')", {"form": "raw"}, "not text"),
        "other_storage": (
            f"CASE WHEN n < 4 THEN encode({VALUE}, 'base64')::bytea ELSE {VALUE} END",
            {"unencrypted": "any"},
            "looks like a pgcrypto message in another storage",
        ),
        "unpadded": (
            f"encrypt(sha256({BYTES}), 'another', 'aes/pad:none')",
            {"form": "raw", "options": "aes/pad:none"},
            "bytes that are not text",
        ),
    }
    load(project, cases)
    assert_each_is_said(project.run("add-columns", expect=BLOCKED), cases)
    assert project.db.one("SELECT to_regnamespace('aegis')") is None


def test_what_is_only_suspicious_is_a_warning(project):
    def some(value):
        return f"CASE WHEN n < 4 THEN {value} ELSE {VALUE} END"

    nested = "decrypts to another pgcrypto message"
    cases = {
        "twice": (some(encrypted(f"{VALUE}::text")), {}, nested),
        "twice_armored": (some(encrypted(f"armor({VALUE})")), {}, nested),
        "mixed": (some(encrypted(TEXT, "another")), {}, "3 of 20 sampled values"),
        "aes256": (encrypted(TEXT, options="cipher-algo=aes256"), {}, '"cipher-algo=aes256"'),
        "slow": (
            f"CASE n WHEN 1 THEN pgp_sym_encrypt('x', {KEY}, 's2k-count=2097152') END",
            {},
            "hashes 2,097,152 bytes",
        ),
    }
    load(project, cases)
    assert_each_is_said(project.run("add-columns"), cases)


def test_a_secrets_file_is_read_as_the_stored_values_show(project):
    """Each case is what the application passed, and what the file holds."""
    files = {
        "bare": ("pass", b"pass"),
        "edited": ("pass", b"pass\n"),
        "windows": ("päss", "\ufeffpäss\r\n".encode()),
        "newline": ("pass\n", b"pass\n"),
        "trimmed": ("pass\n", b"pass"),
        "spaced": (" pass ", b" pass \n"),
    }
    cases = {}
    for name, (passed, saved) in files.items():
        (project.folder / name).write_bytes(saved)
        secret = {"secret": {"file": name}}
        cases[name] = (encrypted(TEXT, passed), secret)
        if name in ("edited", "newline"):
            cases[f"raw_{name}"] = (
                f"encrypt({BYTES}, '{passed}', 'aes')",
                secret | {"form": "raw"},
            )
    load(project, cases, rows=3)
    project.to(1)
    # With no values left to show it, the reading that was stored still stands.
    project.db.conn.execute("TRUNCATE t")
    project.to(3)
    for name in cases:
        passed = files[name.removeprefix("raw_")][0]
        read = f"pgp_sym_decrypt({name}, '{passed}')::bytea"
        if name.startswith("raw_"):
            read = f"decrypt({name}, '{passed}', 'aes')"
        write = f"INSERT INTO t ({name}_aegis) VALUES (aegis_encrypt('new', 'pii'))"
        assert column(project.db, f"{write} RETURNING {read}") == [b"new"], name


@pytest.mark.parametrize(
    ("encoding", "passphrase", "words"),
    [
        ("UTF8", "\n", "is empty"),
        ("LATIN1", "鍵", "is not text that this LATIN1 database can hold"),
    ],
)
def test_an_unusable_passphrase_is_bad_usage(make_db, make_project, encoding, passphrase, words):
    project = make_project(make_db(encoding))
    create_player(project.db, 1)
    project.env["PII_PASSPHRASE"] = passphrase
    assert_says(project.run("add-columns", expect=2), words)
