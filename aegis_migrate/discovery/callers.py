"""The objects and recorded statements that call pgcrypto's ciphers."""

import itertools
import re
from collections.abc import Collection, Iterator

from aegis_migrate.checks.usersql import statements, syntax
from aegis_migrate.checks.usersql.statements import Seen
from aegis_migrate.checks.usersql.tables import Tables
from aegis_migrate.database import catalog
from aegis_migrate.database.connection import Database
from aegis_migrate.database.quoting import Relation

CIPHER_FUNCTIONS = tuple(
    name.format(direction)
    for direction in ("en", "de")
    for name in (
        *("pgp_sym_{}crypt", "pgp_sym_{}crypt_bytea", "pgp_pub_{}crypt", "pgp_pub_{}crypt_bytea"),
        *("{}crypt", "{}crypt_iv"),
    )
)
# For a function p, in the language l and the schema n.
USERS_FUNCTION = """l.lanname NOT IN ('c', 'internal') AND n.nspname !~ '^pg_'
    AND n.nspname NOT IN ('information_schema', 'aegis_migrate')
    AND NOT EXISTS (SELECT FROM pg_depend
        WHERE classid = 'pg_proc'::regclass AND objid = p.oid AND deptype = 'e')"""
_CALL = re.compile(rf"""(?<!\w)({"|".join(CIPHER_FUNCTIONS)})"?\s*\(""", re.IGNORECASE)
_DEPENDENTS = """
    SELECT DISTINCT coalesce(v.type, o.type), coalesce(v.identity, o.identity)
    FROM pg_depend d JOIN pg_proc p ON d.refclassid = 'pg_proc'::regclass AND p.oid = d.refobjid
    CROSS JOIN pg_identify_object(d.classid, d.objid, d.objsubid) o
    LEFT JOIN pg_rewrite r
      ON d.classid = 'pg_rewrite'::regclass AND r.oid = d.objid AND r.rulename = '_RETURN'
    LEFT JOIN pg_identify_object('pg_class'::regclass, r.ev_class, 0) v ON true
    WHERE p.probin = '$libdir/pgcrypto' AND p.proname = ANY ($1) ORDER BY 1, 2"""
_BODIES = f"""
    SELECT o.type, o.identity, l.lanname, {catalog.utf8_bytes_sql("p.prosrc")}
    FROM pg_proc p JOIN pg_language l ON l.oid = p.prolang
    JOIN pg_namespace n ON n.oid = p.pronamespace, pg_identify_object(p.tableoid, p.oid, 0) o
    WHERE p.prosrc ILIKE '%crypt%' AND {USERS_FUNCTION} ORDER BY 1, 2"""


def is_called_in(sql: str) -> bool:
    """Comments don't count. Strings do, since they may be run as SQL."""
    some = syntax.tokens(sql)
    return any(_CALL.search(each.string) for each in some) or any(
        name.name in CIPHER_FUNCTIONS and after.key == "("
        for name, after in itertools.pairwise(some)
    )


def objects(db: Database) -> Iterator[tuple[str, str]]:
    """Each one's kind and name."""
    yield from db.rows(_DEPENDENTS, list(CIPHER_FUNCTIONS))
    for kind, name, language, raw in db.rows(_BODIES):
        body = catalog.decode_text(raw)
        if is_called_in(body) if language in ("sql", "plpgsql") else _CALL.search(body):
            yield kind, name


def _runs_a_cipher(text: str) -> bool:
    """Only what runs: the text of CREATE FUNCTION says nothing of today's function."""
    if not _CALL.search(text) or not is_called_in(text):
        return False
    return syntax.tokens(text)[0].key not in ("create", "alter", "comment")


def recorded(db: Database, tables: Collection[Relation] = ()) -> Seen:
    """Those that call pgcrypto. A name that several tables have is taken for one of these."""
    return statements.application_statements(db, Tables(db, tables), is_wanted=_runs_a_cipher)
