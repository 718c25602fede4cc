"""Looks for the column that chooses each row's secret."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import psycopg

from aegis_migrate.checks import sources, values
from aegis_migrate.ciphers.legacy import LegacyForm, LegacySecrets, rows_of
from aegis_migrate.database.connection import Database
from aegis_migrate.database.opener import Opener
from aegis_migrate.database.quoting import shown
from aegis_migrate.discovery.search import Sampled
from aegis_migrate.errors import UsageError
from aegis_migrate.keys import providers, tenant_file
from aegis_migrate.playbook.model import Column, SecretSource
from aegis_migrate.schema.target import Target


def _sample(db: Database, found: Sampled) -> tuple[list[bytes], dict[str, Sequence[bytes]]]:
    """Values, and their rows' tenants by each column that could choose a secret."""

    def target(secret_by: str) -> Target:
        kind = "bytea" if found.is_bytea else "text"
        plain = Target.of(Column("", "", (), LegacyForm()), found.table, found.column, kind)
        return replace(plain, legacy=LegacyForm(secret_by=secret_by))

    names = [name for name in sources.tenant_columns(db, found.table) if name != found.column]
    try:
        rows = values.sample_rows(
            db, target(""), *(target(name).source.tenant_bytes() for name in names)
        )
    except psycopg.errors.InsufficientPrivilege:
        rows = []
    by_name = {name: [row[at] for row in rows] for at, name in enumerate(names, start=1)}
    return [row[0].value for row in rows], dict(by_name)


def listed_in(db: Database, found: Sampled, source: SecretSource) -> Iterator[tuple[str, Sampled]]:
    """If the secret is a JSON object: each column whose values it lists, with its tenants."""
    try:
        listed = tenant_file.parse(source, providers.read_exact(source))
    except UsageError:
        return
    stored, by_name = _sample(db, found)
    for name, tenants in by_name.items():
        if sum(tenant in listed for tenant in tenants) * 2 > len(tenants):
            yield (
                name,
                replace(found, values=stored, tenants=dict(zip(stored, tenants, strict=True))),
            )


def advice(db: Database, found: Sampled, form: LegacyForm, tried: Sequence[LegacySecrets]) -> str:
    """For a column whose values open with several secrets."""
    stored, by_name = _sample(db, found)
    opens_with = {
        row: number
        for number, secrets in enumerate(tried)
        for row, result in enumerate(Opener(db, form, secrets, db.encoding).open(rows_of(stored)))
        if isinstance(result, bytes)
    }
    deciding = []
    for name, tenants in by_name.items():
        pairs = {(tenants[row], number) for row, number in opens_with.items()}
        # A column with a value for each row, such as the key, would fit any secrets.
        if len(pairs) == len({tenant for tenant, _ in pairs}) <= len(opens_with) / 2:
            deciding.append(shown(name))
    which = "Whether a column chooses the secret could not be seen. If one does"
    if deciding:
        which = f"In the sample, {' or '.join(deciding)} decides the secret. If it always does"
    return (
        f"We would write every value under the first secret. {which}, name it in "
        "legacy.secret_by, and have legacy.secret give a JSON object from its values to secrets."
    )
