"""A second recorded migration, of lookups and the other sources.

Its dumps hold ciphertext formats 0x11 to 0x13, lookup keys, legacy records of format 129 with each
of their fields, and tenants' secrets.
"""

import json

from aegis_migrate.integrations import Client
from releases.scenario import ROLE

ROWS = 24
PAST_READERS = ("--override", "readers", "--reason", "there is no pg_stat_statements")
_SECRET = "'secret-' || tenant"
_RAW_KEY = "'0123456789abcdef'"
_CHEAP = "s2k-count=1024"
_HEADER = "ARRAY['Version'], ARRAY['Shop']"
_IV = "substr(sha256(id::text::bytea), 1, 16)"
_STORED = "decode(substr(token, 8), 'base64')"

# Each column's plaintext, how the old application writes it, and how that reads it.
COLUMNS = {
    "email": (
        "'Member' || id || '@example.com'",
        f"pgp_sym_encrypt({{}}, {_SECRET}, '{_CHEAP}')",
        f"pgp_sym_decrypt(email, {_SECRET})",
    ),
    "born": ("(date '1990-01-01' + id)::text", "{}::date", "born::text"),
    "token": (
        "'token ' || id || repeat('.', 60)",
        f"""'enc:v1:' || replace(encode(
            {_IV} || encrypt_iv(({{}})::bytea, {_RAW_KEY}, {_IV}, 'aes'),
            'base64'), chr(10), '')""",
        f"""convert_from(decrypt_iv(
            substr({_STORED}, 17), {_RAW_KEY}, substr({_STORED}, 1, 16), 'aes'), 'UTF8')""",
    ),
    "note": (
        "'note ' || id",
        f"armor(pgp_sym_encrypt({{}}, {_RAW_KEY}, '{_CHEAP}'), {_HEADER})",
        f"pgp_sym_decrypt(dearmor(note), {_RAW_KEY})",
    ),
}
_FIELDS = {
    "email": {
        "lookup": "caseless",
        "unique": ["tenant"],
        "legacy.secret": {"file": "tenants.json"},
        "legacy.secret_by": "tenant",
        "legacy.options": _CHEAP,
    },
    "born": {
        "lookup": "exact",
        "unique": True,
        "cipher": "aegis-128l-compact",
        "legacy.secret": None,
        "legacy.form": "plain",
    },
    "token": {
        "lookup": "exact",
        "cipher": "aegis-256",
        "legacy.form": "raw_iv",
        "legacy.iv": "prefix",
        "legacy.prefix": "enc:v1:",
        "legacy.storage": "base64",
    },
    "note": {"legacy.storage": "armor", "legacy.options": _CHEAP},
}


def create_table(db):
    written = ", ".join(write.format(text) for text, write, _ in COLUMNS.values())
    db.conn.execute(
        f"""CREATE TABLE player (id int PRIMARY KEY, tenant int,
            email bytea, born date CONSTRAINT one_a_day UNIQUE, token text, note text);
        GRANT SELECT, INSERT, UPDATE ON player TO {ROLE};
        INSERT INTO player SELECT id, tenant, {written}
        FROM generate_series(1, {ROWS}) id, mod(id, 2) tenant"""
    )


def write_playbook(project, mode, **backfill):
    (project.folder / "tenants.json").write_text(json.dumps({"0": "secret-0", "1": "secret-1"}))
    project.env["PII_PASSPHRASE"] = _RAW_KEY.strip("'")
    columns = [{"column": c, "key": c, "roles": [ROLE]} | fields for c, fields in _FIELDS.items()]
    return project.write(*columns, version=2, dual_write=mode, backfill=backfill)


def check_finished(project):
    """Every value opens, and has the tag that a search would look for."""
    with Client.from_playbook(project.playbook, project.db.dsn) as client:
        for name, (text, _, _) in COLUMNS.items():
            rows = project.db.conn.execute(f"SELECT {text}, {name}_aegis FROM player").fetchall()
            assert len(rows) == ROWS
            for plaintext, sealed in rows:
                assert client.decrypt(sealed, name) == plaintext
                if lookup := _FIELDS[name].get("lookup"):
                    typed = plaintext.upper() if lookup == "caseless" else plaintext
                    assert client.lookup(typed, name) == sealed[5:21]


def check_undone(project):
    """The old application reads every value, framed as it was, and its UNIQUE stands."""
    right = [f"{read} = {text}" for text, _, read in COLUMNS.values()]
    right += ["token ~ '^enc:v1:[^\\n]+$'", "note ~ 'Version: Shop'"]
    assert project.db.one(f"SELECT count(*) FROM player WHERE {' AND '.join(right)}") == ROWS
    assert project.db.one(
        "SELECT indisunique FROM pg_index WHERE indexrelid = 'one_a_day'::regclass"
    )
