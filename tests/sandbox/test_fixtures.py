"""The fixtures give what other tests rely on."""

import psycopg
import pytest

from support import need


def test_a_database_has_only_a_users_extensions(db):
    assert db.one("SELECT pgp_sym_decrypt(pgp_sym_encrypt('hi', 'k'), 'k')") == "hi"
    extensions = db.one("SELECT array_agg(extname::text ORDER BY extname) FROM pg_extension")
    assert extensions == ["pg_stat_statements", "pgcrypto", "plpgsql"]
    assert db.server.key_file.read_text() == db.server.root_key.hex() + "\n"


def test_a_database_in_another_encoding(make_db):
    db = make_db(encoding="LATIN1")
    assert db.one("SELECT pgp_sym_decrypt_bytea(pgp_sym_encrypt_bytea('é', 'k'), 'k')") == b"\xe9"


def test_a_new_role_logs_in_without_privileges(db):
    role = db.create_role("Odd name")
    conn = db.connect(role)
    assert conn.execute("SELECT current_user").fetchone() == (role,)
    with pytest.raises(psycopg.errors.InsufficientPrivilege):
        conn.execute("CREATE TABLE t ()")


@pytest.mark.parametrize(
    ("ci", "outcome"), [("", pytest.skip.Exception), ("true", pytest.fail.Exception)]
)
def test_a_missing_program_skips_but_fails_in_ci(monkeypatch, ci, outcome):
    monkeypatch.setenv("CI", ci)
    assert need("sh").endswith("/sh")
    with pytest.raises(outcome, match="no-such-program is not installed"):
        need("no-such-program")
