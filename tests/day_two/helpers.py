import re
from contextlib import contextmanager

from aegis_migrate.errors import AegisMigrateError
from support.ledger import PASSPHRASE

NO_SECRET = {"legacy.secret": None}


def born(column="pin", type="varchar(8)", **fields):
    return NO_SECRET | {"column": column, "type": type, "key": column} | fields


def tenants(**fields):
    return {"schemas": "tenant_*", "table": "customer", "column": "email", "key": None} | fields


def create_tenant(db, name, rows=3):
    db.conn.execute(
        f"CREATE SCHEMA {name}; CREATE TABLE {name}.customer (id int PRIMARY KEY, email bytea)"
    )
    db.conn.execute(
        f"INSERT INTO {name}.customer SELECT n, pgp_sym_encrypt(n || %s, %s, 's2k-count=1024')"
        " FROM generate_series(1, %s::int) n",
        (f"@{name}", PASSPHRASE, rows),
    )


def apply(project, *columns, expect=0, **options):
    """Writes the playbook and applies it. After a success, nothing is left to do or to mend."""
    result = project.write(*columns, **options).run("apply", "--yes", expect=expect)
    if expect == 0:
        assert project.run("apply", "--dry-run").out == "-- Nothing to do.\n"
        assert project.status()["changes"] == []
        project.run("doctor")
    return result


def found(db, value, column="pii", table="player"):
    query = f"SELECT id FROM {table} p WHERE {table[: table.find('.') + 1]}{column}_is(p, %s)"
    return sorted(row[0] for row in db.conn.execute(query, (value,)))


def formats(db, column="pii"):
    query = f"SELECT DISTINCT get_byte({column}_aegis, 0) FROM player WHERE {column}_aegis > ''"
    return {row[0] for row in db.conn.execute(query)}


def indexes(db):
    query = """SELECT pg_get_indexdef(indexrelid) FROM pg_index
        WHERE indrelid = 'player'::regclass AND NOT indisprimary ORDER BY 1"""
    return [re.sub(r"aegis_\w{8}_| ON .* btree", "", row[0]) for row in db.conn.execute(query)]


@contextmanager
def stopping_at(monkeypatch, name):
    """A context in which a command fails on reaching this function."""

    def stop(*_, **__):
        raise AegisMigrateError("Stopped.")

    with monkeypatch.context() as patched:
        patched.setattr(f"aegis_migrate.{name}", stop)
        yield
