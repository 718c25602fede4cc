"""Where a legacy secret on the server gives away more than the grants suggest."""

from collections.abc import Iterator, Mapping

from aegis_migrate.checks.finding import Finding, warning
from aegis_migrate.ciphers.legacy import LegacySecrets
from aegis_migrate.playbook.model import Column
from aegis_migrate.schema.target import Target


def findings(
    columns: Mapping[Target, Column], secrets: Mapping[Target, LegacySecrets]
) -> Iterator[Finding]:
    if pair := _unequal_sharers(columns, secrets):
        yield warning(
            "shared-secret",
            f"{pair[0]} and {pair[1]} share a legacy secret but not their roles. Until `keys "
            "forget-legacy`, a role with the key of one can read the other's legacy values.",
            "If that matters, grant the narrower role its key only then.",
        )
    for target in secrets:
        if target.legacy.is_raw:
            yield warning(
                "padding-oracle",
                f"{target} has no integrity check. Until the drop, a role that may write it can "
                "work plaintexts out from which crafted values the trigger converts.",
                "Let only the key's roles write the table meanwhile.",
            )


def _unequal_sharers(
    columns: Mapping[Target, Column], secrets: Mapping[Target, LegacySecrets]
) -> tuple[Target, Target] | None:
    """Two columns with a legacy secret in common, whose keys go to different roles."""
    holders: dict[str, set[str]] = {}
    for target, column in columns.items():
        holders.setdefault(target.key, set()).update(column.roles or ())
    first: dict[bytes, Target] = {}
    for target, given in secrets.items():
        for secret in given.keys:
            if holders[first.setdefault(secret, target).key] != holders[target.key]:
                return first[secret], target
    return None
