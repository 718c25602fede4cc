"""What the engine can be asked to do, each as the SQL that picks its rows."""

from dataclasses import dataclass
from enum import StrEnum

from aegis_migrate.database.quoting import ROW, literal
from aegis_migrate.schema.target import Target


class Kind(StrEnum):
    FILL = "fill"  # legacy to new
    KEEP = "keep"  # the fill's rejects, sealed as they are stored
    VERIFY = "verify"
    REBUILD = "rebuild"  # new to legacy
    REENCRYPT = "reencrypt"  # new, to its key's newest version


@dataclass(frozen=True)
class Job:
    kind: Kind
    migration: str
    targets: tuple[Target, ...]
    repair: bool = False  # verify: rewrite the copy where it differs
    mirrored: bool = False  # verify: the new column is the master
    alone: bool = False  # verify: there is no legacy column, so only see that values open
    vouched: frozenset[int] = frozenset()  # verify: the oids of partitions to pass over
    old_key_ids: tuple[int, ...] = ()  # reencrypt

    @property
    def purpose(self) -> str:
        """An unfinished run is resumed only by a job with the same purpose."""
        facts = (self.repair, self.mirrored, self.alone, self.old_key_ids, sorted(self.vouched))
        if self.kind is Kind.REENCRYPT or any(target.former_tables for target in self.targets):
            # The chunks name their tables, which may have been renamed or detached since.
            return f"{facts}{sorted({str(target.table) for target in self.targets})}"
        return str(facts)

    @property
    def writes(self) -> bool:
        return self.kind is not Kind.VERIFY or self.repair

    @property
    def writes_legacy(self) -> bool:
        return self.kind is Kind.REBUILD or self.mirrored

    @property
    def reads_new(self) -> bool:
        return self.writes_legacy or self.alone or self.kind is Kind.REENCRYPT

    def source_column(self, target: Target) -> str:
        return target.new_sql if self.reads_new else target.legacy_sql

    def written_column(self, target: Target) -> str:
        return target.legacy_sql if self.writes_legacy else target.new_sql

    def digest(self, target: Target) -> str:
        """A write lands only while the source value still has the digest that the worker saw."""
        source = f"{ROW}.{target.new_sql}" if self.reads_new else target.stored_bytes()
        return f"pg_catalog.sha256({source})"

    def has_value(self, target: Target) -> str:
        return f"{ROW}.{self.source_column(target)} IS NOT NULL"

    def pending(self, target: Target) -> str:
        """True for a row that this job has yet to do. Never NULL."""
        written = f"{ROW}.{self.written_column(target)}"
        if self.kind is Kind.VERIFY:
            return f"({self.has_value(target)} OR {written} IS NOT NULL)"
        if self.kind is Kind.REENCRYPT:
            return f"({self.has_value(target)} AND {target.sealed_under(self.old_key_ids)})"
        missing = f"{self.has_value(target)} AND {written} IS NULL"
        if self.kind is Kind.KEEP:
            return f"({missing} AND {self.rejected(target, Kind.FILL)})"
        return f"({missing})"

    def untried(self, target: Target) -> str:
        return f"CASE WHEN {self.pending(target)} THEN NOT {self.rejected(target)} ELSE false END"

    def reject_cause(self, target: Target, kind: Kind | None = None) -> str:
        """SQL for why the job gave up on the row's value. It is NULL if the job did not."""
        # Only the primary key gives this order, so it is an index probe whatever the statistics
        # say. After a back-fill they still say that there are no rejects.
        return f"""(SELECT cause FROM aegis_migrate.rejects
            WHERE target = '{target.slug}' AND run = (SELECT id FROM aegis_migrate.runs
                WHERE migration = {literal(self.migration)} AND job = '{kind or self.kind}')
              AND digest = {self.digest(target)} ORDER BY row_key LIMIT 1)"""

    def rejected(self, target: Target, kind: Kind | None = None) -> str:
        return f"({self.reject_cause(target, kind)} IS NOT NULL)"
