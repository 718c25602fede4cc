"""What the rest of the product may ask of a legacy column, whatever it holds."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import ClassVar, Protocol

from aegis_migrate.ciphers.legacy import Failure, LegacyForm, LegacySecrets, Row
from aegis_migrate.database.connection import Database
from aegis_migrate.database.quoting import ROW, Relation, ident
from aegis_migrate.schema import names


class Opener(Protocol):
    def open(self, rows: Sequence[Row], /) -> Iterator[bytes | Failure]:
        """Each value's plaintext as it is to be sealed, or else why it does not open."""

    def open_with_pgcrypto(self, rows: Sequence[Row], /) -> Iterator[bytes | Failure]:
        """The same, without our own implementation."""


class Writer(Protocol):
    def encrypt(self, plaintexts: Sequence[Row], /) -> Iterator[bytes | Failure]:
        """What the legacy column would hold for each."""

    def sample_again(self) -> None:
        """Has the server check some more of what is written next."""


@dataclass(frozen=True)
class Source(ABC):
    form: LegacyForm
    column_type: str  # of the legacy column

    has_column: ClassVar[bool] = True  # and so it goes through the five phases
    has_secrets: ClassVar[bool]  # so the playbook names them, and pgcrypto must be installed
    # So its values, and their digests, may be neither stored by us, shown, nor sent as parameters.
    is_in_the_clear: ClassVar[bool]
    # The rest is for messages.
    rebuilt_by: ClassVar[str]
    read_from: ClassVar[str]
    leaves_behind: ClassVar[str]

    @classmethod
    def default_storage(cls, db: Database, column_type: str) -> str:
        return names.storage(column_type == "bytea")

    @property
    @abstractmethod
    def holds_bytes(self) -> bool:
        """Whether the legacy column is read as bytea, and not as text."""

    @property
    @abstractmethod
    def plaintext_type(self) -> str:
        """What the reader returns."""

    @property
    @abstractmethod
    def may_repeat(self) -> bool:
        """Whether the same plaintext can be stored the same, so that a write looks like none."""

    @abstractmethod
    def __str__(self) -> str: ...

    @abstractmethod
    def opener(self, db: Database, secrets: LegacySecrets) -> Opener: ...

    @abstractmethod
    def writer(self, db: Database, secrets: LegacySecrets, table: Relation, name: str) -> Writer:
        """For the legacy column, under its present name."""

    @abstractmethod
    def read_sql(self, extension: str, value: str, key: str, record: str) -> str:
        """How the reader opens `value`, of its row $1. All the arguments are SQL."""

    @abstractmethod
    def changed_sql(self, column: str) -> str:
        """For a PL/pgSQL trigger: whether an UPDATE changes that column."""

    @property
    def other_columns(self) -> tuple[str, ...]:
        """Those of the row that it takes to open or write a value."""
        return (self.form.secret_by,) if self.form.secret_by else ()

    @property
    def is_known_by_digest(self) -> bool:
        """Whether a value's digest alone shows that what was made of it still holds."""
        return not (self.is_in_the_clear or self.other_columns)

    def tenant_text(self, row: str = ROW) -> str:
        """SQL for what chooses the row's secret, under `legacy.secret_by`."""
        return f"coalesce({row}.{ident(self.form.secret_by)}::pg_catalog.text, '')"

    def tenant_bytes(self) -> str:
        """The same in UTF-8, or NULL. SQL_ASCII has no conversion, so there it is as stored."""
        if not self.form.secret_by:
            return "NULL::bytea"
        own = "pg_catalog.getdatabaseencoding()"
        unicode = f"CASE {own} WHEN 'SQL_ASCII' THEN {own} ELSE 'UTF8' END"
        return f"pg_catalog.convert_to({self.tenant_text()}, {unicode})"
