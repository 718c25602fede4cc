"""What a migration remembers beside its position, each fact with its type and its stored form.

They live in the column `notes`. Databases hold these keys for years, so none may be renamed.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Generic, NamedTuple, TypeVar

from aegis_migrate.database.catalog import ColumnFacts
from aegis_migrate.database.indexes import Index
from aegis_migrate.schema.position import Event

T = TypeVar("T")


class Update(NamedTuple):
    key: str
    stored: Any


@dataclass(frozen=True)
class Fact(Generic[T]):
    key: str
    default: T
    load: Callable[[Any], T] = lambda stored: stored
    dump: Callable[[Any], Any] = lambda value: value

    def read(self, notes: Mapping[str, Any]) -> T:
        stored = notes.get(self.key)
        return self.load(stored) if stored else self.default

    def to(self, value: T) -> Update:
        return Update(self.key, None if value is None else self.dump(value))


def _record(kind: Callable[..., T], **stored_as: str) -> tuple[Callable[[Any], T], Any]:
    """Loads and dumps a dataclass, given the key under which each attribute is stored."""
    return (
        lambda stored: kind(
            **{name: stored[key] for name, key in stored_as.items() if key in stored}
        ),
        lambda value: {key: getattr(value, name) for name, key in stored_as.items()},
    )


@dataclass(frozen=True)
class Unfinished:
    """A step that takes several transactions, of which some have committed."""

    event: Event
    next_parts: Mapping[str, int]  # by the slug of each target that has parts left


@dataclass(frozen=True)
class Verified:
    """What was so at the last clean verify. It stands for as long as this stays so."""

    trigger_stamps: Mapping[str, str]
    write_clocks: list[int | None] | None = None  # where an application's write voids it


@dataclass(frozen=True)
class LegacyReads:
    """The last look at pg_stat_statements, and when we first saw each change there."""

    calls: Mapping[str, int] = field(default_factory=dict)  # of statements that name the column
    view: Mapping[str, Any] | None = None  # shows whether the view has lost entries since
    risen: list[str] = field(default_factory=list)
    risen_at: float | None = None
    gap: str = ""  # why statements may have been missed
    gap_at: float | None = None


@dataclass(frozen=True)
class Reclaimed:
    """A rollback and a second drop leave new ciphertext behind, so this lasts for one epoch."""

    epoch: int = -1
    tables: list[str] = field(default_factory=list)
    statistics_files: Any = None  # the catalogs' files that may still hold old values
    are_statistics_clear: bool = False


@dataclass(frozen=True)
class WriteBack:
    """How a sample of legacy values differs from what we would write in their place."""

    sampled: int
    differences: Mapping[str, int]  # the number of values, by the kinds in checks/write_back.py


class ClearCopy(NamedTuple):
    """A column that the user's SQL has copied a plain column's values into."""

    source: str
    schema: str
    table: str
    column: str
    key: str  # under which its documents hold them; empty if it holds the values themselves


_load_write_back, _dump_write_back = _record(
    WriteBack, sampled="sampled", differences="differences"
)
_load_column, _dump_column = _record(
    ColumnFacts,
    type="type",
    not_null="not_null",
    generated="generated",
    comment="comment",
    collation="collation",
    storage="storage",
    grants="grants",
)
_load_index, _dump_index = _record(
    Index,
    name="name",
    keys="keys",
    is_unique="unique",
    using="using",
    where="where",
    constraint="constraint",
    tablespace="tablespace",
    comment="comment",
    partition_names="partitions",
)

UNFINISHED = Fact[Unfinished | None](
    "unfinished",
    None,
    lambda stored: Unfinished(Event(stored["event"]), stored["left"]),
    lambda step: {"event": step.event.value, "left": step.next_parts},
)
VERIFIED = Fact[Verified | None](
    "verified", None, *_record(Verified, trigger_stamps="partitions", write_clocks="writes")
)
LEGACY_READS = Fact(
    "readers",
    LegacyReads(),
    *_record(
        LegacyReads,
        calls="calls",
        view="sight",
        risen="risen",
        risen_at="at",
        gap="gap",
        gap_at="gap_at",
    ),
)
RECLAIMED = Fact(
    "reclaimed",
    Reclaimed(),
    *_record(
        Reclaimed,
        epoch="epoch",
        tables="tables",
        statistics_files="statistics_files",
        are_statistics_clear="statistics_clear",
    ),
)
# By slug: each legacy column as it was when it was dropped, for the rebuild.
DROPPED_COLUMNS = Fact[Mapping[str, ColumnFacts]](
    "dropped",
    {},
    lambda stored: {slug: _load_column(each) for slug, each in stored.items()},
    lambda columns: {slug: _dump_column(each) for slug, each in columns.items()},
)
# By slug: the last comparison before the drop.
WRITE_BACK = Fact[Mapping[str, WriteBack]](
    "write_back",
    {},
    lambda stored: {slug: _load_write_back(each) for slug, each in stored.items()},
    lambda compared: {slug: _dump_write_back(each) for slug, each in compared.items()},
)
# By slug: the user's indexes that a lookup replaced, and that went with the legacy column.
REPLACED_INDEXES = Fact[Mapping[str, list[Index]]](
    "replaced_indexes",
    {},
    lambda stored: {slug: [*map(_load_index, each)] for slug, each in stored.items()},
    lambda indexes: {slug: [*map(_dump_index, each)] for slug, each in indexes.items()},
)
# The publications, each as it was then, that are known to have sent every value of a column.
PUBLISHED = Fact[list[str]]("published", [])
# By key: the roles that the playbook listed when it was last applied.
LISTED_ROLES = Fact[Mapping[str, list[str]]]("roles", {})
# Whether the new columns were given the markers that follow a rename.
HAS_MARKERS = Fact("marked", False)
# By slug: the epoch in which the operator declared that the table is gone for good.
DECLARED_DROPPED = Fact[Mapping[str, int]]("declared_dropped", {})
# The slugs of the columns that the user's triggers or functions copy migrated rows into. The
# trigger of application mode reads this, and does not count such a copy as the application's write.
COPIED_INTO = Fact[list[str]]("copied_into", [])
CLEAR_COPIES = Fact[frozenset[ClearCopy]](
    "clear_copies", frozenset(), lambda stored: frozenset(ClearCopy(*e) for e in stored), sorted
)
# Whether the application is kept from writing the new columns. Earlier releases never closed them.
IS_CLOSED = Fact("closed", False)
# The version of the state's schema for which the readers and the trigger's code were last made.
OBJECTS_VERSION = Fact("objects", 0)
# The columns that were born sealed, each as `Target.to_json` has it.
BORN = Fact[list[dict[str, Any]]]("born", [])
# As LISTED_ROLES, for those columns.
BORN_ROLES = Fact[Mapping[str, list[str]]]("born_roles", {})
# The slugs of the columns that `apply` gave a guard, and whose older values have yet to pass it.
UNCHECKED = Fact[list[str]]("unchecked", [])
