"""A legacy column that pgcrypto wrote, in any of its forms and storages."""

from aegis_migrate.ciphers.legacy import LegacySecrets
from aegis_migrate.database.connection import Database
from aegis_migrate.database.encrypter import Encrypter
from aegis_migrate.database.opener import Opener
from aegis_migrate.database.quoting import Relation
from aegis_migrate.schema.sources.base import Source


class PgcryptoSource(Source):
    has_secrets = True
    is_in_the_clear = False
    rebuilt_by = "encrypting every row with pgcrypto"
    read_from = "pgcrypto"
    leaves_behind = "its heap may still hold pgcrypto values"

    @property
    def holds_bytes(self) -> bool:
        return self.column_type == "bytea"

    @property
    def plaintext_type(self) -> str:
        return "text" if self.form.is_text else "bytea"

    @property
    def may_repeat(self) -> bool:
        return self.form.is_raw

    def __str__(self) -> str:
        return f"{self.form.form} in {self.form.storage}"

    def opener(self, db: Database, secrets: LegacySecrets) -> Opener:
        return Opener(db, self.form, secrets, db.encoding)

    def writer(self, db: Database, secrets: LegacySecrets, table: Relation, name: str) -> Encrypter:
        return Encrypter(db, self.form, secrets)

    def read_sql(self, extension: str, value: str, key: str, record: str) -> str:
        twin = "" if self.form.is_text else "_bytea"
        tenant = f", {self.tenant_text('$1')}" if self.form.secret_by else ""
        return f"{extension}.aegis_legacy_decrypt{twin}({value}, {record}{tenant})"

    def changed_sql(self, column: str) -> str:
        return f"NEW.{column} IS DISTINCT FROM OLD.{column}"
