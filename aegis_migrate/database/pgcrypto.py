"""Real pgcrypto, for what the native opener leaves, and for writing legacy values.

Secrets and values travel by COPY into a temporary table, which no logging setting records, in a
transaction that is always rolled back.
"""

import os
from collections.abc import Callable, Iterator, Sequence

from aegis_migrate.ciphers import openpgp, storage
from aegis_migrate.ciphers.legacy import (
    MAX_VALUE_BYTES,
    Cause,
    Failure,
    LegacyForm,
    LegacySecrets,
    Row,
    rows_of,
)
from aegis_migrate.database import catalog
from aegis_migrate.database.connection import Database
from aegis_migrate.database.quoting import body, ident, sql_file
from aegis_migrate.errors import GateError

_FUNCTION = """CREATE FUNCTION pg_temp.aegis_each() RETURNS TABLE (result bytea, cause text)
    LANGUAGE plpgsql AS """
_CODE = sql_file(__file__, "pgcrypto.sql")
# Creating a table is most of a small call's cost, so there is only one. Its row -1 has the secrets.
_TABLE = """CREATE TEMP TABLE aegis_values (
    n integer, value bytea, secrets bytea[], password bytea, options text, iv bytea)"""
_CAUSES = {
    "text": Cause.BAD_TEXT,
    "size": Cause.INFLATES_TOO_FAR,
    "data": Cause.NOT_CIPHERTEXT,
    "tenant": Cause.NO_SECRET,
}

# The secrets to try: the same for every value, or a function of its tenant.
_Keys = Sequence[bytes] | Callable[[bytes | None], Sequence[bytes]]

_TEXT = "convert_from(value, encoding)"
_DECODE = {
    "bytea": "value",
    "text": f"{_TEXT}::bytea",
    "hex": rf"decode(regexp_replace({_TEXT}, E'^\\\\[xX]', ''), 'hex')",
    "base64": f"decode({_TEXT}, 'base64')",
    "armor": f"@.dearmor({_TEXT})",
}
_ENCODE = {
    "bytea": "{}",
    "text": r"convert_to(E'\\x' || encode({}, 'hex'), encoding)",
    "hex": "convert_to(encode({}, 'hex'), encoding)",
    "base64": "convert_to(encode({}, 'base64'), encoding)",
    "armor": "convert_to(@.armor({}), encoding)",
}
_PASSPHRASE, _PASSWORD = "convert_from(secret, encoding)", "convert_from(password, encoding)"
_DECRYPT = {
    "pgp_sym": f"@.pgp_sym_decrypt({{}}, {_PASSPHRASE}, options)",
    "pgp_sym_bytea": f"@.pgp_sym_decrypt_bytea({{}}, {_PASSPHRASE}, options)",
    "pgp_pub": f"@.pgp_pub_decrypt({{}}, secret, {_PASSWORD}, options)",
    "pgp_pub_bytea": f"@.pgp_pub_decrypt_bytea({{}}, secret, {_PASSWORD}, options)",
    "raw": "@.decrypt({}, secret, options)",
    "raw_iv": "@.decrypt_iv({}, secret, iv, options)",
}
_ENCRYPT = {
    "pgp_sym": f"@.pgp_sym_encrypt(convert_from(value, unicode), {_PASSPHRASE}, options)",
    "pgp_sym_bytea": f"@.pgp_sym_encrypt_bytea(value, {_PASSPHRASE}, options)",
    "pgp_pub": "@.pgp_pub_encrypt(convert_from(value, unicode), secret, options)",
    "pgp_pub_bytea": "@.pgp_pub_encrypt_bytea(value, secret, options)",
    "raw": "@.encrypt(value, secret, options)",
    "raw_iv": "@.encrypt_iv(value, secret, iv, options)",
}

# With legacy.iv = "prefix". To encrypt, the fresh IV is sent in front of the plaintext.
_IV, _AFTER_IV = "substr({data}, 1, {iv_len})", "substr({data}, {iv_len} + 1)"
_DECRYPT_AFTER_IV = f"@.decrypt_iv({_AFTER_IV}, secret, {_IV}, options)"
_ENCRYPT_AFTER_IV = f"{_IV} || @.encrypt_iv({_AFTER_IV}, secret, {_IV}, options)"


class Pgcrypto:
    """Each method gives, for each value, its bytes or a Failure."""

    def __init__(self, db: Database, form: LegacyForm, secrets: LegacySecrets) -> None:
        self._db = db
        self._form = form
        self._secrets = secrets

    def decrypt(self, stored: Sequence[Row]) -> Iterator[bytes | Failure]:
        call = _DECRYPT[self._form.form].format(self._message())
        if iv_len := self._form.iv_prefix_len:
            call = _DECRYPT_AFTER_IV.format(data=self._message(), iv_len=iv_len)
        if self._form.is_text:
            call = f"convert_to({call}, unicode)"
        secrets = self._secrets
        return self._each(call, stored, secrets.of if self._form.secret_by else secrets.keys)

    def encrypt(self, plaintexts: Sequence[Row]) -> Iterator[bytes | Failure]:
        form, secrets = self._form, self._secrets
        call = _ENCRYPT[form.form]
        if iv_len := form.iv_prefix_len:
            call = _ENCRYPT_AFTER_IV.format(data="value", iv_len=iv_len)
            plaintexts = [each.holding(os.urandom(iv_len) + each.value) for each in plaintexts]
        first = [openpgp.public_key(key) if form.is_public else key for key in secrets.keys[:1]]
        keys: _Keys = (lambda tenant: secrets.of(tenant)[:1]) if form.secret_by else first
        # The longest plaintext must fit, and hex doubles it.
        limit = 3 * MAX_VALUE_BYTES
        call = _ENCODE[storage.layers(form.storage)[0]].format(call)
        for result in self._each(call, plaintexts, keys, limit=limit):
            yield result if isinstance(result, Failure) else form.stored(result, secrets.style)

    def to_utf8(self, texts: Sequence[bytes]) -> Iterator[bytes | Failure]:
        return self._each("convert(value, encoding, unicode)", rows_of(texts), [b""])

    def from_utf8(self, texts: Sequence[bytes]) -> Iterator[bytes | Failure]:
        return self._each("convert(value, unicode, encoding)", rows_of(texts), [b""])

    def decode(self, stored: Sequence[bytes]) -> Iterator[bytes | Failure]:
        """Takes off the prefix, decodes hex, base64 or armor, and does not decrypt."""
        return self._each(self._message(), rows_of(stored), [b""])

    def _message(self) -> str:
        """SQL for the message in a stored value. It is NULL if the value lacks the prefix."""
        decoded = "value"
        for layer in storage.layers(self._form.storage):
            decoded = decoded.replace("value", _DECODE[layer])
        if not (prefix := self._form.prefix.encode()):
            return decoded
        starts = f"substr(value, 1, {len(prefix)}) = decode('{prefix.hex()}', 'hex')"
        rest = f"CASE WHEN {starts} THEN substr(value, {len(prefix) + 1}) END"
        return f"({decoded.replace('value', rest)})"

    def aegis_decrypt(self, sealed: Sequence[bytes], key: bytes) -> Iterator[bytes | Failure]:
        """Opens values with pg_aegis and a key that we supply, for a role that has no grant."""
        call = "@.aegis_decrypt_bytea(value, secret, NULL::bytea)"
        return self._each(call, rows_of(sealed), [key], "pg_aegis", limit=2**30)

    def _each(
        self,
        call: str,
        values: Sequence[Row],
        keys: _Keys,
        extension: str = "pgcrypto",
        limit: int = MAX_VALUE_BYTES,
    ) -> Iterator[bytes | Failure]:
        done = 0
        while done < len(values):
            # No transaction stays open while the caller works on the results.
            for result, cause in self._next_results(call, values[done:], keys, extension, limit):
                done += 1
                yield Failure(_CAUSES.get(cause) or cause) if result is None else result

    def _next_results(
        self, call: str, values: Sequence[Row], keys: _Keys, extension: str, limit: int
    ) -> list[tuple[bytes | None, str]]:
        db, form = self._db, self._form
        schema = catalog.extension_schema(db, extension)
        if schema is None:
            raise GateError(
                f"This database has no {extension}.", f"Run: CREATE EXTENSION {extension};"
            )
        with db.transaction(undo=True, search_path="pg_catalog", client_min_messages="error"):
            db.execute(_TABLE)
            cursor = db.connection.cursor()
            with cursor.copy("COPY pg_temp.aegis_values FROM STDIN (FORMAT binary)") as copy:
                copy.set_types(["int4", "bytea", "bytea[]", "bytea", "text", "bytea"])
                shared, password = [] if callable(keys) else list(keys), self._secrets.password
                copy.write_row((-1, None, shared, password, form.options, form.fixed_iv))
                for number, (value, tenant) in enumerate(values):
                    own = list(keys(tenant)) if callable(keys) else None
                    copy.write_row((number, value, own, None, None, None))
            expression = call.replace("@", ident(schema))
            code = _CODE.replace("{limit}", str(limit)).replace("{expression}", expression)
            db.execute(_FUNCTION + body(code))
            return db.rows("SELECT * FROM pg_temp.aegis_each()", binary=True)
