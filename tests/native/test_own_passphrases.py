"""Batches in which each row has its tenant's passphrase."""

from aegis_migrate.ciphers.envelope import CIPHERS, SealingKey
from aegis_migrate.ciphers.fast_path import FastPath
from aegis_migrate.ciphers.legacy import LegacyForm, LegacySecrets, NativeOpener, Row
from aegis_migrate.ciphers.legacy_writer import NativeWriter

FORM = LegacyForm(options="s2k-count=2048", secret_by="tenant")
KEY = SealingKey(1, CIPHERS["aegis-128l"], bytes(16))


def test_each_row_is_written_and_opened_with_its_own_passphrase_and_no_other(db):
    passphrases = {b"%d" % n: b"%d" % n + b"x" * (n % 3 * 20) for n in range(100)}
    secrets = LegacySecrets((), by_tenant={t: (key,) for t, key in passphrases.items()})
    plaintexts = [b"of " + tenant for tenant in passphrases]
    written = NativeWriter(FORM, secrets, "UTF8").write(list(map(Row, plaintexts, passphrases)))
    assert plaintexts == db.one(
        "SELECT array_agg(pgp_sym_decrypt(v, key)::bytea ORDER BY n)"
        " FROM unnest(%s::bytea[], %s::text[]) WITH ORDINALITY AS t (v, key, n)",
        (written, [key.decode() for key in passphrases.values()]),
    )

    stored = list(map(Row, written, passphrases))
    stored += [Row(written[0], b"1"), Row(written[0], b"unknown")]
    assert NativeOpener(FORM, secrets, "UTF8").open(stored) == [*plaintexts, None, None]
    fast_path = FastPath(FORM, secrets, "UTF8")
    values, tenants = zip(*stored, (None, b"1"), strict=True)
    finished = fast_path.seal(values, KEY, tenants)
    assert finished.left == [100, 101]
    assert list(map(KEY.open, finished.sealed[:100])) == plaintexts
    assert fast_path.compare(values, finished.sealed, [KEY], tenants).left == [100, 101]
