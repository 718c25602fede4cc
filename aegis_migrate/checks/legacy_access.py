"""Who could read more than their grants allow, while the server holds a column's legacy secret.

The reader takes any row, even one that its caller made up, and the trigger takes any value. So
until the drop, neither can tell a column's own values from others under the same secret.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache
from itertools import chain, islice

import psycopg

from aegis_migrate.checks import access
from aegis_migrate.checks.finding import Finding
from aegis_migrate.ciphers import recognition
from aegis_migrate.ciphers.legacy import LegacyForm, LegacySecrets, is_plaintext, rows_of
from aegis_migrate.database import roles
from aegis_migrate.database.connection import READ_SETTINGS, Database, is_lost
from aegis_migrate.database.opener import Opener
from aegis_migrate.database.quoting import ROW, Relation, ident, shown
from aegis_migrate.keys import rows
from aegis_migrate.keys.keyring import Keyring
from aegis_migrate.playbook.model import Column, Playbook
from aegis_migrate.schema import legacy_record, state_store
from aegis_migrate.schema.state import State
from aegis_migrate.schema.target import Target

Place = tuple[Relation, str]  # a table and its column

_ROWS_READ, _VALUES_TRIED, _TENANTS_TRIED, _NAMED = 2000, 12, 20, 3
_CONTINUATIONS = bytes(range(0x80, 0xC0))  # in UTF-8
_SETTINGS = {**READ_SETTINGS, "row_security": "on", "lock_timeout": "2s"}
_LACKS_KEY = """NOT r.rolsuper AND NOT EXISTS (SELECT FROM pg_roles g
    WHERE g.rolname::text = ANY ($1) AND pg_has_role(r.oid, g.oid, 'USAGE'))"""
# A group that nobody can act as writes nothing, and its members are found by themselves.
_WRITES = """r.rolname !~ '^pg_' AND (r.rolcanlogin OR EXISTS (
        SELECT FROM pg_roles m WHERE m.rolcanlogin AND NOT m.rolsuper
        AND pg_has_role(m.oid, r.oid, 'MEMBER') AND NOT pg_has_role(m.oid, r.oid, 'USAGE')
    ) OR NOT EXISTS (SELECT FROM pg_auth_members WHERE roleid = r.oid))
    AND EXISTS (SELECT FROM pg_attribute a WHERE a.attname = $3 AND a.attrelid IN (
        SELECT relid FROM pg_partition_tree($2::regclass) UNION SELECT $2::regclass)
        AND has_column_privilege(r.oid, a.attrelid, a.attnum, 'INSERT, UPDATE'))"""
_COLUMNS = """
    SELECT n.nspname, c.relname, a.attname, t.typcategory <> 'S', EXISTS (
        SELECT FROM pg_roles r WHERE r.rolname::text = ANY ($1)
        AND has_column_privilege(r.oid, c.oid, a.attnum, 'SELECT'))
    FROM pg_class c JOIN pg_namespace n ON n.oid = c.relnamespace
    JOIN pg_attribute a ON a.attrelid = c.oid AND a.attnum > 0 AND NOT a.attisdropped
     AND a.attinhcount = 0
    JOIN pg_type t ON t.oid = a.atttypid
    WHERE c.relkind IN ('r', 'p') AND n.nspname !~ '^pg_'
      AND n.nspname NOT IN ('information_schema', 'aegis', 'aegis_migrate')
      AND (t.typcategory = 'S' OR 'bytea'::regtype IN (t.oid, t.typbasetype)) ORDER BY 1, 2, 3"""


def lets_anyone_convert(playbook: Playbook, target: Target) -> bool:
    return not playbook.accept.isdisjoint(["padding-oracle", f"padding-oracle:{target}"])


def findings(
    db: Database,
    state: State,
    columns: Mapping[Target, Column],
    secrets: Mapping[Target, LegacySecrets],
) -> Iterator[Finding]:
    encrypted = {target: given for target, given in secrets.items() if target.source.has_secrets}
    if not encrypted:
        return
    holders = {row.name: row.roles for row in rows.fetch(db) if not row.retired_at}
    holders |= {k.key: tuple(k.granted) for k in access.to_plaintext(db, state, columns).keys}
    for target in encrypted:
        if target.legacy.is_raw:
            yield from _padding_oracle(db, target, holders[target.key])
    # The search reads every table, so it is made only when a key is about to be granted.
    granting = {
        target: given
        for target, given in encrypted.items()
        if not state.has_begun
        or set(columns[target].roles or ()) - access.applied_roles(state, target.key)
    }
    yield from _shared_secrets(db, granting, encrypted, list(columns), holders)


def of_grant(db: Database, keyring: Keyring, key: str, added: Sequence[str]) -> Iterator[Finding]:
    """What these roles could open besides the key's own columns, if they were granted it now."""
    secrets = {
        target: stored
        for state in state_store.load_all(db)
        if state.has_begun and state.has_legacy_column and state.mode.uses_extension
        for target in state.targets
        if target.source.has_secrets and (stored := legacy_record.load(db, keyring, target))
    }
    holders = {row.name: row.roles for row in keyring.rows if not row.retired_at}
    granting = {target: stored for target, stored in secrets.items() if target.key == key}
    yield from _shared_secrets(db, granting, secrets, [], holders | {key: tuple(added)})


def _padding_oracle(db: Database, target: Target, holders: Sequence[str]) -> Iterator[Finding]:
    place = (target.table.sql, target.legacy_column)
    if writers := roles.to_show(db, f"{_LACKS_KEY} AND {_WRITES}", list(holders), *place):
        yield Finding.of(
            "padding-oracle",
            target,
            f"{target} has no integrity check, and {_some(list(map(shown, writers)))} may write "
            f"it without the key {target.key}. Which crafted values get converted would give "
            "its plaintexts away.",
            "Add those roles to the column's `roles`, or revoke their INSERT and UPDATE.",
        )


def _shared_secrets(
    db: Database,
    granting: Mapping[Target, LegacySecrets],
    secrets: Mapping[Target, LegacySecrets],
    targets: Sequence[Target],
    holders: Mapping[str, Sequence[str]],
) -> Iterator[Finding]:
    @cache
    def gaining(key: str, other_key: str) -> list[str]:
        """The roles that have the first key alone. The migrating role has every secret anyway."""
        has_first = "r.rolname::text = ANY ($2) AND r.rolname <> current_user"
        given = (list(holders.get(other_key, ())), list(holders[key]))
        return roles.to_show(db, f"{_LACKS_KEY} AND {has_first}", *given)

    if not (everyone := {role for target in granting for role in gaining(target.key, "")}):
        return
    begun = [t for each in state_store.load_all(db) if each.has_begun for t in each.targets]
    keys = {
        (t.table, c): t.key for t in (*begun, *targets) for c in (t.legacy_column, t.new_column)
    }
    ours = {(t.table, t.legacy_column): set(_every_secret(given)) for t, given in secrets.items()}
    places = {
        (Relation(schema, table), column): (is_bytea, is_readable)
        for schema, table, column, is_bytea, is_readable in db.rows(_COLUMNS, list(everyone))
    }
    sample = cache(lambda place: _sample(db, place, places[place][0]))

    @cache
    def opens(place: Place, form: LegacyForm, given: LegacySecrets) -> bool:
        if (values := sample(place)) is None:  # of what we can't see, the likely columns count
            return all(places[place])
        return _opens(db, form, given, values)

    for target, given in granting.items():
        own = ours[target.table, target.legacy_column]
        tried = LegacySecrets(tuple(islice(_every_secret(given), _TENANTS_TRIED)), given.password)
        shared = [
            place
            for place in places
            if gaining(target.key, keys.get(place, ""))
            and (own & ours[place] if place in ours else opens(place, target.legacy, tried))
        ]
        if shared:
            who = {role for place in shared for role in gaining(target.key, keys.get(place, ""))}
            names = [
                f"{place[0]}.{shown(place[1])}"
                + " (if it has that secret: this role may not look)"
                * (place not in ours and sample(place) is None)
                for place in shared
            ]
            yield Finding.of(
                "shared-secret",
                target,
                f"The legacy secret of {target} also opens {_some(names)}. Until the drop, "
                f"{_some(sorted(map(shown, who)))} could read those values with the key "
                f"{target.key}.",
                "If they may read them, migrate those columns too, with the same `roles`: before "
                "`add-columns`, in this playbook. If not, leave them out of `roles`, and run "
                "`aegis-migrate keys grant` after the drop.",
            )


def _every_secret(secrets: LegacySecrets) -> Iterator[bytes]:
    return chain(secrets.keys, *secrets.by_tenant.values())


def _sample(db: Database, place: Place, is_bytea: bool) -> list[bytes] | None:
    """None if the column can't be read."""
    value = f"{ident(place[1])}::{'bytea' if is_bytea else 'text'}"
    as_bytes = "value" if is_bytea else "convert_to(value, getdatabaseencoding())"
    query = f"""SELECT {as_bytes} FROM (
        SELECT {value} AS value FROM {place[0].sql} AS {ROW} LIMIT {_ROWS_READ}) first_rows
        WHERE octet_length(value) BETWEEN 8 AND 1000000 LIMIT {_VALUES_TRIED}"""
    try:
        with db.transaction(undo=True, **_SETTINGS):
            return [row[0] for row in db.rows(query, binary=True)]
    except psycopg.Error as error:
        if is_lost(error):
            raise
        return None


def _opens(db: Database, form: LegacyForm, secrets: LegacySecrets, values: list[bytes]) -> bool:
    """Another storage is no obstacle, since a caller can encode a value anew."""
    raw = recognition.raw_framings(values)
    if not (framing := next(raw, None) if form.is_raw else recognition.pgp_framing(values)):
        return False
    name = form.form if form.is_raw else f"{form.form.removesuffix('_bytea')}_bytea"
    other = LegacyForm(name, framing.storage, form.options, form.iv, prefix=framing.prefix)
    for keys in [(key,) for key in secrets.keys] if form.is_raw else [secrets.keys]:
        results = Opener(db, other, replace(secrets, keys=keys), db.encoding).open(rows_of(values))
        opened = [each for each in results if isinstance(each, bytes)]
        if opened and (not form.is_raw or _is_no_chance(form, opened, len(set(values)))):
            return True
    return False


def _is_no_chance(form: LegacyForm, opened: list[bytes], tried: int) -> bool:
    texts = {each for each in opened if is_plaintext("utf8", each[-15:].lstrip(_CONTINUATIONS))}
    return len(texts) * 2 > tried or (form.has_padding and len(set(opened)) >= max(3, tried / 2))


def _some(names: Sequence[str]) -> str:
    more = len(names) - _NAMED
    return ", ".join(names[:_NAMED]) + f" and {more} more" * (more > 0)
