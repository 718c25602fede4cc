"""The ways in which an application can send one UPDATE of one row.

A shape is SQL with these fields: `{table}`, which it calls `p`; `{id}`; `{column}`; and `{value}`.
The value may use the row `p`. Where `other` is set, it may use that second reading of the row too.
"""

from typing import NamedTuple


class Shape(NamedTuple):
    sql: str
    other: str | None = None


_SET = "SET {column} = {value}"
_UPDATE = f"UPDATE {{table}} p {_SET}"
_UPSERT = f"ON CONFLICT (id) DO UPDATE {_SET}"

SHAPES = {
    "plain": Shape(f"{_UPDATE} WHERE p.id = {{id}}"),
    "join": Shape(f"{_UPDATE} FROM generate_series({{id}}, {{id}}) n WHERE p.id = n"),
    "self-join": Shape(f"{_UPDATE} FROM {{table}} o WHERE o.id = p.id AND p.id = {{id}}", "o"),
    "locking CTE": Shape(
        f"""WITH o AS (SELECT id, note, {{column}} FROM {{table}} WHERE id = {{id}} FOR UPDATE)
            {_UPDATE} FROM o WHERE o.id = p.id""",
        "o",
    ),
    "writing CTE": Shape(
        f"WITH done AS ({_UPDATE} WHERE p.id = {{id}} RETURNING p.id) SELECT id FROM done"
    ),
    "subquery": Shape(
        f"""{_UPDATE} FROM (SELECT id, note, {{column}} FROM {{table}} WHERE id = {{id}}
            OFFSET 0) o WHERE o.id = p.id""",
        "o",
    ),
    "row assignment": Shape(
        "UPDATE {table} p SET (note, {column}) = (SELECT p.note, {value}) WHERE p.id = {id}"
    ),
    "merge": Shape(
        f"""MERGE INTO {{table}} p USING {{table}} o ON o.id = p.id AND o.id = {{id}}
            WHEN MATCHED AND o.id < 0 THEN UPDATE SET note = NULL
            WHEN MATCHED THEN UPDATE {_SET}""",
        "o",
    ),
    "upsert": Shape(f"INSERT INTO {{table}} AS p (id) VALUES ({{id}}) {_UPSERT}"),
    "upsert from itself": Shape(
        f"""INSERT INTO {{table}} AS p (id, note, {{column}})
            SELECT id, note, {{column}} FROM {{table}} WHERE id = {{id}} {_UPSERT}""",
        "excluded",
    ),
}
