"""The native batch calls and the native writer, against pgcrypto, pyaegis and gpg."""

import hashlib
import shutil
import subprocess
from dataclasses import replace

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from aegis_migrate.ciphers import _native, lookup, openpgp, storage
from aegis_migrate.ciphers.envelope import CIPHERS, KEPT, SealingKey
from aegis_migrate.ciphers.fast_path import FastPath
from aegis_migrate.ciphers.legacy import LegacyForm, LegacySecrets, Row, rows_of
from aegis_migrate.ciphers.legacy_writer import NativeWriter
from aegis_migrate.database.connection import Database
from aegis_migrate.database.encrypter import Encrypter
from aegis_migrate.database.pgcrypto import Pgcrypto
from aegis_migrate.errors import AegisMigrateError

SECRETS = LegacySecrets((b"a passphrase",))
KEY = SealingKey.generate(7, CIPHERS["aegis-128l"])
QUICK = LegacyForm(options="s2k-mode=1")
# Around each change in the length of a packet's length, and of a line of base64.
SIZES = [0, 1, 16, 48, 49, 50, 142, 143, 185, 186, 8333, 8334, 8378, 16331, 16332, 16378, 40000]
TEXTS = [b"x" * size for size in SIZES] + ["Zoë\n€ 😀\n".encode()]

STORAGES = st.sampled_from(storage.STORAGES)
OPTIONS = st.tuples(
    st.sampled_from(["", "cipher-algo=aes", "cipher-algo=aes192", "Cipher-Algo = AES256"]),
    st.sampled_from(["", "s2k-mode=0", "s2k-mode=1", "s2k-count=1024", "s2k-count=70000"]),
    st.sampled_from(["", "sess-key=1", "sess-key=1,s2k-cipher-algo=aes192"]),
    st.sampled_from(["", "compress-algo=1", "compress-algo=2", "compress-algo=1,compress-level=0"]),
    st.sampled_from(["", "unicode-mode=1", "convert-crlf=1"]),
).map(lambda parts: ", ".join(filter(None, parts)))
PGP_FORMS = st.builds(LegacyForm, st.sampled_from(["pgp_sym", "pgp_sym_bytea"]), STORAGES, OPTIONS)
RAW_FORMS = st.builds(
    LegacyForm,
    st.sampled_from(["raw", "raw_iv"]),
    STORAGES,
    st.sampled_from(["aes", "aes-ecb", "rijndael-cbc/pad:pkcs", "aes-cbc/pad:none"]),
    st.binary(max_size=20).map(bytes.hex),
)
DRAWN_TEXTS = st.lists(st.text(st.characters(codec="utf-8", min_codepoint=14)).map(str.encode))


@pytest.fixture
def client(db):
    with Database(db.dsn) as connection:
        yield connection


def opened(form, stored, secrets=SECRETS, encoding="UTF8"):
    finished = FastPath(form, secrets, encoding).seal(stored, KEY)
    return [sealed and KEY.open(sealed) for sealed in finished.sealed]


def test_pgcrypto_opens_what_we_write_and_writes_the_same_shape(client):
    @settings(max_examples=25)
    @given(PGP_FORMS, DRAWN_TEXTS)
    @example(LegacyForm(), [])
    def agree(form, drawn):
        server, texts = Pgcrypto(client, form, SECRETS), TEXTS + drawn
        ours = NativeWriter(form, SECRETS, "UTF8").write(rows_of(texts))
        assert list(server.decrypt(rows_of(ours))) == texts
        for our, its in zip(ours, server.encrypt(rows_of(texts)), strict=True):
            headers = [openpgp.header(form.message(value)) for value in (our, its)]
            if "s2k" not in form.options.replace("s2k-cipher", ""):
                assert 65536 <= headers[0].s2k_count < 262144
                headers = [replace(header, s2k_count=0) for header in headers]
            assert headers[0] == headers[1]
            # Compressed lengths depend on the time of day and on zlib's version.
            if "compress-algo" not in form.options or "level=0" in form.options:
                assert (len(our), our.count(b"\n") * (form.storage != "bytea")) == (
                    len(its),
                    its.count(b"\n") * (form.storage != "bytea"),
                )
            if form.form == "pgp_sym":
                kinds = _native.pgp_open([form.message(our), form.message(its)], *SECRETS.keys)[0]
                assert kinds[0] == kinds[1]

    agree()


def test_raw_values_are_pgcryptos_byte_for_byte_and_open_again(client, aes_path):
    @settings(max_examples=12)
    @given(RAW_FORMS, st.binary(min_size=1, max_size=40).filter(any), st.lists(st.binary()))
    def agree(form, key, drawn):
        secrets = LegacySecrets((key,))
        values = [bytes(range(size)) for size in (0, 15, 16, 47, 48, 128, 144, 224)] + drawn
        if "none" in form.options:
            values = [value for value in values if value and len(value) % 16 == 0]
        stored = list(Pgcrypto(client, form, secrets).encrypt(rows_of(values)))
        assert NativeWriter(form, secrets, "UTF8").write(rows_of(values)) == stored
        assert opened(form, stored, secrets) == values

    agree()


def test_a_raw_value_with_bad_padding_or_a_blank_is_left(aes_path):
    unpadded = LegacyForm("raw", options="aes/pad:none")
    endings = [b"\x00", b"\x11" * 16, b"\x01\x02", b"\x0f" + b"\x10" * 15, b"\xff"]
    stored = NativeWriter(unpadded, SECRETS, "UTF8").write(
        rows_of([e.rjust(32, b"a") for e in endings])
    )
    assert opened(replace(unpadded, options="aes"), [*stored, b"", b"x" * 17]) == [None] * 7
    assert opened(unpadded, [b" \t" * 8]) == [None]


@pytest.mark.skipif(not shutil.which("gpg"), reason="needs gpg")
def test_gpg_opens_what_we_write(tmp_path):
    command = ["gpg", "--homedir", str(tmp_path), "--batch", "--quiet", "--no-autostart"]
    command += ["--pinentry-mode", "loopback", "--passphrase", SECRETS.keys[0].decode(), "-d"]

    @settings(max_examples=25)
    @given(OPTIONS, st.sampled_from(["bytea", "armor"]), st.sampled_from(TEXTS) | st.binary())
    def agree(options, stored_as, value):
        form = LegacyForm("pgp_sym_bytea", stored_as, options)
        (stored,) = NativeWriter(form, SECRETS, "UTF8").write(rows_of([value]))
        assert (
            subprocess.run(command, input=stored, capture_output=True, check=True).stdout == value
        )

    agree()


def test_each_message_has_its_own_salt(s2k_path):
    stored = NativeWriter(LegacyForm(), SECRETS, "UTF8").write(rows_of([b"same"] * 100))
    assert len({value[6:14] for value in stored}) == 100
    assert opened(LegacyForm(), stored) == [b"same"] * 100


@pytest.mark.parametrize(
    ("form", "encoding", "text"),
    [
        *(
            (LegacyForm(options=options), "UTF8", b"text")
            for options in (
                *("cipher-algo=bf", "disable-mdc=1", "s2k-digest-algo=md5", "s2k-count=1023"),
                *("s2k-mode=1, s2k-count=2048", "s2k-cipher-algo=aes256", "debug=1", "s2k-mode"),
            )
        ),
        (LegacyForm("pgp_pub"), "UTF8", b"text"),
        (LegacyForm("raw", options="bf"), "UTF8", b"text"),
        (LegacyForm("raw", options="aes/pad:none"), "UTF8", b"text"),
        (LegacyForm("raw_iv", options="aes", iv="prefix"), "UTF8", b"text"),
        (LegacyForm(), "UTF8", b"\xff"),
        (LegacyForm(), "UTF8", b"a\0b"),
        (LegacyForm(), "LATIN1", "€".encode()),
        (LegacyForm(), "WIN1252", "é".encode()),
    ],
)
def test_the_writer_leaves_the_rest_to_pgcrypto(form, encoding, text):
    assert NativeWriter(form, SECRETS, encoding).write(rows_of([text])) == [None]


def test_the_writer_uses_each_rows_secret_with_the_prefix_and_the_style(client):
    form = replace(QUICK, storage="armor", prefix="enc:", secret_by="tenant")
    style = storage.Style(headers=b"Version: 1\n")
    secrets = LegacySecrets((), by_tenant={b"a": (b"new", b"old"), b"b": (b"b",)}, style=style)
    values = [Row(b"text", tenant) for tenant in (b"a", b"b", b"unknown")]
    *stored, unknown = NativeWriter(form, secrets, "UTF8").write(values)
    assert unknown is None
    for value, secret in zip(stored, (b"new", b"b"), strict=True):
        assert value.startswith(b"enc:-----BEGIN PGP MESSAGE-----\nVersion: 1\n\n")
        server = Pgcrypto(client, replace(form, secret_by=""), LegacySecrets((secret,)))
        assert list(server.decrypt(rows_of([value]))) == [b"text"]


def test_pgcrypto_takes_over_if_it_does_not_open_the_sample(client, monkeypatch, caplog):
    write = _native.write_batch
    monkeypatch.setattr(_native, "write_batch", lambda *a: [v[:-1] for v in write(*a)])
    stored = list(Encrypter(client, QUICK, SECRETS).encrypt(rows_of([b"one", b"two"])))
    assert opened(QUICK, stored) == [b"one", b"two"]
    assert "pgcrypto does not open" in caplog.text


@pytest.mark.parametrize("stored_as", storage.STORAGES)
def test_a_batch_finishes_nothing_that_pgcrypto_opens_differently(client, stored_as):
    form, secrets = replace(QUICK, storage=stored_as), LegacySecrets((b"newer", *SECRETS.keys))
    server = Pgcrypto(client, form, SECRETS)
    valid = list(server.encrypt(rows_of(TEXTS)))
    assert opened(form, valid, secrets) == TEXTS
    pieces = [b"", b"\n", b"\r", b" ", b"=", b"==", b"A", b"\\x", b"\0"]
    edited = [
        value[:at] + piece + value[at + removed :]
        for value in valid[:2] + valid[3:6]
        for at in (
            0,
            28,
            29,
            60,
            *range(len(value) - 36, len(value) - 24, 3),
            *range(len(value) - 3, len(value) + 1),
        )
        for piece in pieces
        for removed in (0, 1)
    ]
    finished = {
        v: text for v, text in zip(edited, opened(form, edited), strict=True) if text is not None
    }
    assert list(server.decrypt(rows_of(list(finished)))) == list(finished.values())


def test_only_valid_text_is_finished():
    texts = [b"\0", b"\xc0\x80", b"\xed\xa0\x80", b"\xf4\x90\x80\x80", b"\xe2\x82", "é".encode()]
    packets = tuple(openpgp.streamed(11, b"t\0\0\0\0\0" + text) for text in texts)
    form = (0, 0, SECRETS.keys, False, False, False, b"")
    stored = _native.write_batch(form, packets, (16, 0, 1, -1), bytes(57 * len(texts)))
    binary = NativeWriter(LegacyForm("pgp_sym_bytea"), SECRETS, "UTF8").write(rows_of([b"text"]))
    assert opened(QUICK, stored + binary) == [None] * 5 + ["é".encode(), None]
    assert opened(QUICK, stored, encoding="LATIN1") == [None] * 6
    assert opened(LegacyForm("pgp_sym_bytea"), stored) == texts


@pytest.mark.parametrize("cipher", CIPHERS)
@pytest.mark.parametrize("normaliser", [None, "caseless"])
def test_a_batch_seals_and_compares(cipher, normaliser):
    key = SealingKey.generate(1, CIPHERS[cipher], lookup.new_key(normaliser))
    path = FastPath(QUICK, SECRETS, "UTF8")
    one, other = NativeWriter(QUICK, SECRETS, "UTF8").write(rows_of([b"One", b"Two"]))
    finished = path.seal([one, None, b"stray", one], key)
    assert finished.left == [2]
    digest = hashlib.sha256(one).digest()
    assert finished.digests == [digest, None, None, digest]
    sealed = finished.sealed[0]
    assert sealed != finished.sealed[3]
    assert key.open(sealed) == b"One"
    assert key.has_right_lookup(sealed, b"One")

    equal = [(one, sealed), (one, KEY.seal(b"One")), (None, None)]
    unequal = [(other, sealed), (one, None), (None, sealed), (one, KEPT + sealed), (one, b"")]
    unequal += [
        (one, sealed[:-1] + bytes([sealed[-1] ^ 1])),
        (one, replace(key, id=2).seal(b"One")),
    ]
    if normaliser:
        unequal += [(one, replace(key, lookup_key=lookup.new_key(normaliser)).seal(b"One"))]
    left = path.compare(*zip(*equal, *unequal, strict=True), [key, KEY]).left
    assert left == list(range(len(equal), len(equal) + len(unequal)))


def test_a_batch_that_pyaegis_does_not_open_is_refused(monkeypatch):
    seal = _native.seal_batch
    monkeypatch.setattr(
        _native, "seal_batch", lambda f, s, key, n: seal(f, s, (*key[:2], bytes(16), b""), n)
    )
    with pytest.raises(AegisMigrateError, match="disagree"):
        opened(QUICK, [b"stray", *NativeWriter(QUICK, SECRETS, "UTF8").write(rows_of([b"text"]))])


@pytest.mark.parametrize(
    "form",
    [
        LegacyForm("pgp_pub"),
        LegacyForm(prefix="enc:"),
        LegacyForm(options="convert-crlf=1"),
        LegacyForm("raw", options="aes-cfb"),
        LegacyForm("raw_iv", options="aes", iv="prefix"),
    ],
)
def test_other_forms_take_the_general_path(form):
    assert FastPath(form, SECRETS, "UTF8").seal([b"value"], KEY) is None


@pytest.mark.parametrize("encoding", ["UTF8", "LATIN1", "SQL_ASCII"])
def test_text_is_written_in_the_databases_encoding_without_the_server(make_db, encoding):
    texts = [b"plain", "Zoë\r\nÿ\n".encode()]
    with Database(make_db(encoding=encoding).dsn) as client:
        for options in ("", "unicode-mode=1", "convert-crlf=1"):
            form = LegacyForm(options=options)
            server = Pgcrypto(client, form, SECRETS)
            ours = NativeWriter(form, SECRETS, encoding).write(rows_of(texts))
            assert list(server.decrypt(rows_of(ours))) == texts
            its = list(server.encrypt(rows_of(texts)))
            assert _native.pgp_open(ours, *SECRETS.keys) == _native.pgp_open(its, *SECRETS.keys)
