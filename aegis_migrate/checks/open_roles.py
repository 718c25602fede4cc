"""Roles that stand for everyone, or for anyone who has not signed in. They should hold no key."""

from collections.abc import Iterable, Iterator

from aegis_migrate.checks.finding import Finding, warning
from aegis_migrate.database import roles
from aegis_migrate.database.connection import Database
from aegis_migrate.database.quoting import shown
from aegis_migrate.playbook.model import Column

# The names that Supabase, PostgREST, PostGraphile and the like give such roles.
_NAMES = (
    "(^|[^a-z])(anon|anonymous|unauthenticated|unauth|authenticated|guests?|visitors?|everyone"
    "|everybody|nobody|all_?users)($|[^a-z])|^(web|api)_?(anon|public)|^public(_(user|role))?$"
)
# A key's grant passes to a role's members, so a group that has such a member is as open.
_IS_OPEN = """r.rolname::text = ANY ($1) AND EXISTS (
    SELECT FROM pg_roles o WHERE NOT o.rolsuper AND pg_has_role(o.oid, r.oid, 'MEMBER')
    AND (o.rolname ~* $2 OR 'pgrst.db_anon_role=' || o.rolname IN (
        SELECT unnest(setconfig) FROM pg_db_role_setting)))"""


def among(db: Database, names: Iterable[str]) -> list[str]:
    return roles.to_show(db, _IS_OPEN, list(names), _NAMES)


def findings(db: Database, columns: Iterable[Column]) -> Iterator[Finding]:
    for role in among(db, {role for column in columns for role in column.roles or ()}):
        yield warning(
            "open-role",
            f"The playbook grants a key to {shown(role)}. By its name or a member's, that role "
            "stands for all users or for anonymous ones, who would read plaintext.",
            "Unless that is meant, take it out of `roles`.",
        )
