"""What `rewrite` makes of one view or function."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

from aegis_migrate.database.connection import Database
from aegis_migrate.discovery.rewrite.fetches import Fetch
from aegis_migrate.discovery.rewrite.names import Names
from aegis_migrate.discovery.rewrite.source import Doubt
from aegis_migrate.schema.target import Target


@dataclass(frozen=True)
class Change:
    """With any doubt, the object is left alone and has no statements."""

    kind: str
    name: str
    forward: Sequence[str] = field(default=(), repr=False)
    undo: Sequence[str] = field(default=(), repr=False)
    doubts: Sequence[Doubt] = ()

    def __str__(self) -> str:
        return f"{self.kind} {self.name}"


@dataclass(frozen=True)
class Context:
    db: Database
    names: Names
    secrets: Collection[str] = field(repr=False)  # those of the playbook that are at hand
    roles: dict[str, list[str]]  # by key: who may use it
    fetches: set[Fetch] = field(default_factory=set)  # how the rewritten objects got their keys

    def owner_doubts(self, owner: str, used: Collection[Target]) -> list[Doubt]:
        """For an object that runs as its owner, who needed only the passphrase before."""
        return [
            Doubt(0, f"it runs as {self.names.quote(owner)}: add that role to `roles` of {target}")
            for target in sorted(used, key=str)
            if not self._may_use(owner, target)
        ]

    def readers_without_key(self, view: int, used: Collection[Target]) -> list[str]:
        readers = """SELECT rolname FROM pg_roles
            WHERE rolcanlogin AND has_any_column_privilege(oid, $1::oid, 'SELECT') ORDER BY 1"""
        return [
            self.names.quote(role)
            for (role,) in self.db.rows(readers, view)
            if not all(self._may_use(role, target) for target in used)
        ]

    def _may_use(self, role: str, target: Target) -> bool:
        query = """SELECT EXISTS (SELECT FROM pg_roles WHERE rolname = $1 AND rolsuper
            OR rolname = ANY ($2::text[]) AND pg_has_role($1::name, oid, 'USAGE'))"""
        return bool(self.db.value(query, role, self.roles[target.key]))
