"""The file of `keys dump`: data keys in one envelope under a root key, on one line of text."""

import json
import re
from collections.abc import Mapping
from datetime import datetime
from pathlib import Path
from typing import Any

from aegis_migrate import files
from aegis_migrate.ciphers.envelope import FORMATS
from aegis_migrate.errors import DecryptionError, GateError, UsageError
from aegis_migrate.keys import root
from aegis_migrate.keys.rows import KeyRow, wrapping_key

MAX_MEGABYTES = 100
Versions = Mapping[KeyRow, bytes]  # each with its payload

_IDENTITY = re.compile(r"aegis-keys-v1:([0-9a-f]{16}):")
_AGAIN = "Nothing was loaded. Copy the file again, or write another with `aegis-migrate keys dump`."


def write(path: Path, root_key: bytes, versions: Versions) -> None:
    identity = f"aegis-keys-v1:{root.fingerprint(root_key)}:"
    content = {"keys": [_to_json(row, payload) for row, payload in versions.items()]}
    sealed = wrapping_key(root_key).seal(json.dumps(content).encode(), identity.encode())
    root.write_new_file(path, f"{identity}{sealed.hex()}\n".encode())


def read(path: Path, roots: Mapping[str, bytes]) -> Versions:
    identity, sealed = _parse(path)
    if identity[1] not in roots:
        raise GateError(
            f"{path} is under the root key {identity[1]}, and the playbook gives "
            f"{', '.join(roots)}.",
            "Have keys.root give that key too, on the line after this database's. If no root key "
            "has that fingerprint, the file is damaged.",
        )
    try:
        content = json.loads(wrapping_key(roots[identity[1]]).open(sealed, identity[0].encode()))
    except DecryptionError:
        raise UsageError(f"{path} is damaged: it fails authentication.", _AGAIN) from None
    if set(content) != {"keys"} or any(each["format"] not in FORMATS for each in content["keys"]):
        raise UsageError(f"{path} holds keys of a later release.", "Upgrade aegis-migrate.")
    return dict(map(_from_json, content["keys"]))


def _parse(path: Path) -> tuple[re.Match[str], bytes]:
    try:
        content = files.read(path, MAX_MEGABYTES, "Name a file that `keys dump` wrote.")
    except OSError as error:
        raise UsageError(
            f"Can't read {path}: {error.strerror}.", "Name a file that `keys dump` wrote."
        ) from None
    text = files.text(content, path)
    if re.match(r"aegis-keys-v(?!1:)\d+:", text):
        raise UsageError(
            f"{path} was written by a later release, or is damaged.", "Upgrade aegis-migrate."
        )
    line, end, rest = text.partition("\n")
    if not (identity := _IDENTITY.match(line)):
        problem = "it does not begin as a file of `keys dump` does"
    elif not end:
        problem = "it is cut short, or has lost the line break at its end"
    elif rest.strip():
        problem = "it has more than one line"
    elif len(digits := line[identity.end() :].rstrip()) % 2 or re.search("[^0-9a-f]", digits):
        problem = "its keys are not pairs of hex digits, in lower case"
    else:
        return identity, bytes.fromhex(digits)
    raise UsageError(f"{path} is damaged: {problem}. {files.pasted(text)}".strip(), _AGAIN)


def _to_json(row: KeyRow, payload: bytes) -> dict[str, Any]:
    return {
        "id": row.id,
        "name": row.name,
        "version": row.version,
        "format": row.format,
        "roles": row.roles,
        "created_at": row.created_at and row.created_at.isoformat(),
        "retired_at": row.retired_at and row.retired_at.isoformat(),
        "payload": payload.hex(),
    }


def _from_json(entry: dict[str, Any]) -> tuple[KeyRow, bytes]:
    row = KeyRow(
        *(entry["id"], entry["name"], entry["version"], entry["format"]),
        roles=tuple(entry["roles"]),
        created_at=datetime.fromisoformat(entry["created_at"]),
        retired_at=entry["retired_at"] and datetime.fromisoformat(entry["retired_at"]),
    )
    return row, bytes.fromhex(entry["payload"])
