"""What pgcrypto's ciphers, and the functions around them, make of their arguments."""

import re
from collections.abc import Sequence

from aegis_migrate.checks.usersql.usage import Call, Value
from aegis_migrate.ciphers import storage

_CIPHER = re.compile(r"(pgp_sym_|pgp_pub_)?(en|de)crypt(_bytea|_iv)?")


def call(name: str, values: Sequence[Value]) -> Call | None:
    found = _CIPHER.fullmatch(name)
    if not found or len(values) < 2 + (not found[1]):
        return None
    has_iv = name.endswith("_iv")
    at = 2 + (has_iv or name.startswith("pgp_pub_de"))
    options = values[at].constant if at < len(values) else ""
    iv = values[2].constant if has_iv else ""
    given = None if iv is None else storage.decode("text", iv.encode(errors="replace"))
    return Call(not found[1], found[2] == "en", given, options)


def as_bytes(name: str, values: Sequence[Value]) -> Value:
    """What decode(), dearmor() or convert_to() gives. A constant is spelled as a bytea's."""
    result = Value(column=None if name == "convert_to" else values[0].column)
    text, how = values[0].constant, values[-1].constant
    if len(values) != 2 or text is None or how is None or not text.isascii():
        return result
    layer = how.lower() if how.lower() in ("hex", "base64") else "text"
    data = storage.decode(layer, text.encode()) if name == "decode" else text.encode()
    return result if data is None else Value(texts=(f"\\x{data.hex()}",))
