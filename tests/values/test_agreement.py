"""The client's decoders against the server's, and the workers' opener against the trigger."""

import base64

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from aegis_migrate.ciphers import storage
from aegis_migrate.ciphers.legacy import Failure, LegacyForm, LegacySecrets, NativeOpener, rows_of
from aegis_migrate.database.connection import Database
from aegis_migrate.database.opener import Opener
from aegis_migrate.database.pgcrypto import Pgcrypto
from schemas.helpers import column, encrypted
from support.ledger import PASSPHRASE

SECRETS = LegacySecrets((PASSPHRASE.encode(),))
ENCODERS = {
    "bytea": ["{}"],
    "text": ["{}::text", "encode({}, 'escape')"],
    "hex": ["encode({}, 'hex')", "upper({}::text)"],
    "base64": ["encode({}, 'base64')"],
    "armor": ["armor({})", "armor({}, '{{Comment}}', '{{a=b}}')"],
}
PIECES = [
    *(bytes([byte]) for byte in b" \t\n\r\v\f\0=\\-Ax0\xc3\xff"),
    *(b"\\x", b"\\X", b"==", b"AAAA", b"AA==", b"\\000", b"\n\n", "é".encode()),
    b"-----END PGP MESSAGE-----\n",
]


def encoded(db, name, messages):
    values = [encoder.format(message) for encoder in ENCODERS[name] for message in messages]
    if name != "bytea":
        values = [f"convert_to({value}, 'UTF8')" for value in values]
    return column(db, f"SELECT unnest(ARRAY[{', '.join(values)}])")


def near(values):
    """Each value with any one piece at either end, and then some with pieces anywhere."""
    ends = [each for v in values for piece in PIECES for each in (piece + v, v + piece)]
    edit = st.tuples(st.integers(0, 250), st.integers(0, 2), st.sampled_from([b"", *PIECES]))
    edited = st.builds(_edited, st.sampled_from([*values, b""]), st.lists(edit, max_size=3))
    return values + ends, st.lists(edited, min_size=15, max_size=15)


def _edited(value, edits):
    for at, removed, piece in edits:
        at %= len(value) + 1
        value = value[:at] + piece + value[at + removed :]
    return value


@pytest.mark.parametrize("name", ["text", "hex", "base64", "armor"])
def test_the_client_decodes_nothing_differently_from_the_server(db, name):
    valid = encoded(db, name, [f"substr(sha512('x'), 1, {size})" for size in (1, 2, 3, 64)])
    assert all(storage.decode(name, value) for value in valid)
    listed, drawn = near(valid)
    with Database(db.dsn) as client:
        server = Pgcrypto(client, LegacyForm(storage=name), SECRETS)

        @settings(max_examples=15)
        @given(drawn)
        @example(listed)
        def agree(values):
            for value, answer in zip(values, server.decode(values), strict=True):
                assert storage.decode(name, value) in (None, answer), value

        agree()


def test_the_opener_and_the_trigger_treat_strays_alike(project):
    db = project.db
    forms = [LegacyForm(storage=name, unencrypted="any") for name in ENCODERS]
    forms += [
        LegacyForm("pgp_sym_bytea", "text", unencrypted="any"),
        LegacyForm("raw", "base64", "aes", unencrypted="any"),
        LegacyForm(unencrypted="blank"),
    ]
    db.conn.execute(f"CREATE TABLE t ({', '.join(f'c{n} bytea' for n in range(len(forms)))})")
    fields = ("form", "storage", "options", "unencrypted")
    project.write(
        *(
            {"table": "t", "column": f"c{n}"} | {f"legacy.{f}": getattr(form, f) for f in fields}
            for n, form in enumerate(forms)
        )
    )
    project.to(2)
    db.conn.execute("SET client_min_messages = error")
    # Fixed bytes, since pgcrypto salts at random: one opens, and one is under another passphrase.
    opens = base64.b64decode(
        "ww0EBwMCmbUZIyBj9P0C0jIBaKw3+jxUzNznWVhR4Bjo/idw"
        "TXUX2ObY/HXfqK+QUNTIlcL/jorutkt6oCojcsz1OA=="
    )
    lost = base64.b64decode(
        "ww0EBwMC1eJTjWxymuMC0jIBtQW2dBOs3Lrv//mB3xiU9iib"
        "yuK5CtMrLFnisGn/ZyeZJ71T66YzD9WXf0okjy1W5g=="
    )
    outcomes = set()

    def compare(number, form, client):
        messages = [f"'\\x{each.hex()}'::bytea" for each in (opens, lost)]
        if form.is_raw:
            messages = [f"encrypt('x', '{key}', 'aes')" for key in (PASSPHRASE, "another")]
        listed, drawn = near([*encoded(db, form.storage, messages), b"alice", opens])
        write = f"""INSERT INTO t (c{number}) SELECT unnest(%b::bytea[])
            RETURNING aegis_decrypt_bytea(c{number}_aegis, 'pii')"""

        @settings(max_examples=5)
        @given(drawn)
        @example(listed)
        def agree(values):
            ours = Opener(client, form, SECRETS, "UTF8").open(rows_of(values))
            triggers = db.conn.execute(write, [values]).fetchall()
            for value, our, (its,) in zip(values, ours, triggers, strict=True):
                assert (None if isinstance(our, Failure) else our) == its, (form, value)
                outcomes.add("reject" if its is None else "clear" if its == value else "opened")

        agree()

    with Database(db.dsn) as client:
        for number, form in enumerate(forms):
            compare(number, form, client)
    assert outcomes == {"reject", "clear", "opened"}


def test_the_common_options_and_every_storage_need_no_server(db):
    options = ["", "cipher-algo=aes192", "cipher-algo=aes256", "unicode-mode=1"]
    options += [f"cipher-algo=aes256, compress-algo={n}" for n in (1, 2)]
    messages = [encrypted("'Zoë'", options=each) for each in options]
    for name in ENCODERS:
        opener = NativeOpener(LegacyForm(storage=name), SECRETS, "UTF8")
        for result in opener.open(rows_of(encoded(db, name, messages))):
            assert result is not None
            assert (
                result if isinstance(result, bytes) else opener.inflate(result)
            ) == "Zoë".encode()
