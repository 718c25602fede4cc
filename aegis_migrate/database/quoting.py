"""Names and literals in SQL text."""

import hashlib
from dataclasses import dataclass
from pathlib import Path
from re import fullmatch

from psycopg import sql

MAX_NAME_BYTES = 63
# Every query of ours on a user's table uses this alias, so pg_stat_statements can tell them apart.
ROW = "aegis_row"


def ident(*parts: str) -> str:
    return sql.Identifier(*parts).as_string()


def literal(value: str) -> str:
    return sql.Literal(value).as_string().lstrip()


def do_block(code: str) -> str:
    """The comment tells our blocks from the application's in pg_stat_statements."""
    return "DO " + body(f"/* aegis_migrate */ {code}")


def body(code: str) -> str:
    """A function's body in dollar quotes that nothing in it can close."""
    tag = "$body$"
    while tag in code + "$":
        tag = f"{tag[:-1]}_$"
    return f"{tag}{code}{tag}"


def shown(name: str) -> str:
    """A name as a person would type it."""
    return name if fullmatch(r"[a-z_][a-z0-9_]*", name) else ident(name)


def unquoted(text: str) -> str:
    """A playbook's name for a column or a function, which may be in SQL's quotes."""
    is_quoted = len(text) > 2 and text[0] == text[-1] == '"'
    return text[1:-1].replace('""', '"') if is_quoted else text


def fitted(prefix: str, name: str, suffix: str) -> str:
    """A derived name within PostgreSQL's limit. A shortened one stays distinct by a hash."""
    if len((prefix + name + suffix).encode()) <= MAX_NAME_BYTES:
        return prefix + name + suffix
    suffix = f"_{hashlib.sha256(name.encode()).hexdigest()[:4]}{suffix}"
    room = MAX_NAME_BYTES - len((prefix + suffix).encode())
    return prefix + name.encode()[:room].decode(errors="ignore") + suffix


def sql_file(beside: str, name: str) -> str:
    return Path(beside).with_name(name).read_text(encoding="utf-8").strip()


@dataclass(frozen=True, order=True)
class Relation:
    schema: str
    name: str

    @property
    def sql(self) -> str:
        return ident(self.schema, self.name)

    def __str__(self) -> str:
        return f"{shown(self.schema)}.{shown(self.name)}"
