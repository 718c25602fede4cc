"""What `legacy.prefix`, `legacy.iv = "prefix"` and `legacy.secret_by` need of the database."""

import json
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import replace

from aegis_migrate.checks import ivs
from aegis_migrate.checks.finding import Finding, Remedy
from aegis_migrate.ciphers.legacy import LegacySecrets, Row
from aegis_migrate.database import catalog, row_security
from aegis_migrate.database.connection import Database
from aegis_migrate.database.opener import Opener
from aegis_migrate.database.quoting import ROW, Relation, shown
from aegis_migrate.schema.target import Target

ADD_TENANTS = "Add them to the JSON object that legacy.secret gives."
_SAMPLE_PAGES = 1000
_TENANTS_NAMED = 5
# For these types, a cast to text gives what the trigger gets from the type's output function, and
# no setting changes it.
_TENANT_COLUMNS = """SELECT a.attname::text FROM pg_attribute a
    JOIN pg_type own ON own.oid = a.atttypid
    JOIN pg_type t ON t.oid = CASE own.typtype WHEN 'd' THEN own.typbasetype ELSE own.oid END
    WHERE a.attrelid = $1::regclass AND a.attnum > 0 AND NOT a.attisdropped
      AND a.attgenerated = '' AND (t.typtype = 'e' OR t.typname IN
          ('int2', 'int4', 'int8', 'numeric', 'uuid', 'text', 'varchar', 'name', 'citext'))
    ORDER BY a.attnum"""


def tenant_columns(db: Database, table: Relation) -> list[str]:
    """The columns that `legacy.secret_by` may name."""
    return db.column(_TENANT_COLUMNS, table.sql)


def tenant_column(
    db: Database, target: Target, all_targets: Collection[Target]
) -> Iterator[Finding]:
    if not (name := target.legacy.secret_by):
        return
    named = f"legacy.secret_by of {target} names {shown(name)}"
    if catalog.column(db, target.table, name) is None:
        yield Finding.of(
            "secret-by",
            target,
            f"{named}, and {target.table} has no such column.",
            "Correct the playbook. If the column was renamed mid-way, give it that name again.",
        )
    elif any(t.table == target.table and name in (t.column, t.new_column) for t in all_targets):
        yield Finding.of(
            "secret-by",
            target,
            f"{named}, which this migration encrypts.",
            "Name a column that stays in the clear.",
        )
    elif name not in tenant_columns(db, target.table):
        yield Finding.of(
            "secret-by",
            target,
            f"{named}, which is generated, or of a type whose text is not fixed.",
            "Name a plain column of type text, varchar, citext, uuid, an enum or a number.",
        )
    else:
        yield Finding.of(
            "shared-tenant-key",
            target,
            f"The tenants of {target} will share one AEGIS key, {target.key}. A role that has it "
            "reads every tenant, and destroying a tenant's secret will not erase its values.",
        )
        yield Finding.of(
            "tenant-move",
            target,
            f"To move a row of {target.table} to another tenant, the old application must change "
            f"{shown(name)} and {shown(target.column)} in one statement. A move in two statements "
            "can fail while dual-write is on.",
            "Check every place where the application changes a row's tenant.",
        )


def of_sample(
    db: Database, target: Target, secrets: LegacySecrets, sample: Sequence[Row], caveat: str
) -> Iterator[Finding]:
    form = target.legacy
    if unknown := [tenant for _, tenant in sample if tenant is not None and not secrets.of(tenant)]:
        yield Finding.of(
            "unknown-tenants",
            target,
            f"{len(unknown)} of {len(sample)} sampled values of {target} belong to tenants that "
            f"have no secret, including {_some(set(unknown))}. Writing their rows through the new "
            "column would fail.",
            f'{ADD_TENANTS} Its names are {shown(form.secret_by)}::text, and "" stands for NULL.',
        )
    if form.secret_by:
        yield from _tenants_with_wrong_secrets(db, target, secrets, sample)
    if form.iv_prefix_len and not ivs.are_fresh(db, form, secrets, sample):
        yield Finding.of(
            "wrong-iv",
            target,
            f"The sampled values of {target} don't seem to start with an IV each. Each would lose "
            f"the first {form.iv_prefix_len} bytes of its plaintext.",
            Remedy("If the application has one IV, put it in legacy.iv, in hex.", rest=caveat),
        )


def _tenants_with_wrong_secrets(
    db: Database, target: Target, secrets: LegacySecrets, sample: Sequence[Row]
) -> Iterator[Finding]:
    """The application could not read what we would write under a wrong secret."""
    form = replace(target.legacy, unencrypted="reject")
    tried = [row for row in sample if secrets.of(row.tenant) and form.looks_encrypted(row.value)]
    results = zip(tried, Opener(db, form, secrets, db.encoding).open(tried), strict=True)
    opening = {row.tenant for row, result in results if isinstance(result, bytes)}
    failing = Counter(row.tenant or b"" for row in tried if row.tenant not in opening)
    spaced = [
        t
        for t, keys in secrets.by_tenant.items()
        if t not in opening and _has_outer_spaces(keys[0])
    ]
    if spaced:
        yield Finding.of(
            "wrong-tenant-secret",
            target,
            f"For {target}, the secrets of these tenants have spaces around them, and open no "
            f"sampled value: {_some(spaced)}.",
            "Remove the spaces in the JSON object that legacy.secret gives.",
        )
    # One value alone may just be damaged.
    if wrong := [tenant for tenant, count in failing.items() if count > 1 and tenant not in spaced]:
        yield Finding.of(
            "wrong-tenant-secret",
            target,
            f"For {target}, the secrets of these tenants open none of their sampled values: "
            f"{_some(wrong)}.",
            "Correct them in the JSON object that legacy.secret gives.",
        )


def _has_outer_spaces(secret: bytes) -> bool:
    """A key that is not text may start or end with any byte."""
    text = secret.decode(errors="replace")
    return text != text.strip() and text.strip().isprintable() and "\ufffd" not in text


def tenants_for_rebuild(db: Database, target: Target, secrets: LegacySecrets) -> Iterator[Finding]:
    """Tenants can appear after the drop, when nothing needs their secrets."""
    pages = sum(leaf.pages for leaf in catalog.leaves(db, target.table))
    with db.table_read():
        row_security.see_all_rows(db, target.table)
        tenants = db.column(
            f"""SELECT DISTINCT {target.source.tenant_bytes()} FROM {target.table.sql} AS {ROW}
            TABLESAMPLE SYSTEM ({min(100, 100 * _SAMPLE_PAGES / max(1, pages))})
            WHERE substr({ROW}.{target.new_sql}, 1, 1) <> decode('00', 'hex')"""
        )
    if unknown := [tenant for tenant in tenants if tenant not in secrets.by_tenant]:
        yield Finding.of(
            "tenant-secret",
            target,
            f"{target} can't be rebuilt: at least {len(unknown):,} of its tenants have no secret, "
            f"including {_some(unknown)}.",
            f"{ADD_TENANTS} Then run the rollback again.",
        )


def _some(tenants: Iterable[bytes]) -> str:
    return ", ".join(map(_as_json, sorted(tenants)[:_TENANTS_NAMED]))


def _as_json(tenant: bytes) -> str:
    """A tenant's name as the JSON object spells it, with nothing that a terminal would act on."""
    name = tenant.decode(errors="replace")
    return json.dumps(name, ensure_ascii=not name.isprintable())
