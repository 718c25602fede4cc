"""A legacy column that is not encrypted, of any type."""

from aegis_migrate.ciphers.legacy import LegacySecrets
from aegis_migrate.database import catalog
from aegis_migrate.database.connection import Database
from aegis_migrate.database.plain import PlainValues, base_type, without_length
from aegis_migrate.database.quoting import Relation
from aegis_migrate.schema.sources.base import Source


class PlainSource(Source):
    has_secrets = False
    is_in_the_clear = True
    rebuilt_by = "writing every row's plaintext back"
    read_from = "the legacy columns"
    leaves_behind = "its heap and indexes may still hold plaintext"

    @classmethod
    def default_storage(cls, db: Database, column_type: str) -> str:
        return super().default_storage(db, base_type(db, column_type))

    @property
    def holds_bytes(self) -> bool:
        return not self.form.is_text

    @property
    def plaintext_type(self) -> str:
        return self.column_type

    @property
    def may_repeat(self) -> bool:
        return True

    def __str__(self) -> str:
        return f"plain {self.column_type}"

    def opener(self, db: Database, secrets: LegacySecrets) -> PlainValues:
        return PlainValues(db, self.form, self.column_type)

    def writer(
        self, db: Database, secrets: LegacySecrets, table: Relation, name: str
    ) -> PlainValues:
        """The user may have widened the column, so that a rebuild can finish."""
        with db.transaction(undo=True, search_path="pg_catalog"):
            now = catalog.column(db, table, name)
        is_resized = now and without_length(now.type) == without_length(self.column_type)
        return PlainValues(db, self.form, now.type if now and is_resized else self.column_type)

    def read_sql(self, extension: str, value: str, key: str, record: str) -> str:
        return f"{extension}.aegis_legacy_value({value}, {key})"

    def changed_sql(self, column: str) -> str:
        """Its type may have no `=`, or one that ignores case or scale."""
        return f"NOT pg_catalog.record_image_eq(ROW(NEW.{column}), ROW(OLD.{column}))"
