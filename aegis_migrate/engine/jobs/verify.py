"""`verify`: compares each row's two plaintexts. Its run ends once every partition has been read."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from uuid import UUID, uuid4

from aegis_migrate.ciphers.envelope import KEPT, MARKER_LEN
from aegis_migrate.ciphers.fast_path import Finished
from aegis_migrate.ciphers.legacy import Failure
from aegis_migrate.database.connection import Database
from aegis_migrate.database.quoting import ROW
from aegis_migrate.engine import pages, results, runs, scans
from aegis_migrate.engine.context import Assignment, WorkerContext
from aegis_migrate.engine.convert import (
    BAD_SEAL,
    UNREADABLE,
    WRONG_LOOKUP,
    ColumnCrypto,
    Outcome,
    Repaired,
    Restored,
    Values,
)
from aegis_migrate.engine.job import Job, Side, Tally
from aegis_migrate.engine.jobs.base import EndRound, RunnableJob
from aegis_migrate.engine.jobs.fill import Fill
from aegis_migrate.engine.jobs.rebuild import Rebuild
from aegis_migrate.engine.queue import Chunk
from aegis_migrate.keys.keyring import Keyring
from aegis_migrate.schema import spelling
from aegis_migrate.schema.state import State
from aegis_migrate.schema.target import Target, by_table

NOT_CONVERTED = "not converted"
DIFFERENT = "the two plaintexts differ"
ONLY_A_COPY = "a value remains after an erasure"
MISSPELT = "the column would hold the value in another spelling"
OPENS_NOW = "kept unreadable, but it opens now"
BAD_LEGACY = "the legacy value does not open"


@dataclass(frozen=True)
class Verify(RunnableJob):
    """The legacy column is the master, and the new column is its copy."""

    repair: bool = False  # rewrite the copy where it differs
    skipped: frozenset[int] = frozenset()  # the oids of partitions that are verified already

    name = "verify"
    source, destination = Side.LEGACY, Side.NEW
    closing_scans = 1
    vacuums = False
    _make_copies = staticmethod(Fill.convert)

    @property
    def writes(self) -> bool:
        return self.repair

    def _options(self) -> str:
        return f"({self.repair}, False, False, (), {sorted(self.skipped)})"

    def pending(self, target: Target) -> str:
        return f"({self.has_value(target)} OR {ROW}.{self.destination.sql(target)} IS NOT NULL)"

    def columns_read(self, target: Target) -> list[str]:
        return [*super().columns_read(target), self.destination.stored(target)]

    def fetched(self, target: Target, read: Sequence[str]) -> dict[str, str]:
        return super().fetched(target, read) | {
            "copies": self.destination.to_bytes(target, read[1])
        }

    def reject_key(self, row_key: str) -> str:
        return row_key

    def convert_natively(self, crypto: ColumnCrypto, values: Values) -> Finished | None:
        if self.source is self.destination or crypto.has_unproved_type:
            return None
        if self.source is Side.NEW:
            return crypto.compare_natively(values.copies, values.sources, values.tenants)
        return crypto.compare_natively(values.sources, values.copies, values.tenants)

    def convert(self, crypto: ColumnCrypto, values: Values) -> Iterator[Outcome]:
        pairs = self._legacy_and_new(values)
        both = [(old, new) for old, new in pairs if old is not None and new is not None]
        opened = crypto.opener.open(
            values.rows([None if new is None else old for old, new in pairs])
        )
        held: dict[bytes, bytes | None] = {}
        if crypto.target.has_spellings or crypto.has_unproved_type:
            sealed = [crypto.unseal(new) for _, new in both]
            if crypto.has_unproved_type:
                held = crypto.as_held(sealed)
            opened = spelling.spelt_like(crypto.db, crypto.target, list(opened), sealed)
        for row, (source, (old, new)) in enumerate(zip(values.sources, pairs, strict=True)):
            if old is None or new is None:
                cause = None if old is new else ONLY_A_COPY if source is None else NOT_CONVERTED
            else:
                unsealed = crypto.unseal(new)
                cause = self._difference(old, next(opened), new, unsealed)
                cause = cause or _fault_in_seal(crypto, new, unsealed, held)
            if cause is None:
                yield None
            elif self.repair:
                yield self._repaired(crypto, values.of_rows([row]), cause)
            else:
                yield Failure(cause)

    def _legacy_and_new(self, values: Values) -> list[tuple[bytes | None, bytes | None]]:
        """A marker stands for a value that is not converted."""
        return [
            (old, None if old is not None and new and len(new) == MARKER_LEN else new)
            for old, new in zip(values.sources, values.copies, strict=True)
        ]

    def _difference(
        self, stored: bytes, plaintext: bytes | Failure, sealed: bytes, unsealed: bytes | None
    ) -> str | None:
        is_kept = sealed[:1] == KEPT
        if is_kept and isinstance(plaintext, bytes) and self.source is Side.LEGACY:
            return OPENS_NOW
        if unsealed == (stored if is_kept else plaintext):
            return None
        if isinstance(plaintext, Failure):
            return f"{BAD_LEGACY} ({plaintext.cause})"
        return BAD_SEAL if unsealed is None else DIFFERENT

    def _repaired(self, crypto: ColumnCrypto, row: Values, cause: str) -> Outcome:
        """If the master is NULL or does not open, the copy may be all that is left, so it stays."""
        if row.sources[0] is None or (cause == WRONG_LOOKUP and self.source is Side.NEW):
            return Failure(cause)
        copy = next(self._make_copies(crypto, row))
        return Repaired(cause, copy) if isinstance(copy, bytes | Restored) else Failure(cause)

    def tally(self, rows: int, rejected: int, also_written: int) -> Tally:
        return Tally(rows - rejected, rejected)

    def first_round(self, db: Database) -> pages.Round:
        return pages.of_changed_partitions(db, self.targets, {}, self.skipped)

    def resume(self, db: Database, run: UUID) -> None:
        """The differences that the run has found so far stand."""

    def round_ender(self, db: Database, assignment: Assignment) -> EndRound:
        return partial(self._end_round, db, assignment)

    def _end_round(self, db: Database, assignment: Assignment, status: runs.RunStatus) -> float:
        marks, ranges = pages.of_changed_partitions(db, self.targets, status.marks, self.skipped)
        if not ranges:
            self._verify_moved_rows(db, assignment, status.start_xid)
        runs.next_round(db, self, assignment.run, status, ranges, marks=marks)
        return 0.0

    def _verify_moved_rows(self, db: Database, assignment: Assignment, start_xid: str) -> None:
        """An update can carry a row from a page not yet read to one already read."""
        with WorkerContext(assignment, uuid4(), Keyring(assignment.roots), db) as context:
            for table in by_table(self.targets):
                leaves = [leaf for leaf in pages.leaves(db, table) if leaf.oid not in self.skipped]
                chunks = [Chunk.whole(table, leaf.relation) for leaf in leaves]
                with (
                    scans.giving_way_if_room(db) as marker,
                    context.readers[str(table)].written_since(chunks, start_xid, marker) as batches,
                ):
                    findings = [
                        converted
                        for batch in batches
                        for converted in results.convert([batch], context.converters)
                        if converted.rejects or converted.writes
                    ]
                # Only after the snapshot's transaction, which would keep the rows locked.
                for converted in findings:
                    context.writers[str(table)].write(converted)


class VerifyRebuilt(Verify):
    """The new column is the master, and the legacy column is its copy."""

    source, destination = Side.NEW, Side.LEGACY
    _make_copies = staticmethod(Rebuild.convert)

    def _options(self) -> str:
        return f"({self.repair}, True, False, (), {sorted(self.skipped)})"

    def _legacy_and_new(self, values: Values) -> list[tuple[bytes | None, bytes | None]]:
        return list(zip(values.copies, values.sources, strict=True))


class VerifySeals(Verify):
    """There is no legacy column, so it sees that each value is as the guard would store it.

    A repair seals a value again, in the column's spelling and with its tag.
    """

    source = destination = Side.NEW

    def _options(self) -> str:
        return f"({self.repair}, False, True, (), {sorted(self.skipped)})"

    def columns_read(self, target: Target) -> list[str]:
        return Job.columns_read(self, target)

    def fetched(self, target: Target, read: Sequence[str]) -> dict[str, str]:
        return Job.fetched(self, target, read)

    def convert(self, crypto: ColumnCrypto, values: Values) -> Iterator[Outcome]:
        opened = [None if sealed is None else crypto.unseal(sealed) for sealed in values.sources]
        held = crypto.as_held(opened)
        for sealed, unsealed in zip(values.sources, opened, strict=True):
            cause = None if sealed is None else _fault_in_seal(crypto, sealed, unsealed, held)
            if (
                cause in (None, WRONG_LOOKUP)
                and unsealed is not None
                and sealed
                and sealed[:1] != KEPT
            ):
                cause = MISSPELT if unsealed in held else cause
                if cause and self.repair:
                    yield Repaired(
                        cause,
                        crypto.sealer(1)(held[unsealed] or b"" if cause == MISSPELT else unsealed),
                    )
                    continue
            yield Failure(cause) if cause else None


def _fault_in_seal(
    crypto: ColumnCrypto, sealed: bytes, unsealed: bytes | None, held: Mapping[bytes, bytes | None]
) -> str | None:
    if unsealed is None:
        return BAD_SEAL
    if held and held.get(unsealed, b"") is None and sealed[:1] != KEPT:
        return UNREADABLE
    return None if crypto.has_right_lookup(sealed, unsealed) else WRONG_LOOKUP


def for_state(
    state: State, targets: tuple[Target, ...], repair: bool, skipped: frozenset[int]
) -> Verify:
    if not state.has_legacy_column:
        return VerifySeals(state.name, targets, repair, skipped)
    return (VerifyRebuilt if state.new_is_master else Verify)(state.name, targets, repair, skipped)
