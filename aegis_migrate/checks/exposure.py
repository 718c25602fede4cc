"""Where the keys and legacy secrets on the server expose more than the grants suggest."""

from collections.abc import Iterable, Iterator, Mapping

from aegis_migrate.checks.finding import Finding
from aegis_migrate.ciphers.legacy import LegacySecrets
from aegis_migrate.database import roles
from aegis_migrate.database.connection import Database
from aegis_migrate.database.quoting import shown
from aegis_migrate.playbook.model import Column
from aegis_migrate.schema.target import Target

# What Supabase, PostgREST, PostGraphile and the like call the roles for all or anonymous users.
_OPEN_NAMES = (
    "(^|[^a-z])(anon|anonymous|unauthenticated|unauth|authenticated|guests?|visitors?|everyone"
    "|everybody|nobody|all_?users)($|[^a-z])|^(web|api)_?(anon|public)|^public(_(user|role))?$"
    "|^pg_(read|write)_all_data$"
)
# A key's grant passes to a role's members, so a group that has such a member is as open.
_IS_OPEN = """r.rolname::text = ANY ($1) AND EXISTS (
    SELECT FROM pg_roles o WHERE NOT o.rolsuper AND pg_has_role(o.oid, r.oid, 'MEMBER')
    AND (o.rolname ~* $2 OR 'pgrst.db_anon_role=' || o.rolname IN (
        SELECT unnest(setconfig) FROM pg_db_role_setting)))"""

# A role that is no superuser, and can't act as the owner of table $1.
_IS_ORDINARY = """NOT r.rolsuper AND r.rolname !~ '^pg_'
    AND NOT pg_has_role(r.oid, (SELECT relowner FROM pg_class WHERE oid = $1::regclass), 'MEMBER')
    AND r.rolname <> current_user"""
_IS_IN = """EXISTS (SELECT FROM pg_roles g
    WHERE g.rolname::text = ANY ({}) AND pg_has_role(r.oid, g.oid, 'MEMBER'))"""
_CAN_GUESS = f"""{_IS_ORDINARY} AND NOT {_IS_IN.format("$3")}
    AND has_column_privilege(r.oid, $1::regclass, $2::text, 'INSERT, UPDATE')
    AND ($4 OR has_column_privilege(r.oid, $1::regclass, $2::text, 'SELECT'))"""


def open_roles(db: Database, names: Iterable[str]) -> list[str]:
    """Those that stand for everyone, or for anyone who has not signed in."""
    return roles.to_show(db, _IS_OPEN, list(names), _OPEN_NAMES)


def too_wide(db: Database, names: Iterable[str], remedy: str) -> Iterator[Finding]:
    for role in map(shown, open_roles(db, names)):
        yield Finding.of(
            "open-role",
            role,
            f"{role} would get a key. By its name or a member's, that role stands for all users "
            "or for anonymous ones, who would read plaintext.",
            remedy,
        )


def findings(
    db: Database, columns: Mapping[Target, Column], secrets: Mapping[Target, LegacySecrets]
) -> Iterator[Finding]:
    holders = _holders(columns)
    yield from too_wide(db, set().union(*holders.values()), "Take it out of `roles`.")
    for target in secrets:
        yield from _guessers(db, target, holders[target.key])


def _holders(columns: Mapping[Target, Column]) -> dict[str, set[str]]:
    """A role that is listed for one column gets the key of all that share it."""
    holders: dict[str, set[str]] = {}
    for target, column in columns.items():
        holders.setdefault(target.key, set()).update(column.roles or ())
    return holders


def _guessers(db: Database, target: Target, holders: set[str]) -> Iterator[Finding]:
    """The trigger seals for any writer, and in these forms a writer needs no secret."""
    form = target.legacy
    if not target.lookup or not (form.is_public or form.unencrypted == "any"):
        return
    is_unique = target.unique is not None
    where = (target.table.sql, target.legacy_column, list(holders), is_unique)
    for role in map(shown, roles.to_show(db, _CAN_GUESS, *where)):
        yield Finding.of(
            "lookup-by-writing",
            f"{role} on {target}",
            f"{role} gets no key, but could test guesses of {target} until the drop: it writes a "
            "value, and sees whether another row has the same tag.",
            "Revoke its INSERT and UPDATE on the table until then, or take `lookup` out.",
        )
