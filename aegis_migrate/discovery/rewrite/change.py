"""What `rewrite` makes of one view or function."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

from aegis_migrate.database.connection import Database
from aegis_migrate.discovery.rewrite.names import Names
from aegis_migrate.discovery.rewrite.syntax import Doubt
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

    def owner_doubts(self, owner: str, used: Collection[Target]) -> list[Doubt]:
        """For an object that runs as its owner, who needed only the passphrase before."""
        may_use = """SELECT EXISTS (SELECT FROM pg_roles WHERE rolname = $1 AND rolsuper
            OR rolname = ANY ($2::text[]) AND pg_has_role($1::name, oid, 'USAGE'))"""
        return [
            Doubt(0, f"it runs as {self.names.quote(owner)}: add that role to `roles` of {target}")
            for target in sorted(used, key=str)
            if not self.db.value(may_use, owner, self.roles[target.key])
        ]
