"""The values of a column that is not encrypted, as the text that is sealed, and back.

Values go to the server only by COPY, which no logging setting records.
"""

import re
from collections.abc import Iterator, Sequence

from aegis_migrate.ciphers.legacy import Cause, Failure, LegacyForm, Row, to_utf8, values_of
from aegis_migrate.database.connection import Database
from aegis_migrate.database.quoting import body, sql_file

# These change how the sealed text is read.
INPUT_SETTINGS = {"lc_monetary": "C", "xmloption": "content", "array_nulls": "on"}
# With these, a value has the same text in every session. pg_aegis has the same list.
TEXT_SETTINGS = INPUT_SETTINGS | {
    "DateStyle": "ISO, YMD",
    "TimeZone": "UTC",
    "timezone_abbreviations": "Default",
    "IntervalStyle": "postgres",
    "extra_float_digits": "1",
    "bytea_output": "hex",
}
NOT_OF_TYPE = "not a valid value of the column's type"

_CODE = sql_file(__file__, "plain.sql")
_FUNCTION = """CREATE FUNCTION pg_temp.aegis_each() RETURNS SETOF bytea LANGUAGE plpgsql AS """
BASE_TYPE = """WITH RECURSIVE chain AS (
        SELECT oid, typbasetype, typtypmod, -1 AS modifier
        FROM pg_type WHERE oid = $1::text::regtype
        UNION ALL SELECT t.oid, t.typbasetype, t.typtypmod, c.typtypmod
        FROM chain c JOIN pg_type t ON t.oid = c.typbasetype)
    SELECT CASE WHEN oid = $1::text::regtype THEN $1 ELSE format_type(oid, modifier) END
    FROM chain WHERE typbasetype = 0"""


def text_sql(value: str, column_type: str) -> str:
    """SQL for the type's own text form. A cast differs for boolean, inet and char(n)."""
    if column_type == "text" or (
        column_type.startswith("character varying") and not column_type.endswith("]")
    ):
        return value
    return f"CASE WHEN {value} IS NOT NULL THEN pg_catalog.concat({value}) END"


def without_limit(column_type: str) -> str:
    return re.sub(r"^(character varying|bit varying)\(\d+\)", r"\1", column_type)


def without_length(column_type: str) -> str:
    """For a cast, which would cut a longer string short."""
    return re.sub(r"^character\(\d+\)", "bpchar", without_limit(column_type))


def for_cast(base_type: str) -> str:
    """A type whose cast changes no value that an assignment would refuse."""
    return re.sub(r"^bit\(\d+\)", "bit varying", without_length(base_type))


def base_type(db: Database, column_type: str) -> str:
    """The type itself, unless it is a domain."""
    with db.transaction(undo=True, search_path="pg_catalog"):
        return str(db.value(BASE_TYPE, column_type))


class PlainValues:
    """It stands in for both `Opener` and `Encrypter`. A stored value is the column's text."""

    def __init__(
        self, db: Database, form: LegacyForm, column_type: str, test: str = "true"
    ) -> None:
        """`test` is SQL that is false if the column's CHECKs refuse the value `aegis_value`."""
        self._db = db
        self._test = test
        self._is_text = form.is_text
        self._type = column_type

    def open(self, rows: Sequence[Row]) -> Iterator[bytes | Failure]:
        encoding, stored = self._db.encoding, values_of(rows)
        texts = [to_utf8(value, encoding) if self._is_text else value for value in stored]
        left = [value for value, text in zip(stored, texts, strict=True) if text is None]
        converted = self._each(left, "text", "pg_catalog.convert_from(value, encoding)", "unicode")
        for text in texts:
            yield next(converted) or Failure(Cause.BAD_TEXT) if text is None else text

    open_with_pgcrypto = open

    def encrypt(self, plaintexts: Sequence[Row]) -> Iterator[bytes | Failure]:
        """What the column would hold for each plaintext."""
        for stored in self._through_type(values_of(plaintexts), "encoding"):
            yield Failure(NOT_OF_TYPE) if stored is None else stored

    def sample_again(self) -> None:
        """The server judges every value, so there is no sample to take."""

    def respell(self, plaintexts: Sequence[bytes]) -> dict[bytes, bytes | None]:
        """Each plaintext as we would seal its value, or None if the type refuses it."""
        return dict(zip(plaintexts, self._through_type(plaintexts, "unicode"), strict=True))

    def _through_type(self, values: Sequence[bytes], encoding: str) -> Iterator[bytes | None]:
        given = "pg_catalog.convert_from(value, unicode)" if self._is_text else "value"
        return self._each(values, self._type, given, encoding, self._test)

    def _each(
        self, values: Sequence[bytes], type_name: str, given: str, encoding: str, test: str = "true"
    ) -> Iterator[bytes | None]:
        if not values:
            return iter(())
        db = self._db
        text = f"pg_catalog.convert_to(pg_catalog.concat(aegis_value), {encoding})"
        result = text if self._is_text else "aegis_value"
        code = _CODE.format(type=type_name, given=given, result=result, test=test)
        # The search_path stays, since a CHECK's function may rely on it.
        with db.transaction(undo=True, client_min_messages="error", **TEXT_SETTINGS):
            db.execute("CREATE TEMP TABLE aegis_values (n integer, value bytea)")
            command = "COPY pg_temp.aegis_values FROM STDIN (FORMAT binary)"
            with db.connection.cursor().copy(command) as copy:
                copy.set_types(["int4", "bytea"])
                for row in enumerate(values):
                    copy.write_row(row)
            db.execute(_FUNCTION + body(code))
            return (row[0] for row in db.rows("SELECT * FROM pg_temp.aegis_each()", binary=True))
