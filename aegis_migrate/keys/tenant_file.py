"""Reads the JSON object that `legacy.secret` gives when a column has `legacy.secret_by`."""

import json
from collections.abc import Iterator

from aegis_migrate import files
from aegis_migrate.errors import UsageError
from aegis_migrate.playbook.model import SecretSource

_EXAMPLE = 'Write it as {"1": "first secret", "2": ["current secret", "earlier secret"]}.'


class _Entries(list[tuple[str, object]]):
    """A JSON object with its repeated names, which a dict would hide."""


def parse(source: SecretSource, content: bytes) -> dict[bytes, list[bytes]]:
    """Each tenant's secrets, in UTF-8. Errors count entries, since a name may be a secret."""
    tenants: dict[bytes, list[bytes]] = {}
    for number, (name, value) in enumerate(_entries(source, content), start=1):
        where = f"Entry {number:,} of the JSON object in {source}"
        listed = value if type(value) is list else [value]
        if not listed or not all(isinstance(each, str) and each for each in listed):
            raise UsageError(f"{where} is not a secret in quotes, or a list of those.", _EXAMPLE)
        try:
            tenant, secrets = name.encode(), [str(each).encode() for each in listed]
        except UnicodeEncodeError:
            raise UsageError(f"{where} has half of a \\u pair.", "Correct the escape.") from None
        if tenants.setdefault(tenant, secrets) != secrets:
            raise UsageError(
                f"{where} names a tenant again, with another secret.",
                "Name each tenant once. If it has several secrets, give them as a list.",
            )
    return tenants


def _entries(source: SecretSource, content: bytes) -> Iterator[tuple[str, object]]:
    text, problem, remedy = files.text(content, source), "it is another kind of value", _EXAMPLE
    try:
        found = json.loads(text, object_pairs_hook=_Entries)
    except json.JSONDecodeError as error:
        found, problem = None, f"line {error.lineno}, column {error.colno}: {error.msg}"
        remedy = files.pasted(text[error.pos : error.pos + 3], error.lineno) or (
            f"JSON has no comments, and no comma after the last entry. {_EXAMPLE}"
        )
    except (ValueError, RecursionError):
        found = None
    if not isinstance(found, _Entries) or not found:
        raise UsageError(
            f"With legacy.secret_by, {source} must give a JSON object from tenant to secret "
            f"({'it is empty' if isinstance(found, _Entries) else problem}).",
            remedy,
        )
    return iter(found)
