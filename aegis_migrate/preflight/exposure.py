"""Where a legacy secret on the server gives away more than the grants suggest."""

from collections.abc import Iterator, Mapping
from itertools import combinations

from aegis_migrate.ciphers.legacy import LegacySecrets
from aegis_migrate.database.target import Target
from aegis_migrate.playbook.model import Column
from aegis_migrate.preflight.finding import Finding, warning


def findings(
    columns: Mapping[Target, Column], secrets: Mapping[Target, LegacySecrets]
) -> Iterator[Finding]:
    for one, other in combinations(secrets, 2):
        differ = one.key != other.key and {*(columns[one].roles or ())} != {
            *(columns[other].roles or ())
        }
        if differ and set(secrets[one].keys) & set(secrets[other].keys):
            yield warning(
                "shared-secret",
                f"{one} and {other} share a legacy secret but not their roles. Until `keys "
                "forget-legacy`, a role with the key of one can read the other's legacy values.",
                "If that matters, grant the narrower role its key only then.",
            )
            break
    for target in secrets:
        if target.legacy.is_raw:
            yield warning(
                "padding-oracle",
                f"{target} has no integrity check. Until the drop, a role that may write it can "
                "work plaintexts out from which crafted values the trigger converts.",
                "Let only the key's roles write the table meanwhile.",
            )
